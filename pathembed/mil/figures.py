"""A study's figures, as SVG whose text stays text."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve, roc_curve

from pathembed.mil.findings import Findings
from pathembed.mil.results import TITLES_OF_MODELS
from pathembed.stats.metrics import Predictions
from pathembed.stats.survival import kaplan_meier, kaplan_meier_band

_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "pathembed", "text.parse_math": False}
_COLOURS = ("#6a3d9a", "#0072b2", "#009e73", "#cc79a7", "#8a6d00", "#444444")
_BASELINE = "#b35900"
_OTHER_MODELS = {"baseline": _BASELINE, "clinical": "#0072b2", "combined": "#009e73"}
_RATES = np.linspace(0, 1, 501)


def figures(found: Findings) -> Iterator[tuple[str, str, bytes]]:
    """Yield each figure's name, caption and SVG file."""
    drawings: dict[str, dict[str, Callable[[Axes, Findings], str]]] = {
        "classify": {
            "roc": _roc,
            "precision-recall": _precision,
            "calibration": _calibration,
            "confusion": _confusion,
        },
        "regress": {"scatter": _scatter},
        "survival": {"kaplan-meier": _kaplan_meier},
    }
    if found.task == "classify" and len(set(found.pooled.targets)) < 2:
        return
    for name, draw in drawings[found.task].items():
        with mpl.rc_context(_STYLE):
            figure, file = Figure((4.2, 4.2), layout="constrained"), io.BytesIO()
            caption = draw(axes := figure.subplots(), found)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(fontsize="small", frameon=False)
            figure.savefig(file, format="svg", metadata={"Date": None})
        yield name, caption, file.getvalue()


def _classes(found: Findings) -> Iterator[tuple[int, dict[str, str]]]:
    """The classes that get a curve, with its style."""
    shown = np.unique(found.pooled.targets) if found.positive is None else [found.positive]
    for at, target in enumerate(shown):
        yield target, {"label": f" {found.classes[target]}", "color": _COLOURS[at % len(_COLOURS)]}


def _square(axes: Axes, across: str, up: str, *, diagonal: bool) -> None:
    axes.set(xlabel=across, ylabel=up, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if diagonal:
        axes.axline((0, 0), slope=1, color="#ccc", linewidth=1, zorder=0)


def _roc(axes: Axes, found: Findings) -> str:
    def mean(parts: Sequence[Predictions], target: int) -> tuple[np.ndarray, np.ndarray]:
        curves = [
            roc_curve(part.targets == target, part.probabilities[:, target])[:2] for part in parts
        ]
        rates = np.mean([np.interp(_RATES, *curve) for curve in curves], axis=0)
        return np.r_[0, _RATES], np.r_[0, rates]

    for target, style in _classes(found):
        area = found.summary.by_class[found.classes[target]]["auc"]
        label = f"{style['label']}: AUC {area:.2f}"
        axes.plot(*mean(found.parts, target), label=label, color=style["color"])
    if found.positive is not None:
        for part in found.parts if len(found.parts) > 1 else ():
            axes.plot(*mean([part], found.positive), color=_COLOURS[0], alpha=0.2)
        for name in filter(found.answers.__contains__, _OTHER_MODELS):
            label = f"{TITLES_OF_MODELS[name]}: AUC {getattr(found.summary, name)['auc']:.2f}"
            curve = mean(found.answers[name], found.positive)
            axes.plot(*curve, "--", color=_OTHER_MODELS[name], label=label)
    _square(axes, "False positive rate", "True positive rate", diagonal=True)
    return "ROC curve, as the mean over the folds." if len(found.parts) > 1 else "ROC curve."


def _precision(axes: Axes, found: Findings) -> str:
    for target, style in _classes(found):
        truths, scores = found.pooled.targets == target, found.pooled.probabilities[:, target]
        precision, recall, _ = precision_recall_curve(truths, scores)
        axes.step(recall, precision, where="post", label=style["label"], color=style["color"])
        axes.axhline(truths.mean(), color=style["color"], linestyle=":", linewidth=1)
    _square(axes, "Recall", "Precision", diagonal=False)
    return "Precision and recall. A dotted line is the share of the class."


def _calibration(axes: Axes, found: Findings) -> str:
    bins = int(np.clip(len(found.pooled.targets) // 15, 2, 10))
    for target, style in _classes(found):
        truths, scores = found.pooled.targets == target, found.pooled.probabilities[:, target]
        seen, said = calibration_curve(truths, scores.clip(0, 1), n_bins=bins, strategy="quantile")
        axes.plot(said, seen, "o-", label=style["label"], color=style["color"])
    _square(axes, "Predicted probability", "Observed share", diagonal=True)
    return f"Calibration, in {bins} bins of equal size."


def _confusion(axes: Axes, found: Findings) -> str:
    counts = np.array(list(found.confusion.values()))
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    places = np.arange(len(counts))
    axes.pcolormesh(places, places, shares, cmap="Purples", vmin=0, vmax=1.4)
    for (row, column), count in np.ndenumerate(counts):
        axes.text(column, row, str(count), ha="center", va="center")
    axes.set_xticks(places, found.classes, rotation=45, ha="right")
    axes.set_yticks(places, found.classes)
    axes.set(xlabel="Predicted", ylabel="Label", ylim=(len(counts) - 0.5, -0.5), aspect="equal")
    return "Confusion matrix, shaded by the share of each label."


def _scatter(axes: Axes, found: Findings) -> str:
    truths, values = found.pooled.targets, found.pooled.probabilities[:, 0]
    axes.scatter(truths, values, 12, _COLOURS[0], alpha=0.5, linewidths=0, label=f"One {found.by}")
    axes.axline((truths.mean(),) * 2, slope=1, color="#999", linewidth=1, label="Equal")
    axes.set(xlabel=f"True {found.label}", ylabel=f"Predicted {found.label}")
    return f"Predicted against true {found.label}."


def _kaplan_meier(axes: Axes, found: Findings) -> str:
    times, events, is_high, _ = found.risk_groups
    end = times.max() or 1
    ticks = [tick for tick in MaxNLocator(5).tick_values(0, end) if 0 <= tick <= end]
    axes.set(xlabel=found.label, ylabel="Share without the event", ylim=(0, 1.02))
    axes.set(xticks=ticks, xlim=(0, 1.02 * end))

    def write(text: str, time: float, line: int, **style: Any) -> None:
        place: Any = {"xycoords": ("data", "axes fraction"), "textcoords": "offset points"}
        axes.annotate(text, (time, 0), (0, -44 - 12 * line), fontsize="small", **place, **style)

    write("Number at risk", 0, 0)
    groups = (~is_high, "Lower", _COLOURS[1]), (is_high, "Higher", _BASELINE)
    for line, (rows, name, colour) in enumerate(groups, 1):
        if not rows.any():
            continue
        steps, alive = kaplan_meier(times[rows], events[rows])
        low, high = kaplan_meier_band(times[rows], events[rows])
        label = f"{name} risk: {rows.sum()} cases, {events[rows].sum()} events"
        axes.step([0, *steps], [1, *alive], where="post", color=colour, label=label)
        axes.fill_between(steps, low, high, step="post", color=colour, alpha=0.15, linewidth=0)
        censored = times[rows & ~events]
        axes.plot(
            censored, alive[np.searchsorted(steps, censored)], "|", color=colour, markersize=4
        )
        for tick in ticks:
            write(str((times[rows] >= tick).sum()), tick, line, color=colour, ha="center")
    summary = found.summary
    if summary.log_rank_p is not None:
        ratio = f"HR {summary.hazard_ratio:.2f}, " if summary.hazard_ratio else ""
        axes.set_title(f"{ratio}log-rank p = {summary.log_rank_p:.2g}", fontsize="medium")
    return (
        "Kaplan-Meier curves with 95% bands, cut at the median risk of the training cases. Ticks "
        "are censored cases."
    )
