"""`consult`: a search that also suggests diagnoses, where it can stand behind them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pathembed.errors import Message, Option
from pathembed.retrieval.classifier import DiagnosisClassifier
from pathembed.retrieval.hits import Suggestion
from pathembed.retrieval.learning import Learner
from pathembed.retrieval.novelty import novelty_detector
from pathembed.retrieval.query_encoding import QueryPart
from pathembed.retrieval.results import Consultation
from pathembed.retrieval.search import Search, tile_weights
from pathembed.store.columns import ID_COLUMNS, Columns
from pathembed.store.snapshot import Snapshot
from pathembed.support.text import some_names
from pathembed.tables.cohort import NO_GROUP

_FEW_CASES = 3


def run_consult(search: Search, snapshot: Snapshot, learn: bool | None) -> Consultation:
    """Answer a consult. With `learn` None, the ranking is learned if held-out cases gain by it."""
    options, column = search.options, Columns(snapshot).label(search.options.label)
    options.require_one_ranking(learn)
    selection, parts = search.findable(snapshot), search.parts()
    # A patient may be the first of their age or sex to have a diagnosis. So only what the user
    # rules out by name is not learnt from.
    ruled_out = [
        condition
        for condition in options.conditions
        if condition.operator == "!=" and condition.column in (column, *ID_COLUMNS)
    ]
    learner = search.learner(snapshot, column) if column else None
    classifier = learner and learner.classifier(search.select(snapshot, ruled_out), search.encoder)
    if classifier:
        parts = search.judge(parts, partial(_knows, classifier), "anything diagnosed in")
    else:
        parts = search.judge(parts, partial(search.is_like_any_tile, snapshot))
    familiar = [part for part in parts if not part.view.doubt]
    left_out = " It is left out." if familiar else ""
    notes, suggestions = [part.view.doubt + left_out for part in parts if part.view.doubt], []
    if familiar:
        if learner and classifier:
            suggestions = _suggest(classifier, learner, familiar, notes)
        else:
            notes.append("No diagnosis is suggested, as the cases have fewer than two.")
        if suggestions and ruled_out:
            notes.append(f"Ruled out, and so not learnt from: {', '.join(map(str, ruled_out))}.")
        judge = classifier.detector if classifier else novelty_detector(snapshot, search.own_case)
        if not (judge and judge.is_reliable):
            notes.append("The collection is too small to be sure that the query is like it.")
    is_learned = classifier and familiar and (classifier.helps if learn is None else learn)
    if learner and classifier and is_learned and not options.plain:
        hits = search.rank(familiar, selection, learner.learned_space(classifier))
    else:
        hits = search.rank(familiar or parts, selection, search.usual_space(snapshot))
    return Consultation(
        familiar=bool(familiar),
        suggestions=suggestions,
        hits=replace(hits, queries=[part.view for part in parts]),
        label=column,
        notes=notes,
        diagnoses=int(classifier.candidates.sum()) if classifier else 0,
        collection=snapshot.layout.folder.name,
        encoder=snapshot.recipe.encoder,
    )


def _knows(classifier: DiagnosisClassifier, part: QueryPart) -> bool:
    limit = classifier.limit(part.samples, part.view.photo)
    return bool(np.median(classifier.strangeness(part.vectors)) <= limit)


def _suggest(
    classifier: DiagnosisClassifier, learner: Learner, parts: Sequence[QueryPart], notes: list[str]
) -> list[Suggestion]:
    """The suggestions, likeliest first. What limits them is added to `notes`."""
    linear, names = classifier.linear, np.array(learner.labels.names, object)
    evidence = linear.evidence(np.concatenate([part.vectors for part in parts]))
    samples = sum(part.samples for part in parts)
    odds = linear.probabilities(tile_weights(parts) @ evidence, samples)
    suggested = classifier.suggested(odds, samples)
    found = [
        Suggestion(names[at], round(float(odds[at]), 6), int(linear.cases[at]))
        for at in np.argsort(-odds, kind="stable")
        if suggested[at]
    ]
    hospital = learner.grouping and learner.grouping.column
    if classifier.confounded.any():
        notes.append(
            Message(
                "No probability is given for {}. Each comes from one {}, which shares no diagnosis "
                "with another, and so cannot be told from its stain and scanner. {}",
                *(some_names(names[classifier.confounded].tolist()), hospital),
                "The query may still be one of them.",
            )
        )
    if np.count_nonzero(linear.cases > 1) < 2:
        notes.append("No diagnosis is suggested, as checking that needs two with two cases each.")
    elif np.count_nonzero((linear.cases > 1) & ~classifier.confounded) < 2:
        notes.append(
            Message(
                "That leaves too few diagnoses to choose from. Add cases from elsewhere, or rule "
                "some out with {where}, such as {}!=NAME.",
                learner.labels.column,
            )
        )
    elif not classifier.has_skill:
        tested = Message("at a held-out {}", hospital) if hospital else "on held-out cases"
        advice = Message(" {} holds out only cases.", Option("group", NO_GROUP)) if hospital else ""
        notes.append(
            Message(
                "No diagnosis is suggested, as suggestions are no better than chance {}.{}",
                *(tested, advice),
            )
        )
    if found and found[0].cases <= _FEW_CASES:
        notes.append(f"{found[0].label} is known from {found[0].cases} of the cases only.")
    return found
