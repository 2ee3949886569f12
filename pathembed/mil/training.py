"""`mil train`: cross-validate DTFD-MIL beside a baseline, and save the folds' ensemble."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from pathembed.errors import CohortError, Message, UsageError
from pathembed.export.repository.scorer import delete_earlier_model, require_replaceable
from pathembed.mil.bags import Bags
from pathembed.mil.cohort import Cohort, Study, select_cohort
from pathembed.mil.comparators import ClinicalModel, Comparators, Covariate, LinearModel, design_of
from pathembed.mil.confounders import confounders
from pathembed.mil.cross_validation import FoldRun, cross_validate, threshold_of
from pathembed.mil.findings import Findings, columns_for_breakdown
from pathembed.mil.folds import Fold, folds_from_files, leaked_cases, make_folds
from pathembed.mil.report import FIGURE_FILES, REPORTS, write_reports
from pathembed.mil.results import OURS, FoldResult, MilResult
from pathembed.mil.saving import save_model
from pathembed.mil.settings import Settings
from pathembed.serving.devices import torch_device
from pathembed.stats import metrics
from pathembed.store.collection import Collection
from pathembed.store.integrity import skipping_damaged
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers
from pathembed.support.files import as_path, digest_of_facts, replacing_together
from pathembed.tables.conditions import Where

log = logging.getLogger(__name__)


def train_mil(
    collection: Path | str,
    *,
    label: str,
    out: Path | str,
    positive: str | None = None,
    task: str = "classify",
    event: str | None = None,
    group: str | None = None,
    by: str | None = None,
    covariates: str | Sequence[str] = (),
    where: Where | None = (),
    tissue: str | Sequence[str] = (),
    breakdown: str | Sequence[str] = (),
    folds: int | None = None,
    splits: Path | str | None = None,
    allow_leaks: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    progress: bool = False,
    **options: Any,
) -> MilResult:
    """Learn the metadata column `label`, and write the model and its report into `out`.

    Another study that is there already is replaced only with `overwrite`.

    `task` is classify, regress or survival, for which `label` is the time and `event` says how it
    ended. Folds keep hospitals apart if they are known; `group` names another column, or none. A
    bag is all of a patient's slides if they agree on the label, unless `by` is slide. `covariates`
    are clinical columns to compare and combine with. `where` picks the slides, and `tissue` keeps
    the bags to these classes of `map_tissue`, here and in scoring. The report is broken down by
    the columns in `breakdown`.

    Give the number of `folds` (five by default), or `splits`: a `splits.csv` or a folder of CLAM's.
    They are refused if they test a case that they train on, unless `allow_leaks`. `options` are
    the fields of `Settings`: `model`, `distill`, `pseudo_bags`, `epochs`, `schedule`,
    `learning_rate` and `seed`.
    """
    started = time.monotonic()
    if folds is not None and splits is not None:
        raise UsageError(Message("Give {folds} or {splits}, not both."))
    settings, out, target = Settings(**options), as_path(out), torch_device(device)
    study = Study(
        label=label,
        positive=positive,
        task=task,
        event=event,
        group=group,
        by=by,
        covariates=[covariates] if isinstance(covariates, str) else covariates,
        where=where,
        tissue=tissue,
    )
    source = Collection(collection)

    def load(
        snapshot: Snapshot,
    ) -> tuple[Cohort, list[Fold], list[Covariate], Bags, list[str], str]:
        cohort = select_cohort(snapshot, study)
        columns = columns_for_breakdown(snapshot, cohort.slides, breakdown)
        if splits is None:
            planned = make_folds(cohort, folds, settings.seed)
        else:
            planned = folds_from_files(
                cohort, as_path(splits), settings.seed, allow_leaks=allow_leaks
            )
        learnt = [cohort.members[at] for at in _learnt_from(planned)]
        coded = [Covariate.of(column, learnt) for column in cohort.covariates]
        inputs = _digest_of_study(cohort, planned, columns, settings, str(target))
        require_replaceable(out, REPORTS, inputs, overwrite=overwrite)
        with replacing_together(out):
            pass  # A folder that cannot be written to fails here, and not after training.
        bags = Bags(source, cohort.members, kept=cohort.kept_tiles, progress=progress)
        return cohort, planned, coded, bags, columns, inputs

    cohort, planned, coded, bags, columns, inputs = skipping_damaged(source, load)
    _announce(cohort, planned, target, names_positive=positive is None)
    for warning in (warnings := list(confounders(cohort, planned))):
        log.warning(warning)
    design = design_of(coded, cohort.members)
    runs = cross_validate(cohort, bags, design, planned, settings, target, progress=progress)
    kept = [run for run in runs if run.beats_chance] or runs
    # An ensemble's threshold comes from each member's answers for its own validation slides.
    validated = np.concatenate([run.fold.validation for run in kept])
    thresholds = {
        name: threshold_of(cohort, validated, np.concatenate([run.validated[name] for run in kept]))
        for name in kept[0].validated
    }
    tested = np.concatenate([fold.test for fold in planned])
    found = Findings(
        recipe=source.recipe,
        task=cohort.task,
        label=cohort.label,
        by=cohort.by,
        classes=cohort.classes,
        positive=cohort.positive,
        threshold=thresholds[OURS],
        answers={name: [run.tested[name] for run in runs] for name in runs[0].tested},
        slides=[cohort.slides[at] for at in tested],
        grouping=cohort.grouping,
        covariates=cohort.covariates,
        design=None if design is None else design[tested],
        left_out=cohort.left_out,
    )
    clinical = [run.clinical for run in runs if run.clinical]
    comparators = Comparators(
        LinearModel.mean([run.choice.linear for run in runs]),
        thresholds,
        coded,
        ClinicalModel.mean(clinical) if clinical else None,
    )
    with replacing_together(out) as staged:
        save_model(
            staged,
            [run.choice for run in kept],
            comparators=comparators,
            folds=len(runs),
            cohort=cohort,
            bags=bags,
            seen=_learnt_from(planned),
            recipe=source.recipe,
            settings=settings,
            threshold=found.threshold,
            inputs=inputs,
        )
        result = _result(cohort, found, _fold_results(cohort, runs, kept), out, started, warnings)
        written = write_reports(staged, result, cohort, planned, found, settings, columns)
        # Another run may have finished in this folder meanwhile.
        require_replaceable(out, REPORTS, inputs, overwrite=overwrite)
    delete_earlier_model(out)
    for stale in {out / name for name in FIGURE_FILES} - {out / name for name in written}:
        stale.unlink(missing_ok=True)
    return result


def _digest_of_study(
    cohort: Cohort, folds: Sequence[Fold], breakdown: Sequence[str], settings: Settings, device: str
) -> str:
    """Of all that the result depends on."""
    columns = [*cohort.covariates, *breakdown]
    slides = [
        [
            (slide.slide_id, slide.case_id, slide.file.write_id, *map(slide.metadata.get, columns))
            for slide in bag
        ]
        for bag in cohort.members
    ]
    arrays = [
        cohort.targets,
        cohort.groups,
        *(part for fold in folds for part in fold.parts.values()),
    ]
    return digest_of_facts(
        (
            version("pathembed"),
            settings,
            device,
            columns,
            slides,
            [each.tolist() for each in arrays],
        ),
        (cohort.label, cohort.classes, cohort.positive, cohort.task, cohort.by, cohort.group),
        None if cohort.events is None else cohort.events.tolist(),
        cohort.tissue and (cohort.tissue.classes, cohort.tissue.model.fingerprint),
    )


def _learnt_from(folds: Sequence[Fold]) -> Integers:
    return np.unique(np.concatenate([[*fold.train, *fold.validation] for fold in folds]))


def _announce(
    cohort: Cohort, folds: Sequence[Fold], device: object, *, names_positive: bool
) -> None:
    apart = f", each {cohort.group} in one" if cohort.group else ""
    counts = len(cohort.slides), cohort.by, len(folds)
    log.info("Training on %s: %d %ss, %d folds%s.", device, *counts, apart)
    if cohort.task == "classify" and cohort.positive_class and names_positive:
        log.info(
            Message("The positive class is {}. {positive} names the other.", cohort.positive_class)
        )


def _fold_results(cohort: Cohort, runs: list[FoldRun], kept: list[FoldRun]) -> list[FoldResult]:
    folds = [
        FoldResult(
            fold=run.fold.number,
            slides={part: len(slides) for part, slides in run.fold.parts.items()},
            leaked_cases=leaked_cases(cohort, run.fold),
            best_epoch=run.fit.best_epoch,
            threshold=run.threshold,
            metrics=metrics.measure(run.tested[OURS], cohort.positive),
            baseline=metrics.measure(run.tested["baseline"], cohort.positive),
            history=run.fit.history,
            removed_directions=run.removed_directions,
            chosen=run.choice.kind,
            in_ensemble=run in kept,
        )
        for run in runs
    ]
    if not any(fold.metrics for fold in folds):
        raise CohortError(
            Message("No test part has an event that another case outlives. Use fewer {folds}.")
        )
    if unscored := [str(fold.fold) for fold in folds if not fold.metrics]:
        log.warning(
            "No event can be ranked in fold %s, so the mean leaves it out.", ", ".join(unscored)
        )
    return folds


def _result(
    cohort: Cohort,
    found: Findings,
    folds: list[FoldResult],
    out: Path,
    started: float,
    warnings: list[str],
) -> MilResult:
    is_class, counts = cohort.task == "classify", np.bincount(cohort.strata).tolist()
    # Split files may test only a part of the cohort, which these two count whole.
    events = None if cohort.events is None else len(set(cohort.cases[cohort.events]))
    summary = replace(found.summary, cases=int(cohort.cases.max()) + 1, events=events)
    return MilResult(
        **vars(summary),
        model=out.absolute(),
        label=cohort.label,
        classes=dict(zip(cohort.classes, counts, strict=True)) if is_class else {},
        positive=cohort.positive_class if is_class else None,
        threshold=found.threshold,
        folds=folds,
        seconds=time.monotonic() - started,
        task=cohort.task,
        left_out=dict(cohort.left_out),
        warnings=warnings,
    )
