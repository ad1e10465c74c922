"""A report's figures of final scores: the IQM intervals and the performance profiles."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from sb3_dtqn.evaluation.statistics import MIN_SEEDS, balanced_iqm, bootstrap, number, performance_profile
from sb3_dtqn.report.ranking import Ranking
from sb3_dtqn.report.style import WIDTH, Looks, add_legend, wrapped


def iqm_figure(ranking: Ranking, look: Looks) -> Figure:
    labels = [wrapped(config) for config in ranking.scores]
    row_height = 0.18 * (1 + max(len(label.splitlines()) for label in labels))
    figure = Figure(figsize=(WIDTH, 0.9 + row_height * len(labels)))
    axes, values = figure.subplots(), []
    for row, (config, scores) in enumerate(ranking.scores.items()):
        if estimate := bootstrap(scores, balanced_iqm):
            axes.barh(row, estimate.high - estimate.low, 0.55, estimate.low, color=look[config]["color"], alpha=0.35)
        values.append(float(balanced_iqm(scores)))
        axes.plot(values[-1], row, **{**look[config], "markersize": 7})
    axes.use_sticky_edges = False  # or the lowest bar would touch the axis
    axes.set_yticks(range(len(labels)), labels)
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel=f"IQM of the {ranking.scale}", title=ranking.subject)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.grid(axis="x", alpha=0.3)
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(labels)), map(number, values))
    for side in (axes, right):
        side.tick_params(axis="y", length=0)
        side.spines[["left", "right"]].set_visible(False)
    return figure


def profile_figure(ranking: Ranking, look: Looks) -> Figure:
    figure = Figure(figsize=(WIDTH, 2.9))
    axes, legend = figure.subplots(), {}
    # A profile steps down at each run's score, so these thresholds draw it exactly.
    steps = np.unique([score for scores in ranking.scores.values() for game in scores for score in game])
    margin = 0.04 * (np.ptp(steps) or 1)
    thresholds = np.array([steps[0] - margin, *steps, steps[-1] + margin])
    for config, scores in ranking.scores.items():
        share, low, high = performance_profile(scores, thresholds)
        if min(map(len, scores)) >= MIN_SEEDS:
            axes.fill_between(thresholds, low, high, step="post", color=look[config]["color"], alpha=0.16, linewidth=0)
        (legend[config],) = axes.step(thresholds, share, where="post", **look[config], markevery=len(steps) // 6 + 1)
    axes.set(xlabel=ranking.scale, ylabel="runs above that score", title=ranking.subject)
    axes.set_xlim(thresholds[0], thresholds[-1])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(figure, legend)
    return figure
