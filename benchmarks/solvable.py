"""How many of 100 small problems with a known best policy the default agent solves. It adds to results/solvable.csv.

`one` has a single decision, whose best action must be found. `play` has up to 20 decisions, and counts as solved if
the agent loses under 2% of the best return. `log` has the same problems, learned only from a log of random play.
"""

import argparse
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import torch as th
from machine import RESULTS, describe_commit, describe_machine

KINDS = ["one", "play", "log"]
MOST_LOSS = 0.02


def run(kind: str, seed: int) -> dict[str, Any]:
    problems = import_module("tests.solvable")
    if kind == "one":
        return dict(problem=repr(problems.Solvable(seed)), loss=None, solved=problems.is_solved(seed))
    loss = problems.loss_on_lanes(seed, from_log=kind == "log")
    return dict(problem=str(problems.Lanes(seed)), loss=round(loss, 5), solved=loss < MOST_LOSS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 100], metavar=("FIRST", "END"))
    parser.add_argument("--table", type=Path, default=RESULTS / "solvable.csv")
    args = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[1]))
    made_by = dict(commit=describe_commit(), machine=describe_machine())
    th.set_num_threads(1)
    for kind in args.kinds:
        for seed in range(*args.seeds):
            if args.table.exists() and (kind, seed) in pd.read_csv(args.table, index_col=["kind", "seed"]).index:
                continue
            with redirect_stdout(None):
                row = dict(kind=kind, seed=seed, **run(kind, seed), **made_by)
            pd.DataFrame([row]).to_csv(args.table, mode="a", header=not args.table.exists(), index=False)
    for kind, table in pd.read_csv(args.table).groupby("kind", sort=False):
        unsolved = table["problem"][~table["solved"]]
        print(f"{kind}: {table['solved'].sum()} of {len(table)} are solved.", *unsolved, sep="\nNot: ")


if __name__ == "__main__":
    main()
