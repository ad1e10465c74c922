"""What it costs that the agent isn't told whether actions pick. It adds to benchmarks/results/guesses.csv.

Needs `pip install highway-env`. Each task is learned with no settings, and with the `picks` that is right for it.
"""

import argparse
import itertools
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
import torch as th
from machine import RESULTS, describe_commit, describe_machine
from structures import OneUnit

from sb3_dtqn import make_agent

sys.path.append(str(Path(__file__).parents[1]))  # for the environment in examples/
from problems import Knapsack, returns


def highway() -> gym.Env:
    """It shows a table of five cars, and has five manoeuvres."""
    return gym.make("highway_env:highway-fast-v0")


class FollowACar(gym.Wrapper):
    """The same road, where action ``i`` heads for the lane and the speed of car ``i``. Car 0 is the agent's own."""

    def __init__(self) -> None:
        super().__init__(highway())

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.cars, info = self.env.reset(**kwargs)
        return self.cars, info

    def step(self, action: int) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        _, _, aside, faster, _ = self.cars[action] * (action > 0)
        left, idle, right, speed_up, slow_down = range(5)
        along = idle if abs(faster) < 0.02 else speed_up if faster > 0 else slow_down
        self.cars, *outcome = self.env.step(along if abs(aside) < 0.125 else right if aside > 0 else left)
        return self.cars, *outcome  # type: ignore[return-value]


class Task(NamedTuple):
    make: Any
    picks: Any  # the truth
    steps: int
    episodes: int


TASKS = {
    "One unit": Task(OneUnit, False, 14_000, 200),
    "Knapsack": Task(Knapsack, "items", 6_000, 300),
    "Highway": Task(highway, False, 3_000, 30),
    "Highway, following a car": Task(FollowACar, True, 3_000, 30),
}


def run(task: Task, told: bool, seed: int, steps: int) -> float:
    settings: dict[str, Any] = dict(policy_kwargs={"picks": task.picks}) if told else {}
    model = make_agent(task.make, seed=seed, device="cpu", vec_env="dummy", **settings).learn(steps)
    totals = returns(task.make(), lambda seen, mask: model.predict(seen, None, None, True, mask)[0], task.episodes)
    return float(np.mean(totals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--picks", nargs="+", choices=["guessed", "told"], default=["guessed", "told"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    parser.add_argument("--longer", type=float, default=1, help="a factor on each task's steps")
    parser.add_argument("--table", type=Path, default=RESULTS / "guesses.csv")
    args = parser.parse_args()
    th.set_num_threads(1)
    made_by = dict(commit=describe_commit(), machine=describe_machine())
    for name, picks, seed in itertools.product(args.tasks, args.picks, args.seeds):
        steps = round(args.longer * TASKS[name].steps)
        key = dict(task=name, picks=picks, steps=steps, seed=seed)
        if args.table.exists() and tuple(key.values()) in pd.read_csv(args.table, index_col=list(key)).index:
            continue
        with redirect_stdout(sys.stderr):
            row = {**key, "score": run(TASKS[name], picks == "told", seed, steps), **made_by}
        pd.DataFrame([row]).round(4).to_csv(args.table, mode="a", header=not args.table.exists(), index=False)
    print(pd.read_csv(args.table).groupby(["task", "picks", "steps"])["score"].agg([list, "mean"]).to_string())


if __name__ == "__main__":
    main()
