"""`mil score`: probabilities for a collection's slides or cases, and metrics against a label."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from pathembed.errors import CohortError, Message, UnusableFileError
from pathembed.mil.cohort import DAMAGED, LeftOut, bags_by, labelled_bags, unit_of, usable_slides
from pathembed.mil.external import (
    ALL_TRAINED_ON,
    findings_of,
    is_evidence,
    predictions_of,
    write_report,
)
from pathembed.mil.findings import columns_for_breakdown
from pathembed.mil.outcomes import Outcome, outcomes_of
from pathembed.mil.results import Metrics, Score, Scores
from pathembed.mil.scorer import (
    BagScore,
    NoSuchTissueError,
    Scorer,
    content_hash,
)
from pathembed.stats import metrics
from pathembed.store.collection import Collection
from pathembed.store.groups import grouping_of
from pathembed.store.integrity import warn_of_unusable
from pathembed.store.records import StoredSlide, Tiles
from pathembed.store.snapshot import Snapshot
from pathembed.support.files import as_path
from pathembed.support.progress import progress_bar
from pathembed.support.text import some_names, warn_about
from pathembed.tables.cells import plain
from pathembed.tables.cohort import hospital_columns, spelling
from pathembed.tables.conditions import Where

log = logging.getLogger(__name__)


def score_slides(
    collection: Path | str,
    model: Scorer | Path | str,
    *,
    slide_ids: str | Sequence[str] | None = None,
    by: str | None = None,
    where: Where | None = (),
    label: str | None = None,
    event: str | None = None,
    html: Path | str | None = None,
    breakdown: str | Sequence[str] = (),
    heatmaps: Path | str | None = None,
    same_encoder: bool = False,
    progress: bool = False,
) -> Scores:
    """Score all slides or cases, by the unit that the model learnt from, or the slides named.

    `by="case"` pools each case's tiles into one bag, and `where` picks a cohort. `label`, and
    `event` for survival, are the metadata columns that the result's `summary` is measured against.
    `html` is a file for its report, broken down by the columns in `breakdown`. `heatmaps` is a
    folder.
    """
    scorer = model if isinstance(model, Scorer) else Scorer(model)
    source = Collection(collection)
    scorer.require_recipe(source, same_encoder=same_encoder)
    left_out, snapshot = LeftOut(), source.snapshot()
    slides = usable_slides(snapshot, source.slides(slide_ids), where, left_out)
    label, event = label or (scorer.label if html else None), event or scorer.event
    of_slides = _outcomes(snapshot, slides, scorer, label, event) if label else {}
    if by is None:
        is_pooled = scorer.by == "case" and slide_ids is None
        by = unit_of(slides, of_slides, scorer.task) if is_pooled else "slide"
    bags = bags_by(slides, by)
    labels = labelled_bags(bags, of_slides, scorer.task, (label, event), left_out) if label else {}
    columns = columns_for_breakdown(snapshot, slides, breakdown) if html else []
    group = scorer.training.get("group") or ""
    has_group = any(group in slide.metadata for slide in slides) and not hospital_columns([group])
    hospitals = grouping_of(snapshot, slides, group if has_group else None)
    # An earlier release may have known each slide of a case as a case of its own.
    cases = {slide.case_id for slide in slides}
    siblings = (slide for slide in snapshot.slides if slide.case_id in cases)
    seen_cases = {slide.case_id for slide in siblings if scorer.knows_by_id(slide)[1]}
    scores, shortfalls = Scores(), defaultdict(list)
    scored_bags, baselines = [], []
    without_tissue: list[str] = []
    for name, members in progress_bar(bags.items(), desc="Scoring", unit=by, shown=progress):
        tiles = [rows for slide in members if (rows := _read(source, slide)) is not None]
        if len(tiles) < len(members):
            scores.left_out.append(name)
            left_out.setdefault(DAMAGED, []).extend(slide.slide_id for slide in members)
            continue
        parts = [each.features for each in tiles]
        try:
            scored = scorer.score(bag := parts[0] if len(parts) == 1 else np.concatenate(parts))
        except NoSuchTissueError:
            without_tissue += [slide.slide_id for slide in members]
            continue
        by_id = any(scorer.knows_by_id(slide)[0] for slide in members)
        if trained_on := by_id or not scorer.seen.isdisjoint(map(content_hash, parts)):
            seen_cases.add(members[0].case_id)
        scored_bags.append(members)
        baselines.append(scorer.baseline_outputs(bag, scored) if name in labels else None)
        scores.append(
            Score(
                slide_id=members[0].slide_id if len(members) == 1 else None,
                case_id=members[0].case_id,
                prediction=scored.prediction,
                probabilities=scored.probabilities,
                trained_on=trained_on,
                case_trained_on=False,
                tiles=len(scored.tile_probabilities),
                label=labels[name].label if name in labels else None,
                event=labels[name].event if name in labels else None,
                value=scored.output if scorer.task == "regress" else None,
                risk=scored.output if scorer.task == "survival" else None,
                hospital=hospitals.names[members[0].slide_id] if hospitals else None,
            )
        )
        if heatmaps is not None:
            for shortfall, slide_id in _write_heatmaps(heatmaps, members, tiles, scorer, scored):
                shortfalls[shortfall].append(slide_id)
    scores[:] = [replace(each, case_trained_on=each.case_id in seen_cases) for each in scores]
    if without_tissue:
        left_out[f"have no tile of {scorer.tissue}"] = without_tissue
        shortfalls[f"have no tile of {scorer.tissue}, and so no score"] = without_tissue
    for shortfall, names in shortfalls.items():
        warn_about(Message("slides {}", shortfall), names)
    if label:
        found = findings_of(scores, scored_bags, baselines, scorer, by, hospitals, left_out)
        scores.summary = found.summary if found else None
        if html:
            write_report(as_path(html), found, scores, scorer, columns)
    return scores


def _write_heatmaps(
    folder: Path | str,
    members: Sequence[StoredSlide],
    tiles: Sequence[Tiles],
    scorer: Scorer,
    scored: BagScore,
) -> Iterator[tuple[str, str]]:
    """Write a bag's heatmaps, and yield what each lacks with its slide's id.

    Each slide of a case is scored alone for its heatmap.
    """
    from pathembed.mil.heatmaps import heatmap_of, write_heatmap

    for slide, rows in zip(members, tiles, strict=True):
        with suppress(NoSuchTissueError):
            alone = scored if len(members) == 1 else scorer.score(rows.features)
            for shortfall in write_heatmap(heatmap_of(slide, rows, scorer, alone), as_path(folder)):
                yield shortfall, slide.slide_id


def _read(collection: Collection, slide: StoredSlide) -> Tiles | None:
    try:
        return collection.read(slide)
    except UnusableFileError as error:
        warn_of_unusable(collection, slide, error)
        return None


def _outcomes(
    snapshot: Snapshot, slides: Sequence[StoredSlide], scorer: Scorer, label: str, event: str | None
) -> dict[str, Outcome]:
    """By slide id, with the classes spelt as the model has them."""
    outcomes = outcomes_of(snapshot, slides, scorer.task, label, event)
    if scorer.task != "classify":
        return outcomes
    # An earlier release's model may have two classes that differ only in their spelling.
    known = {key(name): name for key in (spelling, plain) for name in scorer.classes}
    labels = {
        name: known.get(each.label) or known.get(spelling(each.label), each.label)
        for name, each in outcomes.items()
    }
    if unknown := sorted(set(labels.values()) - set(scorer.classes)):
        raise CohortError(
            f"The model does not know the labels {some_names(unknown)}; its classes are "
            f"{some_names(scorer.classes)}. Rename or clear them with `pathembed metadata`."
        )
    return {name: Outcome(text) for name, text in labels.items()}


def score_metrics(scores: Sequence[Score], scorer: Scorer) -> Metrics:
    """Metrics of the labelled scores, at the model's own threshold, with 95% intervals.

    Patients that the model was trained on do not count. With only one class among the others,
    there are just the accuracy and the Brier score.
    """
    if not any(score.label is not None for score in scores):
        raise CohortError("No score has a label. Give `score_slides` a label column.")
    if not (counted := list(filter(is_evidence, scores))):
        raise CohortError(ALL_TRAINED_ON)
    return Metrics(metrics.estimates([predictions_of(counted, scorer)], scorer.positive_index))
