"""`relink`: following slides that have moved, by their content."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from operator import attrgetter
from pathlib import Path

from pathembed.errors import Failure, SlideError, UsageError
from pathembed.remote.dicomweb import slides_on
from pathembed.remote.locations import Location, can_be_reached, for_each, locate
from pathembed.slides.digests import has_digest, stamp_of
from pathembed.slides.discovery import Source, discover
from pathembed.slides.failures import failure_of
from pathembed.slides.slide import open_slide
from pathembed.store.records import SlideInfo, Transfer
from pathembed.store.writer import writing
from pathembed.support.files import SAMPLED_LENGTH, as_path, explained, sampled_digest
from pathembed.support.progress import progress_bar


def relink(
    folder: Path | str, collection: Path | str, *, dicomweb: bool = False, progress: bool = False
) -> Transfer:
    """Point the collection at those of its slides that are under `folder`, renamed or not.

    That may be an address, and with `dicomweb` it is a server's. A slide that is neither there nor
    at its old path is listed in `failed`. No vector changes.
    """
    started, place = time.monotonic(), locate(folder)
    if not dicomweb and not place.is_dir():
        raise UsageError(f"{place} is not a folder. Name the one that the slides are in now.")
    with writing(as_path(collection), "relink") as writer:
        found = discover(slides_on(place) if dicomweb else [place])
        slides, moves = writer.collection.known_slides(), []
        (by_digest, failed), by_name = (
            _by_digest(found.sources, slides, progress),
            defaultdict(list),
        )
        for each in found.sources:
            by_name[each.path.name].append(each)
        olds = [locate(slide.path or "") for slide in slides]
        names = {old.name for old in olds}
        failed += [
            failure
            for failure in found.unreadable
            if (path := locate(failure.path)).name in names
            or not can_be_reached(path)
            or path.is_dir()
        ]
        not_found = 0
        for slide, old, is_there in zip(slides, olds, for_each(can_be_reached, olds), strict=True):
            namesakes = by_name[old.name]
            if source := _new_place(slide, by_digest[slide.digest], namesakes, is_there=is_there):
                # An imported slide's stamp is that of its feature file.
                stamp = slide.stamp if slide.kind == "imported" else stamp_of(source)
                moves.append((slide.slide_id, str(source.path), stamp))
            elif slide.path and not is_there:
                other = (
                    f" {namesakes[0].path} has its name, and other content." if namesakes else ""
                )
                reason = f"{slide.slide_id!r} is gone from there, and is not in {place}.{other}"
                failed.append(Failure(slide.path, reason))
                not_found += 1
        with writer.collection.catalogue(write=True) as catalogue:
            for move in moves:
                catalogue.relink_slide(*move)
    return Transfer(
        embedded=len(moves),
        skipped=len(slides) - len(moves) - not_found,
        failed=failed,
        tiles=0,
        seconds=time.monotonic() - started,
        runtime="pathembed",
    )


def _by_digest(
    sources: Sequence[Source], slides: Sequence[SlideInfo], progress: bool
) -> tuple[dict[str, list[Source]], list[Failure]]:
    """The sources that have each stored digest, and those that cannot be read."""
    by_path, by_sample = {source.path: source for source in sources}, defaultdict(set)
    for slide in slides:
        by_sample[slide.digest[:SAMPLED_LENGTH]].add(slide.digest)
    by_digest: dict[str, list[Source]] = {slide.digest: [] for slide in slides}
    failed: list[Failure] = []

    def add(path: Location) -> None:
        try:
            if (source := by_path[path]).fault:
                raise SlideError(source.fault)
            for digest in by_sample.get(sampled_digest(source.parts), ()):
                if has_digest(source, digest):
                    by_digest[digest].append(source)
        except (OSError, SlideError) as error:
            failed.append(failure_of(path, explained(error)))
        bar.update()

    with progress_bar(total=len(sources), desc="Reading", unit="file", shown=progress) as bar:
        for_each(add, list(by_path))
    return by_digest, failed


def _new_place(
    slide: SlideInfo, same: Sequence[Source], namesakes: Sequence[Source], *, is_there: bool
) -> Source | None:
    """The file that a slide has moved to, or None if it has not moved or cannot be told."""
    if slide.kind == "imported":
        same = [source for source in namesakes if _has_size_of(source, slide)]
        if len(same) > 1:
            return None
    old = locate(slide.path or "")
    if any(source.path == old for source in same):
        return None
    # Among copies, take the one whose path ends most like the old one. If the old file is still
    # there, a copy under another name is not its new place.
    best = max(
        sorted(same, key=attrgetter("id")),
        key=lambda source: _shared_ending(source.path, old),
        default=None,
    )
    renamed = best and best.path.name != old.name
    return None if renamed and slide.path and is_there else best


def _shared_ending(first: Location, second: Location) -> int:
    pairs = zip(reversed(first.parts), reversed(second.parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _has_size_of(source: Source, slide: SlideInfo) -> bool:
    """Whether an image has an imported slide's size, as its content was never recorded."""
    with suppress(SlideError), open_slide(source.path, mpp=slide.mpp) as opened:
        return (opened.width_px, opened.height_px) == (slide.width_px, slide.height_px)
    return False
