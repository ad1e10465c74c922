"""The table and the picture of the final Atari runs, from the files that learning.py left."""

import json
from collections import defaultdict
from math import ceil
from statistics import fmean
from typing import Any

import pandas as pd
from machine import RESULTS
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

PICTURE = RESULTS.parents[1] / "docs/images/learning.png"
STYLES = {"conv": ("DTQN, small conv", "C0"), "vit": ("DTQN, small ViT", "C1"), "stock": ("stock DQN", "C2")}
STYLES["fast"] = "16 environments, bfloat16", "C4"


def main() -> None:
    games: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for path in sorted(RESULTS.glob("final/*.json")):  # named <game>-<network>-<seed>
        run = json.loads(path.read_text())
        games[run["final"]["env"].removesuffix("NoFrameskip-v4")][path.stem.split("-")[1]].append(run)

    print("| Game | Agent | Steps | Each seed | Mean | Most-used action | CPU minutes |")
    figure = Figure(figsize=(9, 2.8 * ceil(len(games) / 2)), layout="constrained")
    for panel, (game, networks) in enumerate(sorted(games.items(), reverse=True), start=1):
        axes = figure.add_subplot(ceil(len(games) / 2), 2, panel)
        baselines: dict[str, Any] = {}
        for network, runs in networks.items():
            label, colour = STYLES.get(network, (network, "C3"))
            agents = [run["final"]["players"].pop("agent") for run in runs]
            means = [fmean(agent["scores"]) for agent in agents]
            share = max(max(agent["action_counts"]) / sum(agent["action_counts"]) for agent in agents)
            print(
                f"| {game} | {label} | {runs[0]['final']['steps']:,} | {', '.join(f'{mean:.1f}' for mean in means)} "
                f"| {fmean(means):.1f} | {share:.0%} | {fmean(run['cpu_seconds'] for run in runs) / 60:.0f} |"
            )
            for run in runs:
                baselines = baselines or run["final"]["players"]
                smooth = pd.Series(run["curve"]["scores"]).rolling(20, min_periods=1).mean()
                steps = pd.Series(run["curve"]["steps"])  # the monitor's count includes the frames of resets
                steps = steps * min(run["final"]["steps"] / steps.max(), 1)
                axes.plot(steps, smooth, color=colour, linewidth=1, label=label if run is runs[0] else None)
        for (name, player), style in zip(baselines.items(), (":", "--"), strict=False):  # random, then the best held
            axes.axhline(fmean(player["scores"]), color="grey", linestyle=style, label=name)
        axes.set(title=game, xlabel="steps", ylabel="mean of 20 training games")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_ylim(top=1.25 * axes.get_ylim()[1] - 0.25 * axes.get_ylim()[0])  # room for the legend
        axes.legend(frameon=False, fontsize="small", loc="upper left", ncols=2)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=100)


if __name__ == "__main__":
    main()
