"""Saving the folds' ensemble as one ONNX graph, once that has been seen to agree with torch.

The graph is built node by node. The split into pseudo-bags has to stay inside it, so that every
client gets the same probabilities, and a bag may have fewer tiles than there are pseudo-bags.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from pathembed.errors import ParityError
from pathembed.export.repository.description import IR_VERSION, OPSET
from pathembed.export.repository.scorer import (
    FEATURES,
    MODEL_FOLDER,
    OUTPUTS,
    TILE_PROBABILITIES,
    ScorerDescription,
    ScorerSession,
    open_scorer_entry,
    write_scorer,
    write_study_record,
)
from pathembed.mil.bags import Bags, Scaling
from pathembed.mil.choosing import Choice
from pathembed.mil.cohort import Cohort
from pathembed.mil.comparators import Comparators, LinearModel
from pathembed.mil.fitting import Member
from pathembed.mil.network import HASH_MODULUS, HASH_MULTIPLIER, Dtfd, GatedAttention
from pathembed.mil.scorer import hospital_hash, patient_hashes, slide_hash
from pathembed.mil.settings import Settings
from pathembed.store.groups import hospital_of_slide
from pathembed.store.recipe import Recipe
from pathembed.support.arrays import Integers

_CHECKED_BAGS = 9
_LARGEST_GAP = 1e-3
_SECOND_LESS_FIRST = np.array([[-1], [1]], np.float32)
_NEVER = np.float32(-1e30)


def save_model(
    staged: Path,
    members: Sequence[Choice],
    *,
    comparators: Comparators,
    folds: int,
    cohort: Cohort,
    bags: Bags,
    seen: Integers,
    recipe: Recipe,
    settings: Settings,
    threshold: float | None,
    inputs: str,
) -> None:
    """Write the ensemble into `staged`, and check it against torch.

    `seen` are the bags that some member was trained or validated on. `inputs` identifies the study.
    """
    graph, scaling = ensemble_graph(members), bags.scaling(seen)
    slides = [slide for at in seen for slide in cohort.members[at]]
    hashes = {slide_hash(slide.slide_id) for slide in slides}
    hashes |= {digest for slide in slides for digest in patient_hashes(slide)}
    hospitals = set(map(hospital_of_slide, slides))
    hashes |= set(map(hospital_hash, hospitals))
    description = ScorerDescription(
        label=cohort.label,
        classes=cohort.classes,
        positive=cohort.positive_class,
        threshold=threshold,
        recipe=json.loads(recipe.to_json()),
        fingerprint=hashlib.sha256(graph).hexdigest(),
        training={
            **asdict(settings),
            "folds": folds,
            "members": [member.kind for member in members],
            "slides": len(slides),
            "group": cohort.group,
            "knows_hospitals": all(hospitals),
            "tissue": cohort.tissue and str(cohort.tissue),
        },
        feature_mean=[float(f"{value:.4g}") for value in scaling.mean],
        feature_variance=float(np.square(scaling.spread, dtype=float).mean()),
        seen=sorted({digest for at in seen for digest in bags.hashes[at]}),
        task=cohort.task,
        event=cohort.event,
        by=cohort.by,
        tissue=cohort.tissue.to_json() if cohort.tissue else None,
        comparators=comparators.to_json(),
    )
    write_scorer(staged / MODEL_FOLDER, graph, description)
    # Whoever guesses an id can confirm it by its hash, so these stay out of the model.
    write_study_record(staged, description.fingerprint, inputs, sorted(hashes))
    session = ScorerSession(open_scorer_entry(staged))
    gaps = [
        np.abs(session.run(bag)[0] - np.mean([m.outputs(bag) for m in members], axis=0)).max()
        for bag in bags.stream(seen[:_CHECKED_BAGS])
    ]
    # The median, as rounding may make MaxS or MAS pick another of two near-equal tiles.
    unit = np.abs(cohort.targets).max() if cohort.task == "regress" else 1
    if (gap := np.median(gaps)) > _LARGEST_GAP * unit:
        raise ParityError(
            f"The ONNX graph's outputs differ from torch's by {gap:.2g}, so it is not saved. "
            "Check whether some features are far larger than their spread."
        )


class _Builder:
    """Each call adds a node and returns its output's name. Inputs that are not names are stored."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def __call__(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = output or f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return str(self.constants[-1].name)


def ensemble_graph(members: Sequence[Choice]) -> bytes:
    """`features` in; the mean of the members' slide and tile probabilities out."""
    op = _Builder()
    tiles = op("Range", 0, op("Gather", op("Shape", FEATURES), 0), 1)
    slide_outputs, tile_outputs = zip(*(_choice(op, each, tiles) for each in members), strict=True)
    task = members[0].network.task
    op("Mean", *slide_outputs, output=OUTPUTS[task])
    op("Mean", *tile_outputs, output=TILE_PROBABILITIES)
    network = members[0].network.network
    dim, classes = network.reducer.in_features, network.classifier.out_features
    width = classes if task == "classify" else 1
    graph = helper.make_graph(
        op.nodes,
        "dtfd_mil",
        [helper.make_tensor_value_info(FEATURES, TensorProto.FLOAT, ["tiles", dim])],
        [
            helper.make_tensor_value_info(OUTPUTS[task], TensorProto.FLOAT, [width]),
            helper.make_tensor_value_info(
                TILE_PROBABILITIES, TensorProto.FLOAT, ["tiles", classes]
            ),
        ],
        op.constants,
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(
        graph, ir_version=IR_VERSION, opset_imports=opsets, producer_name="pathembed"
    )
    return bytes(model.SerializeToString())


def _choice(op: _Builder, choice: Choice, tiles: str) -> tuple[str, str]:
    """The slide's and the tiles' outputs of one fold."""
    if choice.kind == "dtfd":
        return _member(op, choice.network, tiles)
    linear = _mean_pooled(op, choice.linear, choice.network.scaling)
    if choice.kind == "linear":
        return linear
    network = _member(op, choice.network, tiles)
    return op("Mean", network[0], linear[0]), op("Mean", network[1], linear[1])


def _mean_pooled(op: _Builder, model: LinearModel, scaling: Scaling) -> tuple[str, str]:
    """A tile's logits are what it adds to the slide's, against the mean tile of training."""
    usual, spread = scaling.mean, scaling.spread
    weights = model.weights - model.weights.mean(axis=1, keepdims=True) * (
        model.weights.shape[1] > 1
    )
    evidence = op("Gemm", FEATURES, weights.astype(np.float32), np.float32(-usual @ weights))
    mean = op("ReduceMean", evidence, [0], keepdims=0)
    output = op("Add", mean, model.scores(usual).astype(np.float32))
    count = op("Cast", op("Gather", op("Shape", FEATURES), 0), to=TensorProto.FLOAT)
    shares = op("Div", evidence, count)
    if weights.shape[1] > 1:
        return op("Softmax", output), op("Softmax", shares)
    # In the label's own units, such as days, every tile would saturate.
    scale = np.float32(2 * np.linalg.norm(weights[:, 0] * spread) or 1)
    return output, op("Softmax", op("MatMul", shares, _SECOND_LESS_FIRST.T / scale))


def _member(op: _Builder, member: Member, tiles: str) -> tuple[str, str]:
    network, scaling = member.network, member.scaling
    # Scaling is folded into the reducer, which saves a copy of the bag.
    weights = network.reducer.weight.detach().cpu().double().numpy() / scaling.spread
    shift = -weights @ scaling.mean
    linear = op("Gemm", FEATURES, weights.astype(np.float32), shift.astype(np.float32), transB=1)
    reduced = op("Relu", linear)
    members = _membership(op, tiles, member.pseudo_bags, member.salt)
    scores = _attention_scores(op, network.attention, reduced)
    attention = op("Softmax", op("Where", members, scores, _NEVER), axis=1)
    pooled = op("MatMul", attention, reduced)
    tile_attention = op("Transpose", op("ReduceSum", attention, [0]))
    evidence = op("Gemm", reduced, network.classifier.weight, transB=1)
    tile_logits = op("Mul", tile_attention, evidence)
    distilled = _distilled(op, network, reduced, attention, members, pooled, tile_logits)
    slide_attention = op("Softmax", _attention_scores(op, network.slide_attention, distilled))
    logits = _linear(op, network.slide_classifier, op("MatMul", slide_attention, distilled))
    is_class = member.task == "classify"
    output = op("Softmax", logits) if is_class else op("MatMul", logits, _SECOND_LESS_FIRST)
    return op("Squeeze", output, [0]), op("Softmax", tile_logits)


def _membership(op: _Builder, tiles: str, pseudo_bags: int, salt: int) -> str:
    """`network.scoring_split` and `network.membership`, as nodes of the graph."""
    run = op("Add", op("Div", tiles, pseudo_bags), salt)
    mixed = op("Mod", op("Mul", run, HASH_MULTIPLIER), HASH_MODULUS)
    start = op("Mod", op("Mul", mixed, mixed), HASH_MODULUS)
    pseudo_bag_of = op("Mod", op("Add", tiles, start), pseudo_bags)
    # The first run of tiles has one in each pseudo-bag that is not empty.
    occupied = op("Slice", pseudo_bag_of, [0], [pseudo_bags])
    return op("Equal", pseudo_bag_of, op("Unsqueeze", occupied, [1]))


def _linear(op: _Builder, layer: nn.Linear, vectors: str, rows: slice = slice(None)) -> str:
    return op("Gemm", vectors, layer.weight[rows], layer.bias[rows], transB=1)


def _attention_scores(op: _Builder, attention: GatedAttention, vectors: str) -> str:
    half = attention.score.in_features
    content = op("Tanh", _linear(op, attention.branches, vectors, slice(half)))
    gate = op("Sigmoid", _linear(op, attention.branches, vectors, slice(half, None)))
    return op("Transpose", _linear(op, attention.score, op("Mul", content, gate)))


def _distilled(
    op: _Builder,
    network: Dtfd,
    reduced: str,
    attention: str,
    members: str,
    pooled: str,
    tile_logits: str,
) -> str:
    def highest(ranks: str) -> str:
        return op("ArgMax", ranks, axis=1, keepdims=0)

    if network.distill == "afs":
        return pooled
    if network.distill == "mas":
        return op("Gather", reduced, highest(attention))
    by_class = op("Transpose", op("LogSoftmax", op("Cast", tile_logits, to=TensorProto.DOUBLE)))
    if network.positive is None:
        ranks = op("Gather", by_class, highest(_linear(op, network.classifier, pooled)))
    else:
        ranks = op("Gather", by_class, [network.positive])
    penalty = op("Cast", op("Where", members, np.float32(0), _NEVER), to=TensorProto.DOUBLE)
    chosen = [highest(op("Add", penalty, ranks))]
    if network.distill == "maxmins":
        chosen.append(highest(op("Sub", penalty, ranks)))
    return op("Gather", reduced, op("Concat", *chosen, axis=0))
