"""Charts as SVG to put inside a page. The same data gives the same bytes, and labels stay plain text."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any

from matplotlib import rc, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

Series = tuple[Sequence[float], Sequence[float]]
Mark = tuple[str, float]  # a label, and where its line is drawn

# Okabe and Ito's palette, which readers with any colour vision can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999", "#f0e442")

_INK, _FAINT = "#475467", "#e4e7ec"
_WIDTH_INCHES = 9.0
_MAX_LABEL_LENGTH = 28


def bars(values: Mapping[str, float], captions: Sequence[str], axis_label: str, mark: Mark) -> str:
    def draw(axes: Axes) -> None:
        drawn = axes.barh(range(len(values)), list(values.values()), 0.62, color=COLOURS)
        for caption in axes.bar_label(drawn, captions, padding=4):
            caption.set_bbox({"facecolor": "white", "linewidth": 0, "pad": 1})  # over the mark's line
        _name_rows(axes, list(values))
        axes.axvline(mark[1], color=_INK, linestyle="--", linewidth=1)
        axes.set(xlabel=axis_label, xlim=(0, 1.1 * max(*values.values(), mark[1]) or 1))

    return _svg(axis_label, 0.9 + 0.32 * len(values), [mark[0]], draw)


def stacked_shares(rows: Sequence[str], parts: Mapping[str, Sequence[float]], axis_label: str) -> str:
    """Each part has a share, from 0 to 1, of each row."""

    def draw(axes: Axes) -> None:
        starts = [0.0] * len(rows)
        for shares, colour in zip(parts.values(), cycle(COLOURS)):
            axes.barh(range(len(rows)), shares, 0.62, left=starts, color=colour, edgecolor="white")
            starts = [start + share for start, share in zip(starts, shares, strict=True)]
        _name_rows(axes, rows)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set(xlabel=axis_label, xlim=(0, 1))

    return _svg(axis_label, 0.9 + max(0.32 * len(rows), 0.2 * len(parts)), list(parts), draw)


def share_lines(
    series: Mapping[str, Series], x_label: str, y_label: str, mark: Mark, log_x: bool = False
) -> str:
    """Lines whose heights are shares, from 0 to 1."""

    def draw(axes: Axes) -> None:
        for (xs, shares), colour in zip(series.values(), cycle(COLOURS)):
            axes.plot(xs, shares, "-" if len(xs) > 1 else "o", color=colour, linewidth=1.6)
        axes.axhline(mark[1], color=_INK, linestyle="--", linewidth=1)
        if log_x and any(xs for xs, _ in series.values()):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            low, high = axes.get_xlim()
            axes.xaxis.set_minor_formatter(NullFormatter() if high > 10 * low else "{x:g}")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set(xlabel=x_label, ylabel=y_label, ylim=(-0.02, 1.02))

    return _svg(y_label, 3.0, [*series, mark[0]], draw)


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [_shortened(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.grid(False, axis="y")


def _shortened(label: str) -> str:
    """From the middle, since generated names differ at their ends."""
    half = _MAX_LABEL_LENGTH // 2
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[:half]}…{label[-half:]}"


def _svg(name: str, height_inches: float, legend: Sequence[str], draw: Callable[[Axes], None]) -> str:
    with style.context("default"), warnings.catch_warnings():
        _set_style(name)
        warnings.filterwarnings(
            "ignore", "Glyph .* missing"
        )  # the browser draws the text, with its own fonts
        figure = Figure((_WIDTH_INCHES, height_inches), layout="constrained")
        axes = figure.add_subplot()
        draw(axes)
        handles: list[Any] = [*axes.lines] or [*axes.containers]
        # Listed here, or a name that starts with an underscore would be dropped.
        figure.legend(handles, [_shortened(label) for label in legend], loc="outside right upper")
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    return svg[svg.index("<svg") :]


def _set_style(chart_name: str) -> None:
    rc("svg", fonttype="none", hashsalt=chart_name)  # ids repeat from run to run, but not within a page
    rc("text", parse_math=False, color=_INK)  # or a `$` in a name would start a formula
    rc("font", size=9.5)
    rc("axes", edgecolor=_FAINT, labelcolor=_INK, grid=True, axisbelow=True)
    rc("axes.spines", top=False, right=False)
    rc("grid", color=_FAINT)
    rc("xtick", color=_FAINT, labelcolor=_INK)
    rc("ytick", color=_FAINT, labelcolor=_INK)
    rc("legend", frameon=False)
