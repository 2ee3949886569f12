"""`relink`: following slides that have moved, by their content."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from pathembed.errors import Failure, SlideError, UsageError
from pathembed.slides.discovery import Source, digest_of, discover, stamp_of
from pathembed.slides.slide import open_slide
from pathembed.store.records import SlideInfo, Transfer
from pathembed.store.writer import writing
from pathembed.support.files import as_path, exists, explained, sampled_digest
from pathembed.support.progress import progress_bar


def relink(folder: Path | str, collection: Path | str, *, progress: bool = False) -> Transfer:
    """Point the collection at those of its slides that are under `folder`, renamed or not.

    A slide that is neither there nor at its old path is listed in `failed`. No vector changes.
    """
    started, folder = time.monotonic(), as_path(folder)
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Name the one that the slides are in now.")
    with writing(as_path(collection), "relink") as writer:
        found = discover([folder])
        by_digest, by_name, failed = defaultdict(list), defaultdict(list), []
        for source in progress_bar(found.sources, desc="Reading", unit="file", shown=progress):
            by_name[source.path.name].append(source)
            try:
                # Earlier releases stored only the sampled digest.
                for digest in {digest_of(source), sampled_digest(source.parts)}:
                    by_digest[digest].append(source)
            except OSError as error:
                failed.append(Failure(source.path, explained(error)))
        slides, moves = writer.collection.known_slides(), []
        names = {Path(slide.path or "").name for slide in slides}
        paths = ((Path(failure.path), failure.reason) for failure in found.unreadable)
        failed += [
            Failure(path, why) for path, why in paths if path.name in names or not path.is_file()
        ]
        for slide in slides:
            namesakes = by_name[Path(slide.path or "").name]
            if source := _new_place(slide, by_digest, namesakes):
                # An imported slide's stamp is that of its feature file.
                stamp = slide.stamp if slide.kind == "imported" else stamp_of(source)
                moves.append((slide.slide_id, str(source.path), stamp))
            elif slide.path and not exists(Path(slide.path)):
                other = (
                    f" {namesakes[0].path} has its name, and other content." if namesakes else ""
                )
                reason = f"{slide.slide_id!r} is gone from there, and is not in {folder}.{other}"
                failed.append(Failure(slide.path, reason))
        with writer.collection.catalogue(write=True) as catalogue:
            for move in moves:
                catalogue.relink_slide(*move)
    not_found = sum(isinstance(failure.path, str) for failure in failed)
    return Transfer(
        embedded=len(moves),
        skipped=len(slides) - len(moves) - not_found,
        failed=failed,
        tiles=0,
        seconds=time.monotonic() - started,
        runtime="pathembed",
    )


def _new_place(
    slide: SlideInfo, by_digest: Mapping[str, Sequence[Source]], namesakes: Sequence[Source]
) -> Source | None:
    """The file that a slide has moved to, or None if it has not moved or cannot be told."""
    if slide.kind == "imported":
        same = [source for source in namesakes if _has_size_of(source, slide)]
        if len(same) > 1:
            return None
    else:
        same = list(by_digest.get(slide.digest, ()))
    old = Path(slide.path or "")
    if any(source.path == old for source in same):
        return None
    # Among copies, take the one whose path ends most like the old one. If the old file is still
    # there, a copy under another name is not its new place.
    best = max(same, key=lambda source: _shared_ending(source.path, old), default=None)
    renamed = best and best.path.name != old.name
    return None if renamed and slide.path and exists(old) else best


def _shared_ending(first: Path, second: Path) -> int:
    pairs = zip(reversed(first.parts), reversed(second.parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _has_size_of(source: Source, slide: SlideInfo) -> bool:
    """Whether an image has an imported slide's size, as its content was never recorded."""
    with suppress(SlideError), open_slide(source.path, mpp=slide.mpp) as opened:
        return (opened.width_px, opened.height_px) == (slide.width_px, slide.height_px)
    return False
