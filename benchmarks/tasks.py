"""The default entry of the dtqn config beside stock agents, at equal CPU time, on tasks other than Atari.

Needs `pip install jumanji dm-tree minatar minigrid highway-env popgym`. It runs whatever benchmarks/results/tasks.csv
lacks, one thread a run, and prints the table. Several copies may run different seeds.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from machine import RESULTS, describe_commit, describe_machine
from peers import TASKS, Settings, Task
from sb3_contrib.common.maskable import evaluation as maskable
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dtqn import StopTrainingOnMinutes
from sb3_dtqn.agents.build import Builder
from sb3_dtqn.config.entry import Entry, apply_flags
from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.sb3.wrappers import copy_normalization

EVALUATION_SEED, EVALUATION_ENVS = 1000, 10


def run(task: Task, algo: str, settings: Settings, seed: int) -> dict[str, Any]:
    """The final model's mean return, acting greedily. PPO's policy is a distribution, so it is also scored sampling."""
    task.register()
    settings = apply_flags(settings, {"env_kwargs": task.env_kwargs})
    builder = Builder(
        RunSpec(
            env=task.env, algo=algo, entry=Entry.stored(settings), seed=seed, device="cpu", num_threads=1, verbose=0
        )
    )
    model = builder.make_model(builder.make_env())
    model.learn(10**12, [StopTrainingOnMinutes(task.minutes, "cpu"), *builder.callbacks])

    env = builder.make_env(EVALUATION_ENVS, evaluation=True)
    copy_normalization(model.env, env)
    scores = []
    evaluate: Any = maskable.evaluate_policy if algo == "maskable_ppo" else evaluate_policy
    for greedy in (True, False) if "ppo" in algo else (True,):
        env.seed(EVALUATION_SEED)
        returns, _ = evaluate(model, env, task.episodes, deterministic=greedy, return_episode_rewards=True)
        scores.append(float(np.mean(returns)) / task.env_kwargs.get("reward", 1))
    return {
        "minutes": task.minutes,
        "steps": model.num_timesteps,
        "greedy": scores[0],
        "sampling": scores[-1] if len(scores) > 1 else None,
    }


def summarise(runs: pd.DataFrame) -> pd.DataFrame:
    """Each agent's better way of acting, and DTQN's lead over it, which is a tie if their seeds' scores overlap."""
    means = runs.groupby(["task", "agent"])[["greedy", "sampling"]].transform("mean")
    runs = runs.assign(score=runs["sampling"].where(means["sampling"] > means["greedy"], runs["greedy"]).round(3))
    by_agent = runs.sort_values("seed", kind="stable").groupby(["task", "agent"])
    table = by_agent.agg(steps=("steps", "mean"), seeds=("score", list), mean=("score", "mean")).round(3)
    for (task, agent), theirs in table["seeds"].items():
        ours = table["seeds"].get((task, "DTQN"), theirs)
        verdict = "wins" if min(ours) > max(theirs) else "loses" if max(ours) < min(theirs) else "ties"
        table.loc[(task, agent), "DTQN"] = "" if ours is theirs else verdict
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--agents", nargs="+", help="default: all of each task's")
    parser.add_argument("--table", type=Path, default=RESULTS / "tasks.csv")
    args = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[1]))  # for the environment in examples/
    for name in args.tasks:
        for seed in args.seeds:
            for agent, (algo, settings) in TASKS[name].agents.items():
                if args.agents and agent not in args.agents:
                    continue
                if args.table.exists() and (name, agent, seed) in pd.read_csv(args.table, index_col=[0, 1, 2]).index:
                    continue
                with redirect_stdout(sys.stderr):
                    row = {"task": name, "agent": agent, "seed": seed, **run(TASKS[name], algo, settings, seed)}
                row.update(commit=describe_commit(), machine=describe_machine())
                pd.DataFrame([row]).round(4).to_csv(args.table, mode="a", header=not args.table.exists(), index=False)
    print(summarise(pd.read_csv(args.table)).to_string())


if __name__ == "__main__":
    main()
