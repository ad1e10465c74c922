"""The Atari tables and picture of docs/results.md, from the files that learning.py left."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
from machine import RESULTS
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sb3_dtqn.evaluation.control import CONTROL
from sb3_dtqn.evaluation.published import game_name

PICTURE = RESULTS.parents[1] / "docs/images/learning.png"
SMOOTHING = 30  # training games

Run = dict[str, Any]


def describe(path: Path) -> dict[str, Any]:
    """One run's row. Of the players whose names begin alike, the first is the chosen one."""
    run = json.loads(path.read_text())
    players = run["final"]["players"]
    scores, counts = pd.Series(players["agent"]["scores"]), players["agent"]["action_counts"]
    row = {"run": path.stem, "steps": run["final"]["steps"], "minutes": run["cpu_seconds"] / 60}
    row |= {"score": scores.mean(), "error": scores.sem(), "most-used action, %": 100 * max(counts) / sum(counts)}
    for kind in (CONTROL, "random", "hold", "cycle"):
        row[kind] = next((fmean(games["scores"]) for name, games in players.items() if name.startswith(kind)), None)
    return row


def draw(axes: Axes, env_id: str, runs: list[Run]) -> None:
    for run in runs:
        steps = pd.Series(run["curve"]["steps"])  # the monitor's count includes the frames of resets
        steps = steps * min(run["final"]["steps"] / steps.max(), 1)
        smooth = pd.Series(run["curve"]["scores"]).rolling(SMOOTHING, min_periods=10).mean()
        axes.plot(steps, smooth, color="C0", linewidth=1, label="DTQN on sprites" if run is runs[0] else None)
    players = max((run["final"]["players"] for run in runs), key=len)  # not every run scores the blind players
    blind = [games for name, games in players.items() if not name.startswith("agent")]
    scored = [fmean(games["scores"]) for games in blind if len(games["scores"]) == len(blind[0]["scores"])]
    axes.axhline(max(scored), color="grey", linestyle="--", label="best blind player")
    axes.set(title=game_name(env_id), xlabel="steps", ylabel=f"mean of {SMOOTHING} games")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    for folder in ("long", "pixels", "stock"):
        table = pd.DataFrame(map(describe, sorted(RESULTS.glob(f"{folder}/*.json")))).astype({CONTROL: float})
        print(table.dropna(axis="columns", how="all").round(1).to_string(index=False), end="\n\n")
        seeds = table.groupby(table["run"].str.rpartition("-")[0].rename("over the seeds"))
        print(seeds[["score", CONTROL]].agg(["count", "mean", "sem"]).round(1).to_string(), end="\n\n")

    games = defaultdict(list)
    for path in sorted(RESULTS.glob("long/*.json")):
        run = json.loads(path.read_text())
        games[run["final"]["env"]].append(run)
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    for axes, (env_id, runs) in zip(figure.subplots(2, 2).flat, games.items(), strict=False):
        draw(axes, env_id, runs)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(PICTURE, dpi=100)


if __name__ == "__main__":
    main()
