"""What a study keeps on one side of every split: patients, and hospitals if they are known."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pathembed.errors import CohortError, Message, Option
from pathembed.store.columns import Columns, cell, patches_without_case
from pathembed.store.records import SlideInfo, StoredSlide
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers
from pathembed.support.text import some_names
from pathembed.tables.cells import as_label
from pathembed.tables.cohort import (
    HOSPITAL,
    NO_GROUP,
    hospital_columns,
    hospital_of,
    one_spelling,
    patient_of,
    spelling,
)
from pathembed.tables.reading import column_name

_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Grouping:
    """Each slide's value of `column`, by its id. It is empty where it is not known."""

    column: str
    names: dict[str, str]


def hospital_of_slide(slide: SlideInfo) -> str:
    metadata = slide.metadata if isinstance(slide, StoredSlide) else {}
    return hospital_of(metadata, slide.case_id, slide.slide_id)


def person_of(slide: StoredSlide) -> str:
    """A slide's patient by all but its `case_id`, which may be one of several accessions."""
    found = patient_of(slide.slide_id, slide.metadata)
    return (
        f"{spelling(hospital_of_slide(slide))}/{found}"
        if found != slide.slide_id
        else f"/{slide.case_id}"
    )


def grouping_of(
    snapshot: Snapshot, slides: Sequence[StoredSlide], named: str | None = None
) -> Grouping | None:
    """The column that the user `named`, or else the hospital if the slides are from several."""
    named = named and column_name(named)
    if named == NO_GROUP:
        return None
    columns = hospital_columns({name for slide in slides for name in slide.metadata})
    columns = [name for name in columns if not _numbers_patients(name, slides)]
    found = {
        slide.slide_id: hospital_of(
            {name: slide.metadata.get(name, "") for name in columns}, slide.case_id, slide.slide_id
        )
        for slide in slides
    }
    column = columns[0] if columns else HOSPITAL
    if named and not (named == column and any(found.values())):
        column = Columns(snapshot).require(named)
        found = {slide.slide_id: as_label(cell(snapshot.recipe, slide, column)) for slide in slides}
    spelt = one_spelling(found.values())
    if not named and len(set(spelt.values()) - {""}) < 2:
        return None
    of_case = {slide.case_id: found[slide.slide_id] for slide in slides if found[slide.slide_id]}
    names = {
        slide.slide_id: spelt[found[slide.slide_id] or of_case.get(slide.case_id, "")]
        for slide in slides
    }
    return Grouping(column, names)


def _numbers_patients(column: str, slides: Sequence[StoredSlide]) -> bool:
    """Whether a column such as `hospital_id` holds the number that a hospital gave each patient."""
    pairs = {(slide.case_id, slide.metadata.get(column, "")) for slide in slides}
    values = [value for _, value in pairs if value]
    return column.endswith("id") and len(set(values)) > _NEARLY_ALL * len(values)


def require_known_groups(grouping: Grouping) -> None:
    """Slides of no known hospital count as one more. That is honest only while they are few."""
    unknown = [slide_id for slide_id, name in grouping.names.items() if not name]
    if len(unknown) > (1 - _NEARLY_ALL) * len(grouping.names):
        raise CohortError(
            Message(
                "{} slides have no {}, such as {}, so a fold could test the one that it learnt "
                "from. Fill it in with `pathembed metadata`, count them as one more with {}, or "
                "keep only patients apart with {}.",
                *(len(unknown), grouping.column, unknown[0]),
                *(Option("group", name) for name in (grouping.column, NO_GROUP)),
            )
        )


def linked(*partitions: ArrayLike, pairs: ArrayLike = ()) -> Integers:
    """A number for each row, which is the same for rows that any partition or pair joins."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = [np.reshape(np.asarray(pairs, np.int64), (-1, 2))]
    for partition in partitions:
        _, firsts, parts = np.unique(partition, return_index=True, return_inverse=True)
        links.append(np.column_stack([np.arange(len(parts)), firsts[parts]]))
    ends, rows = np.concatenate(links).T, len(links[-1])
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), (rows, rows))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def most_honest_folds(groups: Integers, classes: Sequence[str], column: str) -> int:
    """How many folds can each test every class. A class that lies in one group is refused."""
    names, numbers = np.unique(classes, return_inverse=True)
    spread = np.bincount(np.unique([numbers, groups], axis=1)[0])
    if spread.min() > 1:
        return int(spread.min())
    if groups.any():
        lone = some_names([repr(name) for name in names[spread == 1].tolist()])
        cause = f"All of {lone} comes from one {column}, so a model could learn that in its place"
    else:
        cause = (
            f"The slides have one {column}, or shared patients or duplicates join them all. If "
            f"each {column} numbers its own patients, give them a case_id that tells them apart"
        )
    raise CohortError(
        Message(
            "There is no honest split. {}. Add cases from elsewhere, leave some out with a filter, "
            "or accept figures that may be far too high with {}.",
            *(cause, Option("group", NO_GROUP)),
        )
    )


def require_patients(slides: Iterable[StoredSlide]) -> None:
    """Refuse to split patches whose patient is unknown."""
    if names := patches_without_case(slides):
        raise CohortError(
            f"{len(names)} patches have no case_id, such as {names[0]}. They would be tested on "
            "their own patient's other patches, which says nothing about new patients. Add a "
            "case_id or patient_id column with `pathembed metadata TABLE`."
        )
