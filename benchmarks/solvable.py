"""How many of 100 small problems with a known best policy the default agent solves. It adds to results/solvable.csv."""

import argparse
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

import pandas as pd
import torch as th
from machine import RESULTS, describe_commit, describe_machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 100], metavar=("FIRST", "END"))
    parser.add_argument("--table", type=Path, default=RESULTS / "solvable.csv")
    args = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[1]))
    problems, made_by = import_module("tests.solvable"), dict(commit=describe_commit(), machine=describe_machine())
    th.set_num_threads(1)
    for seed in range(*args.seeds):
        if not (args.table.exists() and seed in pd.read_csv(args.table, index_col=0).index):
            with redirect_stdout(None):
                row = dict(seed=seed, problem=repr(problems.Solvable(seed)), solved=problems.is_solved(seed), **made_by)
            pd.DataFrame([row]).to_csv(args.table, mode="a", header=not args.table.exists(), index=False)
    table = pd.read_csv(args.table)
    print(f"{table['solved'].sum()} of {len(table)} are solved.", *table["problem"][~table["solved"]], sep="\nNot: ")


if __name__ == "__main__":
    main()
