"""Searching a made-up collection by one of its tiles, and NumPy's answer to the same question."""

import numpy as np

from pathembed.slides.geometry import Box


def tile_box(row):
    return Box(row % 10 * 224, row // 10 * 224, 224, 224)


def found(results):
    return [(hit.slide_id, hit.y // 224 * 10 + hit.x // 224) for hit in results.hits]


def nearest(bags, query, k, cases=None):
    """The best `(slide, row)` by cosine; with `cases` by slide id, the best of each case."""
    scored = sorted(
        (-float(cosine), name, row)
        for name, bag in bags.items()
        for row, cosine in enumerate(bag @ query / np.linalg.norm(bag, axis=1))
    )
    best = {}
    for _, name, row in scored:
        best.setdefault(cases[name] if cases else (name, row), (name, row))
    return list(best.values())[:k]
