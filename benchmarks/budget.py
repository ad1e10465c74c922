"""Measures this machine's budget: the CPU time that one fixed commit takes for 600,000 steps of Space Invaders.

It times two short runs of that commit, and extends the line through them. The figure joins results/budget.csv.
"""

import os
import subprocess
import sys
import tempfile

import pandas as pd
from machine import RESULTS, describe_machine

COMMIT = "91b4e64"
SHORT, LONG, BUDGET = 3_200, 19_200, 600_000  # steps; both runs outlast the warm-up


def cpu_seconds(checkout: str, steps: int) -> float:
    flags = f"--env SpaceInvadersNoFrameskip-v4 -n {steps} --seed 100 --num-threads 1 --eval-freq -1 --verbose 0"
    before = os.times()
    subprocess.run([sys.executable, "-m", "sb3_dtqn", "train", *flags.split()], cwd=checkout, check=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    with tempfile.TemporaryDirectory() as checkout:
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", RESULTS.parents[1], checkout], check=True)
        subprocess.run(["git", "checkout", "--quiet", COMMIT], cwd=checkout, check=True)
        short, long = cpu_seconds(checkout, SHORT), cpu_seconds(checkout, LONG)
    per_step = (long - short) / (LONG - SHORT)
    row = {"minutes": (short + per_step * (BUDGET - SHORT)) / 60, "steps_per_second": 1 / per_step}
    table = pd.DataFrame([{**row, "commit": COMMIT, "machine": describe_machine()}]).round(1)
    path = RESULTS / "budget.csv"
    table.to_csv(path, mode="a", header=not path.exists(), index=False)
    print(table.to_string(index=False))


if __name__ == "__main__":
    main()
