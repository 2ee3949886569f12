"""For `merge`: whether a case id that two collections both use names one patient or two."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import TypeVar

from pathembed.errors import CollectionError, Message, UsageError
from pathembed.store.groups import hospital_of_slide
from pathembed.store.records import SlideInfo
from pathembed.support.files import is_same_digest
from pathembed.support.text import some_names
from pathembed.tables.cohort import spelling, tcga_patient

log = logging.getLogger(__name__)

Slide = TypeVar("Slide", bound=SlideInfo)


def with_distinct_cases(
    arriving: Sequence[Slide], known: Mapping[str, SlideInfo], origin: str, shared_ids: str | None
) -> list[Slide]:
    """The slides `arriving` from the collection `origin`, with new case ids where they need them.

    `shared_ids` decides where the hospitals do not: same or different.
    """
    if shared_ids not in (None, "same", "different"):
        raise UsageError(Message("{shared_ids} is same or different, not {!r}.", shared_ids))
    ours, theirs = defaultdict(list), defaultdict(list)
    for slide in arriving:
        theirs[slide.case_id].append(slide)
    names = {slide.slide_id for slide in arriving}
    for other in known.values():
        if other.slide_id not in names:
            ours[other.case_id].append(other)
    renamed, unsure = {}, []
    for case in sorted(ours.keys() & theirs.keys()):
        has_one_slide = any(_is_known(slide, known) for slide in theirs[case])
        if tcga_patient(case) or has_one_slide:
            continue
        here, there = _hospitals(ours[case]), _hospitals(theirs[case])
        if here and there and not here.keys() & there.keys():
            renamed[case] = f"{there[min(there)]}:{case}"
        elif shared_ids == "different" and not (here and there):
            ids = (f"{origin}{f'-{n}' if n > 1 else ''}:{case}" for n in count(1))
            renamed[case] = next(name for name in ids if name not in ours)
        elif not ((here and there) or shared_ids):
            unsure.append(case)
    if unsure:
        raise CollectionError(
            Message(
                "{} has case ids that other slides here have too: {}. Nothing was merged. Add "
                "{shared_ids:same} if they are the same patients, or {shared_ids:different} if "
                "not. A hospital column in both collections settles it too.",
                *(origin, some_names(unsure)),
            )
        )
    if renamed:
        log.info(
            "These cases of %s are other patients: %s.", origin, some_names([*renamed.values()])
        )
    return [replace(slide, case_id=renamed.get(slide.case_id, slide.case_id)) for slide in arriving]


def _is_known(slide: SlideInfo, known: Mapping[str, SlideInfo]) -> bool:
    ours = known.get(slide.slide_id)
    return bool(
        ours and ours.case_id == slide.case_id and is_same_digest(ours.digest, slide.digest)
    )


def _hospitals(slides: Sequence[SlideInfo]) -> dict[str, str]:
    return {spelling(name): name for name in map(hospital_of_slide, slides) if name}
