"""The picture of Atari-100k's score against the time that one game takes to train."""

from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_dtqn.evaluation.benchmarks import ATARI_100K
from sb3_dtqn.report.benchmarks import entrants, score_row
from sb3_dtqn.report.cells import Cells
from sb3_dtqn.report.style import WIDTH, Looks, Picture, add_legend, to_picture
from sb3_dtqn.report.tables import sprite_note

_TICKS = {1: "1 min", 10: "10 min", 60: "1 hour", 600: "10 hours", 10_080: "1 week"}
_CAPTION = (
    "The IQM on Atari-100k, where 0 is random play and 1 a human, against the time to train on one game. A bar is a "
    "95% interval. The published methods, in grey, learn from pixels on the GPUs that are named. A dotted line is one "
    "whose time we don't know, and methods without a known IQM are left out. Times are as the methods' authors give "
    "them. The protocol table lists how our runs differ from theirs."
)


def compute_picture(games: Cells, look: Looks) -> Picture | None:
    """Draws score against training time. Returns None unless some config has timed runs on all of Atari-100k."""
    figure = Figure(figsize=(1.4 * WIDTH, 3.4))
    axes, legend, drawn = figure.subplots(), {}, []
    for config, cells in entrants(ATARI_100K, games).items():
        row, runs = score_row(ATARI_100K, config, cells), [run for cell in cells.values() for run in cell.scored]
        if row["iqm"] is None or not all(run.seconds for run in runs):
            continue
        minutes = fmean(run.cpu_seconds or run.seconds for run in runs) / 60
        if row["low"] is not None:
            axes.vlines(minutes, row["low"], row["high"], color=look[config]["color"])
        (legend[config],) = axes.plot(minutes, row["iqm"], **{**look[config], "markersize": 7, "linestyle": ""})
        drawn += runs
    if not drawn:
        return None
    _draw_published(axes)
    axes.set(xscale="log", xlabel="time to train on one game", ylabel="IQM", title=ATARI_100K.title)
    axes.set_xticks(list(_TICKS), _TICKS.values())
    axes.minorticks_off()
    axes.margins(0.12)
    add_legend(figure, legend)
    clocks = " or ".join(sorted({"CPU" if run.cpu_seconds else run.clock for run in drawn}))
    machines = "; ".join(sorted({run.hardware or "unknown hardware" for run in drawn}))
    caption = f"{_CAPTION} Ours are timed in {clocks} time, on {machines}.{sprite_note(drawn)}"
    return to_picture(figure, f"{ATARI_100K.name}_compute", caption)


def _draw_published(axes: Axes) -> None:
    small: dict[str, Any] = dict(color="dimgrey", fontsize=7.5)
    for method in ATARI_100K.published():
        if "iqm" not in method:
            continue
        if "hours" in method:
            place = 60 * float(method["hours"]), method["iqm"]
            axes.plot(*place, "o", color="grey", markersize=5)
            label = f"{method['player']}\n{method['hardware']}"
            axes.annotate(label, place, (0, 5), textcoords="offset points", ha="center", **small)
        else:
            axes.axhline(method["iqm"], color="grey", linestyle=":", linewidth=0.8)
            axes.annotate(method["player"], (0.3, method["iqm"]), xycoords=axes.get_yaxis_transform(), **small)
