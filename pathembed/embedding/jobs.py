"""Units of work, and which inputs need one.

New and changed inputs get a job. Finished ones, and those that were only moved, do not.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pathembed.errors import Failure, Message, SlideError
from pathembed.remote.address import Address
from pathembed.remote.locations import Location
from pathembed.remote.servers import in_parallel
from pathembed.remote.staging import Wanted
from pathembed.slides.annotations import find_annotations
from pathembed.slides.digests import digest_of, has_digest, stamp_of
from pathembed.slides.discovery import Source
from pathembed.slides.inputs import Inputs
from pathembed.slides.planning import SlidePlan
from pathembed.slides.slide import open_slide
from pathembed.slides.tiling import TilePlan, Tiling
from pathembed.store.collection import Collection
from pathembed.store.features import FeatureHeader
from pathembed.store.records import SlideInfo, StoredSlide
from pathembed.support.file_names import TIFF_SUFFIXES
from pathembed.support.files import explained, is_same_digest
from pathembed.support.text import warn_about

PATCHES_PER_FILE = 2048


@dataclass(frozen=True)
class SlideJob:
    """A slide to tile. Planning fills in the scale and size in `info`.

    `like` is the folder of a collection whose tiles of this slide are to be used.
    """

    source: Source
    info: SlideInfo
    tiling: Tiling
    fallback_mpp: float | None = None
    annotations: Path | None = None
    like: Path | None = None

    @property
    def infos(self) -> tuple[SlideInfo, ...]:
        return (self.info,)


@dataclass(frozen=True)
class PatchJob:
    """Patch images, which share a file unless they take long."""

    infos: tuple[SlideInfo, ...]
    paths: tuple[Location, ...]


@dataclass(frozen=True)
class PlannedSlide:
    """`stretches` are what to fetch of a remote slide, for one run of its blocks after another."""

    job: SlideJob
    info: SlideInfo
    plan: SlidePlan
    stretches: Sequence[Wanted] = ()

    @property
    def tiles(self) -> TilePlan:
        return self.plan.tiles


@dataclass(frozen=True)
class Written:
    """A finished feature file, not yet in the catalogue, and its share of blurred tiles."""

    name: str
    header: FeatureHeader
    blurred: float | None = None


Job = SlideJob | PatchJob
Planned = PlannedSlide | PatchJob | Failure


def settings_of(info: SlideInfo) -> dict[str, Any]:
    """How a slide was tiled: the source of its scale, its annotations, and why it is empty."""
    return dict(json.loads(info.settings or "{}"))


def expected_tiles(jobs: Sequence[Job], planned: Sequence[Planned]) -> int:
    """Estimate the tiles of all `jobs`, from the average of the slides planned so far."""
    known = [len(slide.tiles) for slide in planned if isinstance(slide, PlannedSlide)]
    each = sum(known) // max(1, len(known))
    return sum(len(job.infos) if isinstance(job, PatchJob) else each for job in jobs)


@dataclass(frozen=True)
class TileRequest:
    """Which tiles a slide gets. With `like`, they are the ones that it has in that collection."""

    tiling: Tiling
    slide_mpp: float | None = None
    annotations: Path | None = None
    like: Collection | None = None


@dataclass
class Selection:
    """What a run must do. `metadata` is by stored id; `moved` has (id, new path, new stamp)."""

    jobs: list[Job] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    moved: list[tuple[str, str, str]] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    metadata: dict[str, dict[str, str]] = field(default_factory=dict)


def select_work(inputs: Inputs, stored: Iterable[SlideInfo], request: TileRequest) -> Selection:
    """Sort the inputs into jobs, finished ones and failures, given the `stored` slides."""
    by_id = {slide.slide_id: slide for slide in stored}
    templates = {slide.slide_id: slide for slide in (request.like.slides() if request.like else ())}
    ids_by_path = {slide.path: name for name, slide in (templates | by_id).items()}
    selection = Selection(failed=[replace(bad, path=str(bad.path)) for bad in inputs.unreadable])
    patches, unscaled, taken = [], [], set()
    listed = {found.id for found in inputs.sources}
    digest, with_patients = _remote_digests(inputs.sources, by_id.values()), inputs.rows()
    for found in inputs.sources:
        # A file keeps its id when it is reached through another folder or table.
        name = found.id if found.id in inputs.named else ids_by_path.get(str(found.path), found.id)
        source, known, template = replace(found, id=name), by_id.get(name), templates.get(name)
        # A server's patient id must not replace one that a table has given earlier.
        columns = (inputs.metadata if known or template else with_patients).get(found.id, {})
        try:
            if source.fault:
                raise SlideError(source.fault)
            if name in taken:
                raise _id_taken(source, "another input")
            source = _with_stored_kind(source, known or template)
            same_file = by_id.get(ids_by_path.get(str(source.path), name))
            if same_file and not known and same_file.slide_id not in listed:
                raise SlideError(
                    f"{source.path} is stored already, as {same_file.slide_id!r}. Use that id in "
                    f"place of {name!r}, or `pathembed remove` it first."
                )
            job = _job_for(source, columns, known, template, request, selection, digest)
        except (SlideError, OSError) as error:
            selection.failed.append(Failure(str(source.path), explained(error)))
            continue
        taken.add(name)
        if template:
            columns = {"case_id": template.case_id, **template.metadata, **columns}
        if columns:
            selection.metadata[name] = columns
        if job is None:
            selection.skipped.append(name)
        elif source.kind == "patch":
            patches.append(job)
            if _has_unused_scale(source, request):
                unscaled.append(name)
        else:
            selection.jobs.append(job)
    warn_about(
        Message(
            "small images are taken as patches and resized whole, so their scale is unused. "
            "To tile them at it, `pathembed remove` them and add {as_slides}"
        ),
        unscaled,
    )
    for start in range(0, len(patches), PATCHES_PER_FILE):
        some = patches[start : start + PATCHES_PER_FILE]
        infos, paths = zip(*((job.info, job.source.path) for job in some), strict=True)
        selection.jobs.append(PatchJob(infos, paths))
    return selection


def _remote_digests(
    sources: Sequence[Source], stored: Iterable[SlideInfo]
) -> Callable[[Source], str]:
    """`digest_of`, with those of new remote sources taken in advance, side by side."""
    finished = {(slide.path, slide.stamp) for slide in stored}

    def digest_if_new(source: Source) -> str | SlideError | None:
        try:
            return None if (str(source.path), stamp_of(source)) in finished else digest_of(source)
        except SlideError as error:
            return error

    remote = [each for each in sources if isinstance(each.path, Address) and not each.fault]
    taken = dict(
        zip((each.path for each in remote), in_parallel(digest_if_new, remote), strict=True)
    )

    def digest(source: Source) -> str:
        if isinstance(found := taken.get(source.path), SlideError):
            raise found
        return found or digest_of(source)

    return digest


def _with_stored_kind(source: Source, stored: SlideInfo | None) -> Source:
    """A small image that was tiled stays a slide, and a patch stays a patch."""
    if stored is None or stored.kind == source.kind:
        return source
    if stored.kind == "slide":
        return replace(source, kind="slide")
    if stored.stamp == stamp_of(source):
        raise SlideError(
            f"{source.path} is stored as the patch {stored.slide_id!r}. "
            "`pathembed remove` it first to tile it."
        )
    return source


def _has_unused_scale(patch: Source, request: TileRequest) -> bool:
    """Whether a scale was given for a patch, or it has its own and would give several tiles."""
    if patch.mpp or request.slide_mpp:
        return True
    if patch.path.suffix.lower() not in TIFF_SUFFIXES or isinstance(patch.path, Address):
        return False
    with suppress(SlideError), open_slide(patch.path) as image:
        return min(image.width_px, image.height_px) * image.mpp >= 2 * min(request.tiling.sizes_um)
    return False


def _job_for(
    source: Source,
    columns: Mapping[str, str],
    stored: SlideInfo | None,
    template: StoredSlide | None,
    request: TileRequest,
    selection: Selection,
    take_digest: Callable[[Source], str],
) -> SlideJob | None:
    """The job for a source, or None if it is finished. A move is noted in `selection`.

    `stored` is the slide in this collection, and `template` is the slide in `request.like`.
    """
    stamp, path = stamp_of(source), str(source.path)
    annotations = None
    if request.annotations and source.kind == "slide":
        annotations = find_annotations(request.annotations, source.id)
    settings = {}
    if annotations:
        settings["annotations"] = hashlib.sha256(annotations.read_bytes()).hexdigest()
    if stored and stored.path != path:
        if not has_digest(source, stored.digest):
            raise _id_taken(source, stored.path)
        selection.moved.append((source.id, path, stamp))
        stored = replace(stored, path=path, stamp=stamp)
    if template:
        settings = settings_of(template)
        source = replace(source, mpp=template.mpp)
    finished = isinstance(stored, StoredSlide) and stored.stamp == stamp
    if stored and finished and _has_same_tiles(stored, source, settings, request):
        return None
    digest, like = take_digest(source), request.like.folder if request.like else None
    if like and (template is None or not _is_of(template, source, digest)):
        raise SlideError(
            Message(
                "{} has no tiles of {} as it is now. Embed it there first, or leave out {like}.",
                like,
                path,
            )
        )
    if request.annotations and source.kind == "slide" and not annotations:
        raise SlideError(
            Message(
                "{} has no annotation file named after {!r}. Add one, or embed this slide "
                "without {annotations}.",
                request.annotations,
                source.id,
            )
        )
    if stored and not template:
        source = _keep_earlier_choices(source, stored, digest, annotated=bool(annotations))
    info = SlideInfo(
        slide_id=source.id,
        case_id=columns.get("case_id") or (template.case_id if template else source.id),
        kind=source.kind,
        tiles=1,
        path=path,
        stamp=stamp,
        digest=digest,
        settings=json.dumps(settings) if settings else "",
    )
    return SlideJob(source, info, request.tiling, request.slide_mpp, annotations, like)


def _is_of(stored: SlideInfo, source: Source, digest: str) -> bool:
    """A remote slide's `digest` may be of another kind than the stored one."""
    return is_same_digest(stored.digest, digest) or has_digest(source, stored.digest)


def _keep_earlier_choices(
    source: Source, stored: SlideInfo, digest: str, *, annotated: bool
) -> Source:
    """Keep the scale that a slide was given before, and refuse to drop its annotations."""
    before = settings_of(stored)
    if "annotations" in before and not annotated:
        raise SlideError(
            Message(
                "{!r} must be embedded again, and had annotated regions. Give {annotations}, "
                "or `pathembed remove` it first to take all of its tissue.",
                source.id,
            )
        )
    if source.mpp or before.get("scale") != "given":
        return source
    if not _is_of(stored, source, digest):
        raise SlideError(
            f"{source.id!r} was given {stored.mpp} µm/px, and its file has changed since. Give its "
            "scale in a table's `mpp` column, or `pathembed remove` it first to use the file's."
        )
    return replace(source, mpp=stored.mpp)


def _has_same_tiles(
    stored: SlideInfo, source: Source, settings: Mapping[str, str], request: TileRequest
) -> bool:
    """Whether the options would give the stored tiles. One that is left out changes nothing."""
    if source.kind == "patch":
        return True
    before = settings_of(stored)
    mpp = source.mpp or (request.slide_mpp if before.get("scale") == "fallback" else None)
    annotations = settings.get("annotations")
    return mpp in (None, stored.mpp) and annotations in (None, before.get("annotations"))


def _id_taken(source: Source, owner: str | None) -> SlideError:
    return SlideError(
        f"The id {source.id!r} belongs to {owner}, which is a different file from {source.path}. "
        "Give this one a slide_id of its own in a table, or `pathembed remove` the other."
    )
