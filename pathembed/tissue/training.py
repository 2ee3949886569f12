"""`tissue train`: learn classes of tissue from boxes, annotated tiles or labelled patches."""

import json
import logging
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pathembed.errors import CohortError, Message, would_replace
from pathembed.quality.duplicates import duplicates_among
from pathembed.slides.geojson import TISSUE, UNCLASSIFIED
from pathembed.stats.linear import case_weights, fit_linear, held_out_recalls
from pathembed.stats.neighbours import nearest
from pathembed.store.boxes import DrawnBox, read_boxes_of, tiles_in
from pathembed.store.collection import Collection
from pathembed.store.columns import (
    Columns,
    patches_without_case,
    tile_kinds,
)
from pathembed.store.groups import linked
from pathembed.store.integrity import skipping_damaged
from pathembed.store.records import Footprints, StoredSlide
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Vectors, evenly, numbered
from pathembed.support.files import as_path, digest_of_facts, exists, is_same_digest, write_file
from pathembed.support.text import brief, some_names, warn_about
from pathembed.tables.cells import as_label
from pathembed.tables.cohort import LABEL, Classes
from pathembed.tables.frames import Rows, Tabular, rows_of_records
from pathembed.tables.reading import column_name
from pathembed.tissue.model import MODEL_FILE, MOST_CLASSES, TissueModel

log = logging.getLogger(__name__)
_MOST_TILES = 16_000
_WITHIN_REACH = 0.95
Examples = dict[str, list[Integers]]
"""By class: the ids of its tiles in each slide."""


@dataclass(frozen=True)
class TissueClass:
    """What a class was learnt from. `recall` is on held-out cases, and needs two that have it."""

    name: str
    tiles: int
    cases: int
    recall: float | None


@dataclass(frozen=True)
class TissueResult(Tabular):
    """`balanced_accuracy` is the mean of the classes' recalls, if two of them have one."""

    model: Path
    balanced_accuracy: float | None
    classes: list[TissueClass]
    seconds: float

    def table(self) -> Rows:
        """A row for each class."""
        return rows_of_records(self.classes, TissueClass)

    def __repr__(self) -> str:
        return brief(self, "balanced_accuracy", "model", classes=len(self.classes))


def train_tissue(
    collection: Path | str, *, out: Path | str, label: str = LABEL, overwrite: bool = False
) -> TissueResult:
    """Learn the classes of a collection's labelled tiles, and write the model into `out`.

    A tile's class is that of a box drawn over it in the viewer, or else of its annotation. A patch
    has its class in the column `label`. If there are no boxes or annotations, a slide's value in
    that column is the class of all its tiles. A model that learnt from other tiles or labels is
    replaced only with `overwrite`.
    """
    started, opened, out = time.monotonic(), Collection(collection), as_path(out)

    def work(snapshot: Snapshot) -> tuple[TissueModel, list[TissueClass], str]:
        examples = _by_class(_examples(snapshot, column_name(label)), label)
        names = tuple(examples)
        chosen = [_even_sample(examples[name], _MOST_TILES // len(names)) for name in names]
        order = np.argsort(ids := np.concatenate(chosen))
        ids, classes = ids[order], np.repeat(np.arange(len(names)), list(map(len, chosen)))[order]
        owners = snapshot.owners(ids)
        slides, cases = [snapshot.slides[at] for at in np.unique(owners)], snapshot.cases[owners]
        facts = (each.tolist() for each in (ids, classes, numbered(cases)))
        inputs = digest_of_facts(names, [slide.file.write_id for slide in slides], *facts)
        if not overwrite:
            _require_same_inputs(out / MODEL_FILE, inputs)
        vectors = snapshot.vectors(ids)
        units = _units(snapshot, slides)[np.unique(owners, return_inverse=True)[1]]
        recalls = held_out_recalls(vectors, classes, units)
        linear = fit_linear(vectors, classes, len(names), case_weights(classes, cases))
        learnt = (
            np.ascontiguousarray(linear.weights.T),
            linear.biases,
            *_centres_and_reach(vectors, classes),
        )
        if not all(np.isfinite(numbers).all() for numbers in learnt):
            raise CohortError("These features are too large to learn from. Extract them again.")
        model = TissueModel(
            names, *learnt, opened.recipe, any(slide.kind == "patch" for slide in slides)
        )
        return (
            model,
            [
                TissueClass(name, len(chosen[at]), len(set(cases[classes == at])), recalls.get(at))
                for at, name in enumerate(names)
            ],
            inputs,
        )

    model, classes, inputs = skipping_damaged(opened, work)
    warn_about(
        "classes are not validated, as too few cases have them. Label more, or give patches a "
        "case_id",
        [row.name for row in classes if row.recall is None],
    )
    recalls = [row.recall for row in classes if row.recall is not None]
    accuracy = float(np.mean(recalls)) if len(recalls) > 1 else None
    validation = {"balanced_accuracy": accuracy, "classes": list(map(asdict, classes))}
    stored = {"validation": validation, "inputs": inputs, **model.to_json()}
    write_file(out / MODEL_FILE, json.dumps(stored) + "\n")
    return TissueResult(out.absolute(), accuracy, classes, time.monotonic() - started)


def _require_same_inputs(path: Path, inputs: str) -> None:
    if exists(path):
        with suppress(ValueError, KeyError, TypeError):
            if json.loads(path.read_bytes())["inputs"] == inputs:
                return
        raise would_replace(path.parent, "another tissue model", Message("{out}"))


def _units(snapshot: Snapshot, slides: list[StoredSlide]) -> Integers:
    """What is held out together: a case with its duplicates, and all patches of no known case."""
    places = {slide.slide_id: at for at, slide in enumerate(slides)}
    whole = snapshot.with_slides([slide for slide in slides if slide.kind != "patch"])
    pairs = [(places[pair.first], places[pair.second]) for pair in duplicates_among(whole)]
    unknown = set(patches_without_case(slides))
    cases = ["" if slide.slide_id in unknown else slide.case_id for slide in slides]
    return linked(cases, pairs=pairs)


def _examples(snapshot: Snapshot, column: str) -> Examples:
    examples = _labelled_tiles(snapshot) if column == LABEL else defaultdict(list)
    if column != LABEL:
        Columns(snapshot).require(column)
    # If any tiles are labelled, a slide's `label` is taken for its diagnosis, which not all of its
    # tiles show. Then only patches are labelled by the column.
    only_patches, labelled_whole = bool(examples), []
    for slide, first in zip(snapshot.slides, snapshot.first_ids, strict=True):
        name = as_label(slide.metadata.get(column, ""))
        if name and slide.tiles and (slide.kind == "patch" or not only_patches):
            examples[name].append(first + evenly(slide.tiles, _MOST_TILES))
            labelled_whole += [slide.slide_id] if slide.tiles > 1 else []
    warn_about(
        f"slides give their {column} to all their tiles, which is right only if each shows one "
        "tissue. To learn a diagnosis, use `pathembed mil train`",
        labelled_whole,
    )
    return examples


def _labelled_tiles(snapshot: Snapshot) -> Examples:
    examples: Examples = defaultdict(list)
    kinds, stale = tile_kinds(snapshot), []
    for slide, first, own in zip(snapshot.slides, snapshot.first_ids, kinds, strict=True):
        drawn = [] if slide.kind == "patch" else read_boxes_of(snapshot.layout, slide.slide_id)
        boxes = [drawn_box for drawn_box in drawn if is_same_digest(drawn_box.digest, slide.digest)]
        stale += [slide.slide_id] if len(boxes) < len(drawn) else []
        if slide.tiles and (boxes or any(label for _, label in own)):
            labels = _labels(snapshot.reader.footprints(slide.file, slide.rows), boxes)
            for name in set(labels):
                if as_label(name):
                    examples[as_label(name)].append(first + np.flatnonzero(labels == name))
    warn_about("slides have boxes that were drawn on an earlier scan, and are left out", stale)
    return examples


def _labels(tiles: Footprints, boxes: list[DrawnBox]) -> NDArray[np.object_]:
    labels = np.array(tiles.labels, object)
    # In an annotation these two name no class. A box means whatever its maker called it.
    labels[np.isin(labels, (TISSUE, UNCLASSIFIED))] = ""
    # Where boxes overlap, the smaller one names the tile.
    for drawn in sorted(boxes, key=lambda drawn: -drawn.box.width * drawn.box.height):
        labels[tiles_in(drawn.box, tiles)] = drawn.label
    return labels


def _by_class(examples: Examples, label: str) -> Examples:
    """In sorted order, with all spellings of a class as one."""
    classes = Classes(examples)
    if len(names := classes.names) < 2:
        raise CohortError(
            Message(
                "Training needs two classes of tissue, and there is {}. Draw and name boxes in "
                "`pathembed ui`, embed with {annotations}, or name the patches' column with "
                "{label}.",
                some_names(names) or "none",
            )
        )
    if len(names) > MOST_CLASSES:
        raise CohortError(f"{label} has {len(names)} values; {MOST_CLASSES} classes is the limit.")
    classes.warn_of_doubts(label)
    merged: Examples = {name: [] for name in names}
    for number, ids in zip(classes.numbers(examples), examples.values(), strict=True):
        merged[names[number]] += ids
    return merged


def _centres_and_reach(vectors: Vectors, classes: Integers) -> tuple[Vectors, float]:
    counts = np.bincount(classes)
    centres = np.array([vectors[classes == at].mean(axis=0) for at in range(len(counts))])
    # Scaled to the distance that a tile would have if its class's centre had been computed without
    # it.
    distances = nearest(vectors, centres, 1)[1][:, 0] * (counts / (counts - 1).clip(1))[classes]
    return centres, float(np.quantile(distances, _WITHIN_REACH))


def _even_sample(by_slide: list[Integers], most: int) -> Integers:
    """At most `most` ids, evenly from the slides, so that no large annotation dominates."""
    ids = np.concatenate(
        [slide_ids[evenly(len(slide_ids), -(-most // len(by_slide)))] for slide_ids in by_slide]
    )
    return ids[evenly(len(ids), most)]
