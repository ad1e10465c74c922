"""A report's learning curves."""

import io
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from sb3_dtqn.study.records import Record

_POINTS = 300  # for each run, which keeps the page small however long the runs were
_SWITCH_MARKERS = {"mse": "^", "huber": "v"}
_STYLE: Any = {"text.parse_math": False, "svg.hashsalt": "curves", "axes.spines.top": False, "axes.spines.right": False}


def draw_curves(runs: list[Record], configs: list[str]) -> bytes:
    """An SVG of one game's training scores, by steps and by time. ``configs`` gives each its colour."""
    with rc_context(_STYLE):
        figure = Figure(figsize=(11, 3.6), layout="constrained")
        by_steps, by_time = figure.subplots(1, 2, sharey=True)
        legend: dict[str, Line2D] = {}
        references: dict[str, Line2D] = {}
        for run in runs:
            if not len(run.curve):
                continue
            steps, seconds, scores = run.curve.T
            window = int(np.clip(len(scores) // 5, 1, 100))
            smooth = pd.Series(scores).rolling(window, min_periods=1).mean().to_numpy()
            shown = np.unique(np.linspace(0, len(scores) - 1, _POINTS).astype(int))
            colour = colormaps["tab10"](configs.index(run.config) % 10)
            for axes, x in ((by_steps, steps), (by_time, seconds / 60)):
                dot = "." if len(shown) == 1 else ""
                (legend[run.config],) = axes.plot(x[shown], smooth[shown], color=colour, linewidth=1.2, marker=dot)
                for switch in run.switches:
                    at = np.interp(switch["step"], steps, x), np.interp(switch["step"], steps, smooth)
                    marker = _SWITCH_MARKERS[switch["loss"]]
                    axes.plot(*at, marker=marker, color=colour, markeredgecolor="black")
                    references[f"switch to {switch['loss']}"] = Line2D(
                        [], [], marker=marker, color="black", linewidth=0
                    )

        baselines = next((run.baselines for run in runs if run.baselines), {})
        for (name, games), style in zip(baselines.items(), (":", "--"), strict=False):  # random, then the best held
            for axes in (by_steps, by_time):
                references[name] = axes.axhline(games.mean, color="grey", linestyle=style, linewidth=1)
        by_steps.set(xlabel="steps", ylabel="score in training (running mean)")
        by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
        by_time.set(xlabel="minutes")
        legend.update(references)
        figure.legend(legend.values(), legend, loc="outside right center", frameon=False)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()
