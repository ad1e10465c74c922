"""A report's learning curves."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from sb3_dtqn.evaluation.statistics import mean_band
from sb3_dtqn.report.cells import Cell
from sb3_dtqn.report.record import Record
from sb3_dtqn.report.style import WIDTH, Looks, add_legend

STEPS, EVALUATION, TIME = VIEWS = ("steps", "evaluation", "time")
_POINTS = 150  # for each line, which keeps the page small however long the runs were
_SWITCH_MARKERS = {"mse": "^", "huber": "v"}
_BLIND_DASHES = {"random": ":", "hold": "--", "cycle": "-."}


def curves_figure(env: str, cells: dict[str, Cell], look: Looks, by: str, single_seeds: bool) -> Figure:
    """One game's training scores, by ``STEPS`` or by ``TIME``, or its scores in ``EVALUATION`` by steps."""
    figure = Figure(figsize=(WIDTH, 2.9))
    axes = figure.subplots()
    axes.set_title(env)
    add_legend(figure, _plot(axes, cells, look, by, single_seeds))
    return figure


def drawn_runs(cell: Cell, by: str) -> list[Record]:
    """Returns the cell's runs that have points to draw in this view."""
    return [run for run in cell.runs if _points(run, by)]


def mean_curve(lines: list[np.ndarray]) -> np.ndarray:
    """Averages the seeds' curves into x, mean, low and high: (2, games) for each seed -> (4, points).

    Only the stretch that all the seeds cover has points. Past it, the mean would jump as seeds drop out.
    """
    start, end = max(x[0] for x, _ in lines), min(x[-1] for x, _ in lines)
    shared = np.linspace(start, end, _POINTS if start < end else 0)
    return np.vstack([shared, mean_band([np.array([np.interp(shared, x, y) for x, y in lines])])])


def _points(run: Record, by: str) -> int:
    return len(run.evaluations if by == EVALUATION else run.curve)


def _line(run: Record, by: str) -> np.ndarray:
    """Returns a run's curve, (2, points): each game's x and running mean score, or each evaluation's step and mean."""
    if by == EVALUATION:
        return run.evaluations.T
    steps, seconds, scores = run.curve.T
    smooth = pd.Series(scores).rolling(int(np.clip(len(scores) // 5, 1, 100)), min_periods=1).mean()
    return np.array([steps if by == STEPS else seconds / 60, smooth])


def _plot(axes: Axes, cells: dict[str, Cell], look: Looks, by: str, single_seeds: bool) -> dict[str, Line2D]:
    """Draws each config's curves and the blind players' scores, and returns the legend's entries."""
    legend, marks, clocks = {}, {}, set()
    for config, cell in cells.items():
        if not (played := drawn_runs(cell, by)):
            continue
        colour, legend[config] = look[config]["color"], Line2D([], [], **look[config])
        averaged = [run for run in cell.scored if _points(run, by)] or played
        x, mean, low, high = mean_curve([_line(run, by) for run in averaged])
        axes.fill_between(x, low, high, color=colour, alpha=0.16, linewidth=0)
        axes.plot(x, mean, **look[config], markevery=slice(_POINTS - 1, None, -_POINTS // 5))
        alone = single_seeds or not len(x)
        for run in played if alone else averaged:
            own = _line(run, by)
            clocks.add(run.clock)
            if alone:
                shown = own[:, np.unique(np.linspace(0, own.shape[1] - 1, _POINTS).astype(int))]
                axes.plot(*shown, color=colour, linewidth=0.7, alpha=0.7, marker="." if own.shape[1] == 1 else "")
            for switch in run.switches if by != EVALUATION else ():  # a switch may lie outside the evaluated steps
                at, marker = np.interp(switch["step"], run.curve[:, 0], own[0]), _SWITCH_MARKERS[switch["loss"]]
                height = np.interp(at, *own) if alone else np.interp(at, x, mean)
                axes.plot(at, height, marker=marker, color=colour, markeredgecolor="black")
                marks[f"switch to {switch['loss']}"] = Line2D([], [], marker=marker, color="black", linewidth=0)

    for name, games in next((cell.blind_players for cell in cells.values() if cell.blind_players), {}).items():
        marks[name] = axes.axhline(games.mean, color="grey", linestyle=_BLIND_DASHES[name.split()[0]], linewidth=1)
    axes.set_xlabel("steps" if by != TIME else f"minutes of {' or '.join(sorted(clocks))} time")
    axes.set_ylabel("score in evaluation" if by == EVALUATION else "score in training")
    axes.set_xlim(left=0)
    if by != TIME:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return {**legend, **marks}
