"""A study's folds: made with `stats.folds` and checked, or read from split files."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pathembed.errors import CohortError, Message, Option, TableError, UsageError
from pathembed.mil.cohort import OTHER_TASKS, Cohort
from pathembed.stats.folds import assign_folds, hold_out
from pathembed.store.groups import most_honest_folds
from pathembed.support.arrays import Integers
from pathembed.support.file_names import strip_slide_extension
from pathembed.support.text import some_names, warn_about
from pathembed.tables.cells import number
from pathembed.tables.reading import read_table

log = logging.getLogger(__name__)


_DEFAULT_FOLDS = 5
_LEAST_OF_A_SHARE, _FEWEST_TO_LEARN = 1 / 3, 10
_AMPLE_VALIDATION_CASES = 10
_GROUPED_VALIDATION = 0.2
OWN_SPLITS = "splits.csv"
_FILE_NAME = re.compile(r"splits_(\d+)(_bool)?\.(csv|tsv|xlsx)", re.IGNORECASE)
_PARTS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_MARKS = {"true": True, "false": False, "1": True, "0": False, "": False}


@dataclass(frozen=True, eq=False)
class Fold:
    """The bags of each part, as indices into the cohort."""

    number: int
    train: Integers
    validation: Integers
    test: Integers

    @property
    def parts(self) -> dict[str, Integers]:
        return {"train": self.train, "validation": self.validation, "test": self.test}


def make_folds(cohort: Cohort, wanted: int | None, seed: int) -> list[Fold]:
    """Folds in which every case is tested once, and each part has every class.

    There are fewer than were `wanted` if the groups allow no more.
    """
    count = _DEFAULT_FOLDS if wanted is None else wanted
    if count < 2:
        raise UsageError(Message("{folds} must be 2 or more, not {}.", count))
    if cohort.group is None:
        if cohort.task == "classify":
            _require_cases_of_each_class(cohort, count)
        if (have := len(np.unique(cohort.groups))) < count:
            raise CohortError(f"{count} folds need {count} cases, and there are {have}.")
        return _folds(cohort, count, seed)
    is_class = cohort.task == "classify"
    kinds = [cohort.classes[at] if is_class else "" for at in cohort.targets]
    count = min(count, most_honest_folds(cohort.groups, kinds, cohort.group))
    for fewer in range(count, 2, -1):
        with suppress(CohortError):
            if _is_even(folds := _folds(cohort, fewer, seed)):
                return folds
    folds = _folds(cohort, 2, seed)
    if not _is_even(folds) and (few := min(len(fold.test) for fold in folds)) < _FEWEST_TO_LEARN:
        raise CohortError(
            Message(
                "There is no honest split. All but {} {}s come from one {}, and nothing can be "
                "learnt from so few. Add more, or keep only patients apart with {group:none}.",
                *(few, cohort.by, cohort.group),
            )
        )
    return folds


def _is_even(folds: list[Fold]) -> bool:
    """Every fold weighs the same in the mean, so none may be far smaller than the others."""
    sizes = [len(fold.test) for fold in folds]
    return bool(min(sizes) >= _LEAST_OF_A_SHARE * np.mean(sizes))


def _folds(cohort: Cohort, count: int, seed: int) -> list[Fold]:
    random = np.random.default_rng(seed)
    fold_of = assign_folds(cohort.groups, cohort.strata, count, random, cases=cohort.cases)
    folds = []
    for at in range(count):
        train, validation = hold_out_validation(cohort, np.flatnonzero(fold_of != at), random)
        folds.append(Fold(at, train, validation, np.flatnonzero(fold_of == at)))
        fix = Message("Too few cases have that. Add some, or change {folds} or {seed}.")
        if cohort.patients.max() < cohort.cases.max():
            fix = Message("Cases with a duplicate slide count as one; `pathembed qc` lists them.")
        if cohort.group:
            fix = Message(
                "With each {} in one fold, that needs more cases, or {group:none}.", cohort.group
            )
        _require_every_class(cohort, folds[-1], fix)
    return folds


def _require_cases_of_each_class(cohort: Cohort, count: int) -> None:
    totals = _cases_by_stratum(cohort, np.arange(len(cohort.slides)))
    # Two cases must be left beside any test part: one to train on, one to validate with.
    needed = 4 if count == 2 else count
    if rare := [f"{cohort.classes[at]!r} ({totals[at]})" for at in np.flatnonzero(totals < needed)]:
        are_numbers = np.isfinite(list(map(number, cohort.classes))).all()
        fewer = Message("Use {}, or merge", Option("folds", str(totals.min())))
        raise CohortError(
            Message(
                "{} folds need {} cases of each class, and these have fewer: {}. {} such classes, "
                "or clear their {} with `pathembed metadata`.{}",
                *(count, needed, some_names(rare), fewer if totals.min() >= 3 else "Merge"),
                *(cohort.label, Message(" {}", OTHER_TASKS) if are_numbers else ""),
            )
        )


def _cases_by_stratum(cohort: Cohort, bags: Integers) -> Integers:
    return np.bincount(np.unique([cohort.strata[bags], cohort.cases[bags]], axis=1)[0])


def hold_out_validation(
    cohort: Cohort, bags: Integers, random: np.random.Generator
) -> tuple[Integers, Integers]:
    """Set aside a ninth of each class's cases, or up to a quarter where a ninth is under ten."""
    if cohort.group:
        held_out = hold_out(cohort.groups[bags], cohort.strata[bags], _GROUPED_VALIDATION, random)
        sides = bags[~held_out], bags[held_out]
        is_fair = _LEAST_OF_A_SHARE * _GROUPED_VALIDATION <= held_out.mean() <= 1 / 2
        if is_fair and not any(_lacks(cohort, side, needs_events=True) for side in sides):
            return sides
        log.info(
            "A fold has too few values of %s to validate on others than it trains on, so it "
            "validates on cases. Its test part is apart all the same.",
            cohort.group,
        )
    if not len(bags):
        return bags, bags
    totals, cases = _cases_by_stratum(cohort, bags), cohort.cases[bags]
    shares = np.clip(_AMPLE_VALIDATION_CASES / totals[totals > 0], 1 / 9, 1 / 4)
    held_out = hold_out(cohort.patients[bags], cohort.strata[bags], shares, random, cases=cases)
    return bags[~held_out], bags[held_out]


def _require_every_class(cohort: Cohort, fold: Fold, fix: str) -> None:
    for part, slides in fold.parts.items():
        if lack := _lacks(cohort, slides, needs_events=part == "train"):
            raise CohortError(
                Message("The {} part of fold {} has no {}. {}", part, fold.number, lack, fix)
            )


def _lacks(cohort: Cohort, slides: Integers, *, needs_events: bool) -> str | None:
    """What these bags lack to be a part of a fold, in words, or None."""
    if cohort.task == "classify":
        counts = np.bincount(cohort.targets[slides], minlength=len(cohort.classes))
        absent = [repr(cohort.classes[at]) for at in np.flatnonzero(counts == 0)]
        return f"slide of {some_names(absent)}" if absent else None
    if not len(slides):
        return "slide"
    eventless = needs_events and cohort.events is not None and not cohort.events[slides].any()
    return "event" if eventless else None


def read_split(path: Path) -> dict[str, list[str]]:
    """The slide ids under `train`, `val` and `test`, from either of CLAM's layouts."""
    table = read_table(path, needs=("train",), row_names="slide_id")
    columns = {_PARTS[name]: name for name in table.columns if name in _PARTS}
    if "test" not in columns:
        raise TableError(f"{path} needs a column named test, and has {', '.join(table.columns)}.")
    cells = {part: [row[name] for row in table.rows] for part, name in columns.items()}
    if "slide_id" in table.columns and all(cell.lower() in _MARKS for cell in cells["train"]):
        for part, marks in cells.items():
            if odd := [at for at, mark in enumerate(marks) if mark.lower() not in _MARKS]:
                raise TableError(
                    f"{path}, line {table.lines[odd[0]]}: {marks[odd[0]]!r} is not True or False."
                )
            rows = zip(table.rows, marks, strict=True)
            cells[part] = [row["slide_id"] for row, mark in rows if _MARKS[mark.lower()]]
    return {part: list(filter(None, cells.get(part, []))) for part in ("train", "val", "test")}


def folds_from_files(cohort: Cohort, folder: Path, seed: int, *, allow_leaks: bool) -> list[Fold]:
    """One fold for each file. Without a `val` list, validation cases are taken from `train`."""
    index_of = {slide.slide_id: at for at, bag in enumerate(cohort.members) for slide in bag}
    random = np.random.default_rng(seed)
    folds, absent, listed = [], set(), set()
    for fold_number, (path, split) in _splits(folder).items():
        parts = {}
        for part, names in split.items():
            found = {n: index_of.get(n, index_of.get(strip_slide_extension(n))) for n in names}
            absent |= {name for name, at in found.items() if at is None}
            parts[part] = np.array(sorted({at for at in found.values() if at is not None}), int)
            listed.update(parts[part].tolist())
            if names and not len(parts[part]):
                raise CohortError(
                    f"No slide under {part} in {path} has both features and a label. It lists "
                    f"{some_names(names[:3])}; the slides are like {cohort.slides[0].slide_id}."
                )
        if not len(parts["val"]):
            parts["train"], parts["val"] = hold_out_validation(cohort, parts["train"], random)
        folds.append(Fold(fold_number, parts["train"], parts["val"], parts["test"]))
        _require_every_class(cohort, folds[-1], Message("Add some to {}, or use {folds}.", path))
    # R pads the shorter lists with NA.
    warn_about(
        "listed slides have no features or no label, and are left out", sorted(absent - {"NA"})
    )
    warn_about(
        "slides are in no split", [name for name, at in index_of.items() if at not in listed]
    )
    _check_cases(cohort, folds, allow_leaks)
    return folds


def _splits(given: Path) -> dict[int, tuple[Path, dict[str, list[str]]]]:
    if given.is_dir() and not (given / OWN_SPLITS).is_file():
        return {number: (path, read_split(path)) for number, path in _split_paths(given).items()}
    path = given / OWN_SPLITS if given.is_dir() else given
    if _FILE_NAME.fullmatch(path.name):
        return {0: (path, read_split(path))}
    table = read_table(path, needs=("fold", "part", "slide_id"))
    folds: dict[int, tuple[Path, dict[str, list[str]]]] = {}
    for line, row in zip(table.lines, table.rows, strict=True):
        if not row["fold"].isdecimal() or (part := _PARTS.get(row["part"].lower())) is None:
            raise TableError(f"{path}, line {line}: give a fold's number, and train, val or test.")
        empty: dict[str, list[str]] = {"train": [], "val": [], "test": []}
        folds.setdefault(int(row["fold"]), (path, empty))[1][part].append(row["slide_id"])
    if not folds:
        raise TableError(f"{path} lists no slide.")
    return dict(sorted(folds.items()))


def _split_paths(folder: Path) -> dict[int, Path]:
    """CLAM's file for each fold. Where it wrote both layouts, `splits_N_bool` is passed over."""
    matches = ((_FILE_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    files = [(int(match[1]), bool(match[2]), path) for match, path in matches if match]
    paths: dict[int, Path] = {}
    for fold_number, _, path in sorted(files):
        paths.setdefault(fold_number, path)
    if not paths:
        raise TableError(f"{folder} has no split files. Name them splits_0.csv, splits_1.csv, ...")
    return paths


def leaked_cases(cohort: Cohort, fold: Fold) -> list[str]:
    """Cases that are tested, while they or their group are also trained or validated on."""
    seen = np.isin(cohort.groups[fold.test], cohort.groups[np.r_[fold.train, fold.validation]])
    return sorted({cohort.slides[at].case_id for at in fold.test[seen]})


def _check_cases(cohort: Cohort, folds: list[Fold], allow_leaks: bool) -> None:
    leaks = [
        f"\n  split {fold.number}, {len(cases)} cases: {some_names(cases)}"
        for fold in folds
        if (cases := leaked_cases(cohort, fold))
    ]
    who = f"cases or their {cohort.group or 'duplicate slides'}"
    problem = f"Some {who} are in test and also in train or val, which inflates the metrics:"
    if leaks and not allow_leaks:
        advice = Message("Use {folds}, or {allow_leaks} to keep these splits.")
        if cohort.group:
            advice = Message("{} {group:none} checks only their cases.", advice)
        raise CohortError(Message("{}{}\n{}", problem, "".join(leaks), advice))
    if leaks:
        log.warning("%s%s", problem, "".join(leaks))
    shared = set()
    for fold in folds:
        trained = {cohort.slides[at].case_id for at in fold.train}
        shared |= trained & {cohort.slides[at].case_id for at in fold.validation}
    warn_about("cases are in both train and val of a split", sorted(shared))
