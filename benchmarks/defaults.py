"""The default entry on standard tasks and on lists. LunarLander needs `pip install "gymnasium[box2d]"`.

It runs whatever benchmarks/results/defaults.csv lacks, one thread a run, and prints the table. Each run's final model
plays greedily. To try settings, give overrides as in `--config dtqn,gamma=0.9`, other seeds and another `--table`.
"""

import argparse
import io
import sys
import time
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import pandas as pd
import torch as th
from machine import RESULTS, describe_commit, describe_machine

from sb3_dtqn import DTQN, make_agent

sys.path.append(str(Path(__file__).parents[1]))  # for the environment in examples/
from problems import PROBLEMS, Problem, returns


def run(problem: Problem, config: str, seed: int, steps: int, device: str) -> dict[str, Any]:
    start = time.process_time()
    model = make_agent(problem.env, config, seed, device=device, **problem.settings).learn(steps)
    minutes = (time.process_time() - start) / 60
    make = problem.scored_on or problem.env
    env = gym.make(make) if isinstance(make, str) else make()
    if problem.scored_on:
        model.save(saved := io.BytesIO())
        model = DTQN.load(saved, make(), device=device)

    def act(observation: Any, mask: Any) -> Any:
        return model.predict(observation, deterministic=True, action_masks=mask)[0]

    totals = returns(env, cache(act) if problem.few_states else act, problem.episodes)
    return {"score": problem.score(totals), "cpu_minutes": minutes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(PROBLEMS), help=f"of: {'; '.join(PROBLEMS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--config", default="dtqn")
    parser.add_argument("--steps", type=int, help="default: each task's own")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--table", type=Path, default=RESULTS / "defaults.csv")
    args = parser.parse_args()
    th.set_num_threads(1)
    made_by = dict(commit=describe_commit(), machine=describe_machine())
    for seed in args.seeds:
        for task in args.tasks:
            key = dict(task=task, config=args.config, steps=args.steps or PROBLEMS[task].steps, seed=seed)
            if args.table.exists() and tuple(key.values()) in pd.read_csv(args.table, index_col=list(key)).index:
                continue
            with redirect_stdout(sys.stderr):
                row = {**key, **run(PROBLEMS[task], args.config, seed, key["steps"], args.device), **made_by}
            pd.DataFrame([row]).round(4).to_csv(args.table, mode="a", header=not args.table.exists(), index=False)
    by_task = pd.read_csv(args.table).groupby(["task", "config", "steps"], sort=False)
    table = by_task.agg(seeds=("score", list), mean=("score", "mean"), cpu_minutes=("cpu_minutes", "mean"))
    print(table.assign(mark=[PROBLEMS[task].mark for task, *_ in table.index]).round(3).to_string())


if __name__ == "__main__":
    main()
