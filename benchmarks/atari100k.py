"""The Atari-100k figures and picture of docs/results.md, from the three studies in results/atari100k/.

docs/results.md has the commands that make those studies, and keep_results.py copies them here.
"""

from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
from atari_tuning import GAMES as TUNED
from machine import RESULTS

from sb3_dtqn.evaluation.benchmarks import ATARI_100K
from sb3_dtqn.evaluation.published import game_name, human_normalised
from sb3_dtqn.evaluation.statistics import balanced_iqm, bootstrap, iqm_lead
from sb3_dtqn.report.cells import Cell, Cells, group
from sb3_dtqn.report.compute import compute_picture
from sb3_dtqn.report.finding import read_records
from sb3_dtqn.report.style import looks, styled

PICTURE = RESULTS.parents[1] / "docs/images/atari100k.svg"
NAME = "DTQN, from sprites, on one CPU core"

Study = dict[str, Cell]  # by game


def read_study(name: str) -> Study:
    """Each of these studies has one config. Games without a finished run are left out."""
    folder = RESULTS / "atari100k" / name
    games = group(read_records(folder)) if folder.exists() else {}
    return {game_name(env): cell for env, cells in games.items() for cell in cells.values() if cell.means}


def normalised(study: Study, games: list[str]) -> list[list[float]]:
    return [[human_normalised(game, score) for score in study[game].means] for game in games]


def minutes(study: Study, games: list[str]) -> list[float]:
    return [(run.cpu_seconds or np.nan) / 60 for game in games for run in study[game].scored]


def print_games(recipe: Study) -> None:
    games = list(recipe)
    table = pd.read_csv(Path(__file__).with_suffix(".csv"), comment="#", index_col="game").loc[games]
    table["ours"] = [fmean(recipe[game].means) for game in games]
    blind = [[player.mean for player in recipe[game].blind_players.values()] for game in games]
    table["blind"] = [max(means, default=np.nan) for means in blind]
    print("| Game | Each seed | Mean | Human = 1 | SPR | BBF | Best blind player |\n|---|---|--:|--:|--:|--:|--:|")
    for game, row in table.iterrows():
        seeds = " / ".join(f"{score:,.0f}" for score in recipe[game].means)
        others = " | ".join(f"{row[name]:,.0f}" for name in ("SPR", "BBF", "blind")).replace("nan", "")
        name = f"{game}{'*' * (game in TUNED)}"
        print(f"| {name} | {seeds} | **{row['ours']:,.0f}** | {human_normalised(game, row['ours']):.2f} | {others} |")
    print("\nBelow SPR:", *table.index[table["ours"] < table["SPR"]])
    print("Not above the best blind player:", *table.index[table["ours"] <= table["blind"]])
    print("Blind players not measured:", *table.index[table["blind"].isna()])
    print(f"CPU minutes: {min(minutes(recipe, games)):.1f} to {max(minutes(recipe, games)):.1f}", end="\n\n")

    print("| Games | IQM (95% interval) | Median | SPR's IQM | BBF's IQM |\n|---|--:|--:|--:|--:|")
    for title, chosen in {"All": games, "Not tuned on": [game for game in games if game not in TUNED]}.items():
        scores = normalised(recipe, chosen)
        estimate = bootstrap(scores, balanced_iqm)
        iqm = f"{balanced_iqm(scores):.2f}" + (f" ({estimate.low:.2f} to {estimate.high:.2f})" if estimate else "")
        # Only their means are kept here, and an IQM over means is a little higher than one over runs.
        peers = ([[human_normalised(game, table.at[game, peer])] for game in chosen] for peer in ("SPR", "BBF"))
        theirs = " | ".join(f"{balanced_iqm(peer):.2f}" for peer in peers)
        print(f"| {title}, {len(chosen)} | {iqm} | {ATARI_100K.measures['median'](scores):.2f} | {theirs} |")


def print_beside(recipe: Study, other: Study, title: str) -> None:
    """Human-normalised scores count from random play, so their ratio is the share that is kept of the lead over it."""
    games = [game for game in other if game in recipe]
    ours, theirs = normalised(recipe, games), normalised(other, games)
    print(f"\n| Game | The recipe | {title} | Share kept |\n|---|--:|--:|--:|")
    for game, own, changed in zip(games, ours, theirs, strict=True):
        scores = f"{fmean(recipe[game].means):,.0f} | {fmean(other[game].means):,.0f}"
        print(f"| {game} | {scores} | {fmean(changed) / fmean(own):.0%} |")
    for name, measure in {"IQM": balanced_iqm, "Mean": ATARI_100K.measures["mean"]}.items():
        print(f"| {name} | {measure(ours):.2f} | {measure(theirs):.2f} | {measure(theirs) / measure(ours):.0%} |")
    print(f"| CPU minutes | {fmean(minutes(recipe, games)):.1f} | {fmean(minutes(other, games)):.1f} | |")
    if lead := iqm_lead(ours, theirs):
        print(f"\nThe recipe's lead in IQM: {lead.value:.2f} ({lead.low:.2f} to {lead.high:.2f})")


def main() -> None:
    recipe = read_study("recipe")
    print_games(recipe)
    for name, title in {"no_attention": "Without attention", "sticky": "With sticky actions"}.items():
        if other := read_study(name):
            print_beside(recipe, other, title)
    games: Cells = {f"{game}NoFrameskip-v4": {NAME: cell} for game, cell in recipe.items()}
    with styled():
        if picture := compute_picture(games, looks([NAME])):
            PICTURE.write_bytes(picture.svg)


if __name__ == "__main__":
    main()
