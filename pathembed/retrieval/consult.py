"""`consult`: a search that also gives a probability for each diagnosis, where it can."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pathembed.retrieval.hits import Suggestion
from pathembed.retrieval.learned_space import LearnedSpace, learned_space
from pathembed.retrieval.novelty import novelty_detector
from pathembed.retrieval.query_encoding import QueryPart
from pathembed.retrieval.ranking import Space, space_of
from pathembed.retrieval.results import Consultation
from pathembed.retrieval.search import Search, tile_weights
from pathembed.store.columns import Columns
from pathembed.store.snapshot import Snapshot

_FEW_CASES = 3


def run_consult(
    search: Search, snapshot: Snapshot, label: str | None, learn: bool | None
) -> Consultation:
    """Answer a consult. With `learn` None, the ranking is learned if held-out cases gain by it."""
    options, column = search.options, Columns(snapshot).label(label)
    selection = learnt_from = search.select(snapshot, options.conditions)
    detector = novelty_detector(snapshot, search.own_case)
    parts = [search.judge(part, detector) for part in search.parts()]
    familiar = [part for part in parts if not part.view.doubt]
    left_out = " It is left out." if familiar else ""
    notes = [part.view.doubt + left_out for part in parts if part.view.doubt]
    # A filter on the diagnosis itself narrows the hits, but not what is learnt from.
    others = [condition for condition in options.conditions if condition.column != column]
    if others != options.conditions:
        learnt_from = search.select(snapshot, others)
    learned = (
        learned_space(learnt_from, column, space_of(snapshot)) if column and familiar else None
    )
    suggestions = _suggest(learned, familiar, notes) if learned else []
    if familiar and not learned:
        notes.append("No diagnosis is suggested, as the cases have fewer than two.")
    if familiar and not (detector and detector.is_reliable):
        notes.append("The collection is too small to be sure that the query is like it.")
    space = space_of(snapshot, plain=options.plain)
    if learned and not options.plain and (learned.classifier.helps if learn is None else learn):
        space = learned
    hits = search.rank(familiar or parts, selection, space)
    hits = replace(hits, queries=[part.view for part in parts])
    name, encoder = snapshot.layout.folder.name, snapshot.recipe.encoder
    return Consultation(bool(familiar), suggestions, hits, column, notes, name, encoder)


def _suggest(
    learned: LearnedSpace, parts: Sequence[QueryPart], notes: list[str]
) -> list[Suggestion]:
    classifier, names = learned.classifier, learned.labels.names
    if classifier.cases.max() < 2:
        notes.append("No diagnosis is suggested, as none has two cases to check that on.")
        return []
    vectors = Space(learned.centre).project(np.concatenate([part.vectors for part in parts]))
    evidence = tile_weights(parts) @ classifier.evidence(vectors)
    odds = classifier.probabilities(evidence, sum(part.samples for part in parts))
    found = [
        Suggestion(names[at], round(float(odds[at]), 6), int(classifier.cases[at]))
        for at in np.argsort(-odds, kind="stable")
        if classifier.cases[at]
    ]
    if found[0].cases <= _FEW_CASES:
        notes.append(f"{found[0].label} is known from {found[0].cases} of the cases only.")
    return found
