"""Reading what a model is to predict from the metadata: a class, a number or a survival time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pathembed.errors import CohortError, Message, Option, UsageError
from pathembed.mil.follow_up import complete_times, event_column, read_events
from pathembed.store.columns import Columns, cell
from pathembed.store.records import StoredSlide
from pathembed.store.snapshot import Snapshot
from pathembed.support.text import some_names
from pathembed.tables.cells import as_label, number
from pathembed.tables.cohort import spelling
from pathembed.tables.reading import column_name


@dataclass(frozen=True)
class Outcome:
    """`label` is a class, a number or a time. `event` says whether that time ended in the event."""

    label: str
    event: bool | None = None


def cells_of(snapshot: Snapshot, slides: Sequence[StoredSlide], name: str) -> dict[str, str]:
    """A column by slide id, less the blank cells and those that are marked as missing."""
    column = Columns(snapshot).require(name)
    texts = {slide.slide_id: as_label(cell(snapshot.recipe, slide, column)) for slide in slides}
    if not any(texts.values()):
        raise CohortError(
            f"None of these slides has a {column}. `pathembed metadata TABLE` adds it."
        )
    return {slide_id: text for slide_id, text in texts.items() if text}


def outcomes_of(
    snapshot: Snapshot, slides: Sequence[StoredSlide], task: str, label: str, event: str | None
) -> dict[str, Outcome]:
    """The outcomes by slide id. A slide that lacks its label or its event has none."""
    if (task == "survival") != (event is not None):
        raise UsageError(
            Message(
                "{task:survival} and {event} go together. {label} is then the time, and the "
                "event column holds 1 for an event and 0 for a case that was censored."
            )
        )
    labels = cells_of(snapshot, slides, label)
    if task != "classify":
        _require_numbers(labels, column_name(label), task)
    if event is None:
        return {name: Outcome(text) for name, text in labels.items()}
    events = read_events(slides, event, cells_of(snapshot, slides, event_column(event)))
    times = complete_times(slides, column_name(label), labels, events, event)
    return {name: Outcome(times[name], events[name]) for name in times if name in events}


def _require_numbers(labels: Mapping[str, str], column: str, task: str) -> None:
    if words := sorted({label for label in labels.values() if not math.isfinite(number(label))}):
        raise CohortError(
            Message(
                "{} needs numbers in {}, which holds {}. Correct or clear those with `pathembed "
                "metadata`.",
                Option("task", task),
                column,
                some_names(words),
            )
        )
    if task == "survival" and (early := [name for name in labels if number(labels[name]) < 0]):
        raise CohortError(f"A time cannot be negative, and {column} is in {some_names(early)}.")


def disagreeing(
    bags: Mapping[str, Sequence[StoredSlide]], outcomes: Mapping[str, Outcome], task: str
) -> list[str]:
    """The bags whose slides have different outcomes."""
    meaning = spelling if task == "classify" else number

    def count(slides: Sequence[StoredSlide]) -> int:
        found = (outcomes[slide.slide_id] for slide in slides if slide.slide_id in outcomes)
        return len({(meaning(outcome.label), outcome.event) for outcome in found})

    return [name for name, slides in bags.items() if count(slides) > 1]
