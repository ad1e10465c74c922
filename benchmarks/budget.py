"""Measures this machine's budget: the CPU time that the first release takes for 300,000 steps of Space Invaders.

It times two short runs of that release, and extends the line through them. The figure joins results/budget.csv.
"""

import os
import subprocess
import sys
import tempfile

import pandas as pd
from machine import RESULTS, describe_machine

FIRST_RELEASE = "94120ff"
SHORT, LONG, BUDGET = 2_400, 10_400, 300_000  # steps; both runs outlast the warm-up


def cpu_seconds(checkout: str, steps: int) -> float:
    flags = f"--env SpaceInvadersNoFrameskip-v4 -n {steps} --seed 100 --num-threads 1 --eval-freq -1 --verbose 0"
    before = os.times()
    subprocess.run([sys.executable, "-m", "sb3_dtqn", "train", *flags.split()], cwd=checkout, check=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    with tempfile.TemporaryDirectory() as checkout:
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", RESULTS.parents[1], checkout], check=True)
        subprocess.run(["git", "checkout", "--quiet", FIRST_RELEASE], cwd=checkout, check=True)
        short, long = cpu_seconds(checkout, SHORT), cpu_seconds(checkout, LONG)
    per_step = (long - short) / (LONG - SHORT)
    row = {"minutes": (short + per_step * (BUDGET - SHORT)) / 60, "steps_per_second": 1 / per_step}
    table = pd.DataFrame([{**row, "commit": FIRST_RELEASE, "machine": describe_machine()}]).round(1)
    path = RESULTS / "budget.csv"
    table.to_csv(path, mode="a", header=not path.exists(), index=False)
    print(table.to_string(index=False))


if __name__ == "__main__":
    main()
