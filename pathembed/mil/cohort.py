"""The bags of a study: their slides, outcomes and groups, and who is left out."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pathembed.errors import CohortError, Message, Option, UsageError
from pathembed.mil.follow_up import event_column
from pathembed.mil.outcomes import Outcome, disagreeing, outcomes_of
from pathembed.mil.settings import TASKS
from pathembed.quality.duplicates import Duplicate, find_duplicates
from pathembed.stats.metrics import Predictions, predict
from pathembed.store.columns import Columns
from pathembed.store.groups import (
    Grouping,
    grouping_of,
    linked,
    person_of,
    require_known_groups,
    require_patients,
)
from pathembed.store.records import StoredSlide
from pathembed.store.selection import select
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Mask, Vectors, numbered
from pathembed.support.text import some_names, warn_about
from pathembed.tables.cells import number
from pathembed.tables.cohort import Classes, is_outcome
from pathembed.tables.conditions import Where, conditions_of
from pathembed.tables.reading import column_name
from pathembed.tissue.model import TissueChoice
from pathembed.tissue.tile_classes import TileClasses

log = logging.getLogger(__name__)


DAMAGED = "have features that are damaged or missing"
FILTERED = "do not meet the filter on"
OTHER_TASKS = Message("To predict a number, use {task:regress}, or for a time {task:survival}.")
_MOST_NUMERIC_CLASSES = 10
_VALUE_STRATA = 4


class LeftOut(dict[str, list[str]]):
    """The ids of the slides that are left out, by the reason."""

    def keep(
        self, slides: Sequence[StoredSlide], kept: Sequence[object], reason: str, effect: str = ""
    ) -> list[StoredSlide]:
        """Return the slides that are `kept`, and note the others under `reason`.

        With an `effect`, such as "are left out", it also warns of them.
        """
        if lost := [slide.slide_id for slide, stays in zip(slides, kept, strict=True) if not stays]:
            self[reason] = lost
            if effect:
                warn_about(f"slides {reason}, and {effect}", lost)
        return [slide for slide, stays in zip(slides, kept, strict=True) if stays]


@dataclass(frozen=True, kw_only=True)
class Study:
    """What is to be predicted, and from which slides. The fields are keywords of `train_mil`."""

    label: str
    positive: str | None = None
    task: str = "classify"
    event: str | None = None
    group: str | None = None
    by: str | None = None
    covariates: Sequence[str] = ()
    where: Where | None = ()
    tissue: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.task not in TASKS:
            raise UsageError(Message("{task} must be one of {}.", ", ".join(TASKS)))
        if self.positive is not None and self.task != "classify":
            raise UsageError(Message("{positive} is for {task:classify}."))


@dataclass(frozen=True, eq=False, kw_only=True)
class Cohort:
    """The bags of a study, with their targets.

    A bag is the tiles of its `members`: one slide, or all those of a case. To classify, `targets`
    index `classes`, as does `positive`, which is None past two classes. Otherwise they are values
    or times, and `classes` name the two ends of the scale.
    """

    label: str
    members: list[list[StoredSlide]]
    classes: tuple[str, ...]
    targets: NDArray[Any]
    positive: int | None
    task: str = "classify"
    by: str = "slide"
    event: str | None = None
    events: Mask | None = None
    grouping: Grouping | None = None
    duplicates: Sequence[Duplicate] = ()
    covariates: Sequence[str] = ()
    left_out: Mapping[str, list[str]] = field(default_factory=dict)
    tissue: TissueChoice | None = None
    kept_tiles: Mapping[str, Mask] | None = None
    """By slide id, which tiles are of the `tissue`."""

    @cached_property
    def slides(self) -> list[StoredSlide]:
        """The first slide of each bag."""
        return [members[0] for members in self.members]

    @property
    def positive_class(self) -> str | None:
        return None if self.positive is None else self.classes[self.positive]

    @cached_property
    def cases(self) -> Integers:
        """A number for each bag's case."""
        return numbered([slide.case_id for slide in self.slides])

    @property
    def group(self) -> str | None:
        return self.grouping.column if self.grouping else None

    @cached_property
    def patients(self) -> Integers:
        """As `cases`, but cases that share a patient's id or a duplicate slide are one."""
        place = {slide.slide_id: at for at, slide in enumerate(self._every_slide)}
        both = (pair for pair in self.duplicates if {pair.first, pair.second} <= place.keys())
        pairs = [(place[pair.first], place[pair.second]) for pair in both]
        return self._joined(self.cases, list(map(person_of, self._every_slide)), pairs)

    @cached_property
    def _every_slide(self) -> list[StoredSlide]:
        return [slide for bag in self.members for slide in bag]

    def _joined(
        self, of_bags: Integers, of_slides: Sequence[str], pairs: Sequence[tuple[int, int]] = ()
    ) -> Integers:
        sizes = np.array(list(map(len, self.members)))
        joined = linked(np.repeat(of_bags, sizes), of_slides, pairs=pairs)
        return np.asarray(joined[sizes.cumsum() - 1])

    @cached_property
    def groups(self) -> Integers:
        """Each bag's group, which stays in one fold. Groups that share a patient are one."""
        if self.grouping is None:
            return self.patients
        names = [self.grouping.names[slide.slide_id] for slide in self._every_slide]
        return self._joined(self.patients, names)

    def predictions(self, rows: Integers, outputs: Vectors, threshold: float | None) -> Predictions:
        """A model's `outputs` for the bags `rows`, beside the truth."""
        predicted = predict(outputs, self.positive, threshold)
        events = None if self.events is None else self.events[rows]
        units = self.cases[rows], self.groups[rows]
        return Predictions(self.targets[rows], outputs, predicted, *units, self.task, events)

    @cached_property
    def strata(self) -> Integers:
        """What the folds are stratified by: classes, events, or the quartiles of the values."""
        if self.task == "classify":
            return self.targets
        if self.events is not None:
            return numbered(self.events)
        edges = np.quantile(self.targets, np.linspace(0, 1, _VALUE_STRATA + 1)[1:-1])
        return numbered(np.digitize(self.targets, edges))


def usable_slides(
    snapshot: Snapshot, slides: Sequence[StoredSlide], where: Where | None, left_out: LeftOut
) -> list[StoredSlide]:
    """Those of a snapshot's `slides` that meet the conditions, and have tiles."""
    conditions = conditions_of(where)
    selection = select(snapshot, conditions, annotations=False)
    rule = " and ".join(map(str, conditions))
    if selection.partial:
        raise CohortError(
            Message("{where} {} takes only some tiles of a slide, and a bag holds them all.", rule)
        )
    unwanted = {
        slide.slide_id for slide in compress(snapshot.slides, ~selection.wanted) if slide.tiles
    }
    met = [slide.slide_id not in unwanted for slide in slides]
    columns = " and ".join(dict.fromkeys(condition.column for condition in conditions))
    slides = left_out.keep(slides, met, f"{FILTERED} {columns}")
    if not any(slide.tiles for slide in slides):
        if not all(met):
            raise CohortError(Message("No slide is left by {where} {}.", rule))
        empty = some_names([slide.slide_id for slide in slides]) or "the collection"
        raise CohortError(f"There is no slide with tiles. Empty: {empty}.")
    return left_out.keep(slides, [slide.tiles for slide in slides], "have no tiles", "are left out")


def bags_by(slides: Sequence[StoredSlide], by: str) -> dict[str, list[StoredSlide]]:
    if by not in ("slide", "case"):
        raise UsageError(Message("{by} must be slide or case, not {!r}.", by))
    bags = defaultdict(list)
    for slide in slides:
        bags[slide.case_id if by == "case" else slide.slide_id].append(slide)
    return bags


def unit_of(slides: Sequence[StoredSlide], outcomes: Mapping[str, Outcome], task: str) -> str:
    """The case, if cases are known and each one's slides agree on the outcome."""
    is_known = any(slide.case_id != slide.slide_id for slide in slides)
    return (
        "case" if is_known and not disagreeing(bags_by(slides, "case"), outcomes, task) else "slide"
    )


def labelled_bags(
    bags: Mapping[str, list[StoredSlide]],
    outcomes: Mapping[str, Outcome],
    task: str,
    columns: Sequence[str | None],
    left_out: LeftOut,
) -> dict[str, Outcome]:
    """The outcome of each bag that has one. `outcomes` are by slide id, from the `columns`."""
    if disputed := disagreeing(bags, outcomes, task):
        cause = f"The slides of some cases have different labels, such as {disputed[0]}"
        raise CohortError(Message("{}. Use {by:slide}.", cause))
    found = {
        name: outcomes[slide.slide_id]
        for name, members in bags.items()
        for slide in reversed(members)
        if slide.slide_id in outcomes
    }
    slides = [slide for members in bags.values() for slide in members]
    kept = [name in found for name, members in bags.items() for _ in members]
    lacking = " or ".join(event_column(column) for column in columns if column)
    left_out.keep(
        slides, kept, f"have no {lacking} (blank, or marked as missing)", "count in no metric"
    )
    return found


def select_cohort(snapshot: Snapshot, study: Study) -> Cohort:
    """The bags that have all that the study needs."""
    left_out = LeftOut({DAMAGED: list(snapshot.left_out)} if snapshot.left_out else {})
    slides = usable_slides(snapshot, snapshot.slides, study.where, left_out)
    tissue, kept_tiles = None, None
    if study.tissue:
        tissue = TissueChoice.of(snapshot, study.tissue)
        kept_tiles = _tiles_of(snapshot, tissue)
        has_tissue = [kept_tiles[slide.slide_id].any() for slide in slides]
        if not any(has_tissue):
            raise CohortError(f"No slide has a tile of {tissue}.")
        slides = left_out.keep(slides, has_tissue, f"have no tile of {tissue}", "are left out")
    label, event = column_name(study.label), study.event
    of_slides = outcomes_of(snapshot, slides, study.task, label, event)
    bags = bags_by(slides, by := study.by or unit_of(slides, of_slides, study.task))
    outcomes = labelled_bags(bags, of_slides, study.task, (label, event), left_out)
    if not outcomes:
        raise CohortError(f"No slide has both a {label} and a {event}.")
    members = [bags[name] for name in outcomes]
    require_patients(slides := [slide for bag in members for slide in bag])
    if grouping := grouping_of(snapshot, slides, study.group):
        if study.group is None:
            require_known_groups(grouping)
        places = Counter(
            case for case, _ in {(each.case_id, grouping.names[each.slide_id]) for each in slides}
        )
        warn_about(
            f"cases have slides of more than one {grouping.column}, and each counts as one "
            "patient. If they are not, give them case ids that differ",
            sorted(case for case, count in places.items() if count > 1),
        )
    covariates = list(dict.fromkeys(map(Columns(snapshot).require, study.covariates)))
    own = label, event and event_column(event)
    for option, columns in (
        ("group", [grouping.column] if grouping else []),
        ("covariates", covariates),
    ):
        for column in columns:
            if column in own or (event and is_outcome(column)):
                raise UsageError(
                    Message("{} is an outcome, so it cannot be {}.", column, Option(option))
                )
    classes, targets, positive = _targets(study, label, [each.label for each in outcomes.values()])
    events = np.array([each.event for each in outcomes.values()], bool) if event else None
    if events is not None and events.sum() < 2:
        raise CohortError(f"Training needs events, and {event} has {events.sum()}.")
    return Cohort(
        label=label,
        members=members,
        classes=classes,
        targets=targets,
        positive=positive,
        task=study.task,
        by=by,
        event=event,
        events=events,
        grouping=grouping,
        duplicates=find_duplicates(snapshot),
        covariates=covariates,
        left_out=left_out,
        tissue=tissue,
        kept_tiles=kept_tiles,
    )


def _tiles_of(snapshot: Snapshot, tissue: TissueChoice) -> dict[str, Mask]:
    classes, slides = TileClasses.of(snapshot, tissue.model), enumerate(snapshot.slides)
    return {slide.slide_id: tissue.takes(classes.of_slide(at)) for at, slide in slides}


def _targets(
    study: Study, column: str, labels: Sequence[str]
) -> tuple[tuple[str, ...], NDArray[Any], int | None]:
    """A cohort's `classes`, `targets` and `positive`."""
    if study.task != "classify":
        if len(set(values := np.array(list(map(number, labels))))) < 2:
            raise CohortError(f"Training needs slides that differ in {column}.")
        scale = "risk" if study.event else column
        return (f"lower {scale}", f"higher {scale}"), values, 1
    classes = Classes(labels)
    if len(names := classes.names) < 2:
        raise CohortError(f"Every labelled slide is {names[0]!r}. Training needs two classes.")
    if len(names) > _MOST_NUMERIC_CLASSES and all(math.isfinite(number(name)) for name in names):
        log.warning(
            Message(
                "{} holds {} numbers, each taken as a class. {}", column, len(names), OTHER_TASKS
            )
        )
    classes.warn_of_doubts(column)
    positive = 1 if study.positive is None else int(classes.numbers([study.positive])[0])
    if study.positive is not None and (len(names) > 2 or positive < 0):
        raise UsageError(
            Message(
                "{positive} must name one of two classes, and {} has {}.", column, some_names(names)
            )
        )
    return tuple(names), classes.numbers(labels), positive if len(names) == 2 else None
