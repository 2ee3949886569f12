"""Testing a saved model on a labelled cohort, without the patients that it was trained on."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pathembed.errors import CohortError
from pathembed.export.repository.scorer import OUTPUTS
from pathembed.mil.cohort import LeftOut
from pathembed.mil.comparators import Bag, design_of
from pathembed.mil.findings import Findings
from pathembed.mil.follow_up import event_column
from pathembed.mil.results import OURS, Score
from pathembed.mil.scorer import Scorer
from pathembed.stats.metrics import Predictions, predict
from pathembed.store.groups import Grouping, linked
from pathembed.support.arrays import Vectors, numbered
from pathembed.support.text import some_names
from pathembed.tables.cells import number

log = logging.getLogger(__name__)

ALL_TRAINED_ON = (
    "The model was trained on all of these labelled cases, or on others with their ids, so they "
    "cannot test it. Its report.html has the cross-validated figures. If they are other patients, "
    "give them ids of their own, or give both cohorts a hospital column and train again."
)


def is_evidence(score: Score) -> bool:
    return score.label is not None and not score.case_trained_on


def predictions_of(scores: Sequence[Score], scorer: Scorer) -> Predictions:
    """The intervals of these predictions count hospitals, if there are several."""
    labels, task = [score.label or "" for score in scores], scorer.task
    if task == "classify":
        targets = np.array(list(map(scorer.classes.index, labels)))
        outputs = np.array([list(score.probabilities.values()) for score in scores], np.float32)
    else:
        targets = np.array(list(map(number, labels)))
        outputs = np.array([[getattr(score, OUTPUTS[task])] for score in scores], np.float32)
    cases = numbered([score.case_id for score in scores])
    hospitals = linked(cases, [score.hospital or "" for score in scores])
    return Predictions(
        targets,
        outputs,
        predict(outputs, scorer.positive_index, scorer.threshold),
        cases,
        hospitals if hospitals.any() else cases,
        task,
        np.array([score.event for score in scores], bool) if task == "survival" else None,
    )


def findings_of(
    scores: Sequence[Score],
    bags: Sequence[Bag],
    baselines: Sequence[Vectors | None],
    scorer: Scorer,
    by: str,
    hospitals: Grouping | None,
    left_out: LeftOut,
) -> Findings | None:
    """`bags` and `baselines` go with the `scores`. None if no score is evidence."""
    if not (rows := [at for at, score in enumerate(scores) if is_evidence(score)]):
        log.warning(ALL_TRAINED_ON)
        return None
    for caveat in _caveats(scores, scorer):
        log.warning("%s", caveat)
    counted, bags = [scores[at] for at in rows], [bags[at] for at in rows]
    ours, others, design = predictions_of(counted, scorer), {}, None
    answers = {OURS: [ours]}
    if saved := scorer.comparators:
        others["baseline"] = np.array([baselines[at] for at in rows])
        present = {name for bag in bags for slide in bag for name in slide.metadata}
        if absent := [each.column for each in saved.covariates if each.column not in present]:
            log.warning(
                "These slides have no %s, so no clinical model is scored.", some_names(absent)
            )
        elif saved.clinical and (design := design_of(saved.covariates, bags)) is not None:
            others |= saved.clinical.outputs(design, ours.probabilities)
        for name, outputs in others.items():
            predicted = predict(outputs, scorer.positive_index, saved.thresholds[name])
            answers[name] = [replace(ours, probabilities=outputs, predicted=predicted)]
    return Findings(
        recipe=scorer.recipe,
        task=scorer.task,
        label=scorer.label,
        by=by,
        classes=scorer.classes,
        positive=scorer.positive_index,
        threshold=scorer.threshold,
        answers=answers,
        slides=[bag[0] for bag in bags],
        grouping=hospitals if len({score.hospital for score in counted}) > 1 else None,
        covariates=[each.column for each in saved.covariates]
        if saved and design is not None
        else (),
        design=design,
        left_out=left_out,
    )


def _caveats(scores: Sequence[Score], scorer: Scorer) -> Iterator[str]:
    labelled = [score for score in scores if score.label is not None]
    counted = list(filter(is_evidence, scores))
    if seen := len(labelled) - len(counted):
        yield (
            f"{seen} of these {len(labelled)} scores count in no metric, as the model was trained "
            "on their cases, or on others with their ids."
        )
    if not scorer.knows_ids:
        yield (
            "The model is apart from its study, and so knows its training slides but not their "
            "patients. The metrics hold only if none of these patients was among those."
        )
    absent = sorted(set(scorer.classes) - {score.label for score in counted})
    if scorer.task == "classify" and absent:
        yield f"No label is {some_names(absent)}, which the metrics leave out."
    if scorer.task == "survival" and not any(score.event for score in counted):
        yield "No case has the event, so there is no C-index."


def write_report(
    path: Path,
    found: Findings | None,
    scores: Sequence[Score],
    scorer: Scorer,
    columns: Sequence[str],
) -> None:
    from pathembed.mil.report import write_study

    if found is None:
        raise CohortError(ALL_TRAINED_ON)
    write_study(
        path,
        found,
        columns=[column for column in columns if column != event_column(scorer.event or "")],
        training=scorer.training,
        warnings=list(_caveats(scores, scorer)),
    )
