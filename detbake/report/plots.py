"""Plots as inline SVG. Their text stays text, which the browser draws in any script."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from detbake.core.metadata import Quantization
from detbake.evaluation.metrics.accuracy import Accuracy

BLUE, ORANGE, GREY = "#1763c6", "#e8590c", "#8a919c"
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a class name may hold dollar signs
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "legend.frameon": False,
}
_MOST_POINTS = 1500
_MOST_BARS = 12


def _plot(draw: Callable[..., None]) -> Callable[..., Markup]:
    @wraps(draw)
    def render(*arguments: Any) -> Markup:
        text = io.StringIO()
        with rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # matplotlib only measures the text
            figure = Figure((5.4, 3.1), layout="constrained")
            draw(figure.subplots(), *arguments)
            figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        svg = text.getvalue()
        return Markup(svg[svg.index("<svg") :])  # matplotlib has escaped its text

    return render


@_plot
def score_drift(axes: Axes, pairs: np.ndarray) -> None:
    """`pairs` is that of a Comparison."""
    shown = pairs[np.argsort(pairs[:, 1])[np.unique(np.linspace(0, len(pairs) - 1, _MOST_POINTS).astype(int))]]
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.plot(shown[:, 0], shown[:, 1], ".", color=BLUE, markersize=3, alpha=0.5)
    axes.set(title="Score drift", xlabel="the reference's score", ylabel="change")


@_plot
def box_error(axes: Axes, pairs: np.ndarray, tolerance: float) -> None:
    """A histogram of how far the corners of paired boxes moved."""
    exponents = np.log10(pairs[:, 2].clip(min=1e-5))
    axes.hist(exponents, np.arange(-5, max(1, exponents.max()) + 0.3, 0.2).tolist(), color=BLUE)
    if np.isfinite(tolerance):
        axes.axvline(np.log10(tolerance), color=ORANGE, label="tolerance")
        axes.legend()
    axes.xaxis.set_major_formatter(lambda exponent, _: f"{10**exponent:g}")
    axes.set(title="Box error", xlabel="the largest move of a corner, in input pixels", ylabel="detections")


@_plot
def sensitivity(axes: Axes, quantization: Quantization) -> None:
    """Bars for the layers that INT8 disturbs most."""
    names = list(quantization.sensitivity)[:_MOST_BARS][::-1]
    for label, color, is_float in (("INT8", BLUE, False), ("kept in float", ORANGE, True)):
        rows = [row for row, name in enumerate(names) if (name in quantization.float_layers) == is_float]
        axes.barh(rows, [100 * quantization.sensitivity[names[row]] for row in rows], color=color, label=label)
    axes.set_yticks(range(len(names)), [name.removesuffix("/Conv")[-36:] for name in names], fontsize=7)
    axes.set(title="The most sensitive layers", xlabel="% of the error if all were INT8")
    axes.legend(loc="lower right")


@_plot
def precision_recall(axes: Axes, title: str, curves: Mapping[str, Sequence[float]]) -> None:
    """A curve for each name, from its precisions at evenly spaced recalls."""
    lines = [axes.plot(np.linspace(0, 1, len(curve)), curve, linewidth=1.4)[0] for curve in curves.values()]
    labels = [f" {name}" for name in curves]  # matplotlib hides those that start with an underscore
    axes.legend(lines, labels, loc="lower left", fontsize=8)
    axes.set(title=title, xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02))


def mean_curve(accuracy: Accuracy) -> list[float]:
    """The mean of the classes' precision-recall curves."""
    return np.mean(list(accuracy.curves.values()) or [[0, 0]], axis=0).tolist()


def commonest_curves(accuracy: Accuracy, count: int = 8) -> dict[str, list[float]]:
    """The precision-recall curves of the classes with the most labels."""
    names = sorted(accuracy.curves, key=lambda name: -accuracy.classes[name].labels)
    return {name: accuracy.curves[name] for name in names[:count]}
