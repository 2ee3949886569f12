"""Reading survival from clinical tables: who had the event, and how long each was followed."""

import logging
import math
import re
from collections.abc import Mapping, Sequence

from pathembed.errors import CohortError, Message, Option
from pathembed.store.records import StoredSlide
from pathembed.support.text import some_names
from pathembed.tables.cells import as_label, number
from pathembed.tables.cohort import spelling
from pathembed.tables.reading import column_name

log = logging.getLogger(__name__)

# These words say what happened, whatever their column is called.
_FATES = {
    **dict.fromkeys(("dead", "deceased", "died", "death", "event"), True),
    **dict.fromkeys(("alive", "living", "censored"), False),
}
_FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "y"), True),
    **dict.fromkeys(("0", "false", "no", "n"), False),
}
_NO_EVENT_NAME = re.compile(r"censor(ed|ship)|cnsr|alive|living|survived|survivor|event_?free")
# In published tables, a 1 under `censor` or `cens` is as often the event as its absence.
_UNSURE_NAME = re.compile(r"censor|(?<![a-z])cens(?![a-z])|free")
_NEGATED_NAME = re.compile(r"(?<![a-z])(un|not|non|no)_?(censor|alive|living|dead|event|surviv)")
_DEATH_NAME = re.compile(
    r"death|vital|dead|died|deceased|alive|living|censor|(?<![a-z])os(?![a-z])"
)
_FOLLOW_UP_NAME = re.compile(r"follow_?up|last_?contact|last_known_alive")
# A name that holds its own key, as in `dead_or_alive` or `status (1 dead, 0 alive)`.
_TWO_SIDED_NAME = re.compile(r"dead|death|died|deceased|(?<![a-z\d])[01](?![a-z\d])")
_UNIT = re.compile(r"day|week|month|year")
_NO_DURATION_NAME = re.compile(r"(?<![a-z])(age|date|birth|day|week|month|year)(?![a-z])")
_COLUMN_AND_VALUE = re.compile(r"(.+)=([^=()\[\]]+)")
_UNKNOWN = ("unknown", "unk", "missing", "not available", "not known")
_LARGEST_P, _LEAST_GAP = 0.01, 0.1


def event_column(event: str) -> str:
    """The column in `COLUMN`, or in `COLUMN=VALUE`, which names the value that marks an event."""
    return column_name(_split(event)[0])


def _split(event: str) -> tuple[str, str]:
    match = _COLUMN_AND_VALUE.fullmatch(event)
    return (match[1], match[2]) if match else (event, "")


def read_events(
    slides: Sequence[StoredSlide], event: str, cells: Mapping[str, str]
) -> dict[str, bool]:
    """By slide id, whether the event happened. `cells` are those of its column that are filled."""
    column, marked = event_column(event), _split(event)[1]
    cells = {name: text for name, text in cells.items() if spelling(text) not in _UNKNOWN}
    written = sorted(set(cells.values()))
    if marked:
        wanted = set(map(spelling, marked.split(",")))
        if absent := sorted(wanted - set(map(spelling, written))):
            raise CohortError(
                f"No {column} is {some_names(absent)}. It holds {some_names(written)}."
            )
        return {name: spelling(text) in wanted for name, text in cells.items()}
    fates = {name: _fate(text) for name, text in cells.items()}
    flags = {name: _FLAGS.get(spelling(text)) for name, text in cells.items()}
    if any(fates[name] is None and flags[name] is None for name in cells):
        raise CohortError(
            Message(
                "{} must hold 1 for an event and 0 for none, and holds {}. For other codes, name "
                "those of an event, as in {}.",
                *(column, some_names(written), Option("event", f"{column}=VALUE")),
            )
        )
    raised = {name: flag for name, flag in flags.items() if flag is not None}
    flag_of_event = _flag_of_event(slides, column, raised) if raised else True
    if not flag_of_event:
        log.info("In %s, 1 is read as censored, and 0 as the event.", column)
    return {
        name: raised[name] == flag_of_event if name in raised else bool(fates[name])
        for name in cells
    }


def _fate(text: str) -> bool | None:
    """What a cell says by itself. cBioPortal writes 1:DECEASED or 0:DiseaseFree."""
    code, _, word = spelling(text).rpartition(":")
    return _FATES.get(word, _FLAGS.get(code))


def _flag_of_event(slides: Sequence[StoredSlide], column: str, flags: Mapping[str, bool]) -> bool:
    is_inverted, is_negated = _NO_EVENT_NAME.search(column), _NEGATED_NAME.search(column)
    if not (is_inverted or is_negated or _UNSURE_NAME.search(column)):
        return True
    for other in sorted({name for slide in slides for name in slide.metadata}):
        pairs = {
            (flags[slide.slide_id], _FATES.get(spelling(cell).rpartition(":")[2]))
            for slide in slides
            if slide.slide_id in flags and (cell := as_label(slide.metadata.get(other, "")))
        }
        for flag in (True, False):
            if pairs == {(flag, True), (not flag, False)}:
                return flag  # A column of words, such as Dead and Alive, agrees with it throughout.
    if is_inverted and not (is_negated or _TWO_SIDED_NAME.search(column)):
        return False
    ways = (Option("event", f"{column}={code}") for code in "10")
    raise CohortError(
        Message(
            "In {}, 1 may mean an event or none. Give {} if 1 is the event, or {}.", column, *ways
        )
    )


def complete_times(
    slides: Sequence[StoredSlide],
    column: str,
    times: Mapping[str, str],
    events: Mapping[str, bool],
    event: str,
) -> dict[str, str]:
    """The `times` by slide id, with those that GDC keeps in a second column.

    It has the days to death for the dead, and the days to the last follow-up for the living.
    """
    unit = _UNIT.search(column)
    alike = sorted(
        name
        for name in {name for slide in slides for name in slide.metadata} - {column}
        if unit and unit[0] in name and not _NO_DURATION_NAME.search(name)
    )
    is_death = bool(_DEATH_NAME.search(event_column(event)))
    followed = [name for name in alike if _FOLLOW_UP_NAME.search(name)]
    died = [name for name in alike if "death" in name and is_death]
    completed, used = dict(times), set()
    for slide in slides:
        happened = events.get(slide.slide_id)
        # A last follow-up comes before the death, so it is no time for that.
        is_wanting = slide.slide_id not in times or (happened and "last" in column)
        if happened is None or not is_wanting:
            continue
        found = {
            name: number(slide.metadata.get(name, "")) for name in (died if happened else followed)
        }
        if known := [name for name, time in found.items() if 0 <= time < math.inf]:
            used.add(latest := max(known, key=found.__getitem__))
            completed[slide.slide_id] = slide.metadata[latest]
    if used:
        log.info("Beside %s, times are taken from %s.", column, " and ".join(sorted(used)))
    _require_even_losses(slides, column, completed, events, event_column(event))
    return completed


def _require_even_losses(
    slides: Sequence[StoredSlide],
    column: str,
    times: Mapping[str, str],
    events: Mapping[str, bool],
    event: str,
) -> None:
    """Refuse to leave out patients in a way that depends on their outcome."""
    from scipy.stats import fisher_exact

    timed = {slide.case_id for slide in slides if slide.slide_id in times}
    fates = {slide.case_id: events[slide.slide_id] for slide in slides if slide.slide_id in events}
    if len(set(fates.values())) == 1 and (blank := timed - fates.keys()):
        raise CohortError(
            f"{event} has one value, and is blank for {len(blank)} cases with a time. Leaving "
            "those out would bias the study. Fill it in for them with `pathembed metadata`."
        )
    sides = [{case for case in fates if fates[case] is fate} for fate in (True, False)]
    counts = [(len(side - timed), len(side & timed)) for side in sides]
    if not all(sides):
        return
    gap = abs(counts[0][0] / len(sides[0]) - counts[1][0] / len(sides[1]))
    if gap == 1 or (gap > _LEAST_GAP and fisher_exact(counts).pvalue < _LARGEST_P):
        raise CohortError(
            f"{column} is missing for {counts[0][0]} of {len(sides[0])} cases with the event, and "
            f"{counts[1][0]} of {len(sides[1])} without. Leaving those out would bias the study. "
            "With `pathembed metadata`, add a column that has the time to the event, or else to "
            "the last follow-up."
        )
