"""DTQN's HistoryPolicy beside three stock agents, at equal steps, on tasks that need memory. Needs popgym.

Runs whatever benchmarks/results/memory.csv lacks, one thread a run, and prints the table.
"""

import argparse
import sys
import tempfile
from contextlib import redirect_stdout
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import yaml
from machine import RESULTS, describe_commit, describe_machine
from rl_zoo3.train import train as zoo_train
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dtqn.cli import main as sb3_dtqn
from sb3_dtqn.config.lookup import read_entry
from sb3_dtqn.config.packaged import find_config
from sb3_dtqn.runs.folder import RunFolder

TASKS = ("CartPoleNoVel-v1", "popgym-RepeatPreviousEasy-v0", "popgym-RepeatPreviousMedium-v0")
AGENTS = ("DTQN", "DQN", "DQN, frame stack", "RecurrentPPO")
TABLE = RESULTS / "memory.csv"
EPISODES, EVALUATION_SEED = 30, 1000


def stock_settings(agent: str, task: str, ours: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The zoo's tuned CartPole settings. It has none for popgym, so there they get our discount too."""
    algo, tuned_on = ("ppo_lstm", "CartPoleNoVel-v1") if agent == "RecurrentPPO" else ("dqn", "CartPole-v1")
    settings = yaml.safe_load((files("rl_zoo3") / "hyperparams" / f"{algo}.yml").read_text())[tuned_on]
    if task.startswith("popgym"):
        settings.update(gamma=ours["gamma"], env_wrapper="gymnasium.wrappers.FlattenObservation")
    if agent == "DQN, frame stack":
        settings["frame_stack"] = ours["env_wrapper"][0]["sb3_dtqn.HistoryWrapper"]["context_length"]
    return algo, {**settings, "n_timesteps": ours["n_timesteps"]}


def run(task: str, agent: str, seed: int, folder: Path) -> dict[str, Any]:
    ours = read_entry(find_config("dtqn"), task)[0]
    flags = ["--env", task, "--seed", str(seed), "-f", str(folder), "--gym-packages", "popgym", "--verbose", "0"]
    flags += ["--num-threads", "1", "--eval-freq", "-1", "--save-freq", "-1", "--device", "cpu"]
    if agent == "DTQN":
        assert sb3_dtqn(["train", *flags, "--no-progress"]) == 0
    else:
        algo, settings = stock_settings(agent, task, ours)
        (folder / "stock.yml").write_text(yaml.safe_dump({task: settings}))
        with patch.object(sys, "argv", ["train", *flags, "--algo", algo, "-conf", str(folder / "stock.yml")]):
            zoo_train()

    trained = RunFolder(next(folder.glob("*/*")))
    model, env = trained.load_model(trained.final_model), trained.make_env()
    env.seed(EVALUATION_SEED)
    score, _ = evaluate_policy(model, env, EPISODES)
    measured = {"steps": model.num_timesteps, "score": round(score, 3)}  # type: ignore[arg-type]
    origin = {"commit": describe_commit(), "machine": describe_machine()}
    return {"task": task, "agent": agent, "seed": seed, **measured, **origin}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    for seed, task, agent in product(parser.parse_args().seeds, TASKS, AGENTS):
        if TABLE.exists() and (task, agent, seed) in pd.read_csv(TABLE, index_col=[0, 1, 2]).index:
            continue
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            row = run(task, agent, seed, Path(folder))
        pd.DataFrame([row]).to_csv(TABLE, mode="a", header=not TABLE.exists(), index=False)
    runs = pd.read_csv(TABLE).groupby(["task", "agent"], sort=False)
    summary = runs.agg(steps=("steps", "max"), mean=("score", "mean"), seeds=("score", list))
    print(summary.round(3).to_string())


if __name__ == "__main__":
    main()
