"""Trains one agent with sb3-dtqn, scores its final model, and keeps the result as a small JSON file.

python benchmarks/learning.py NAME [--games 30] [--held-episodes 0] [--stock-zoo] -- FLAGS_OF_SB3_DTQN_TRAIN
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from machine import RESULTS, describe_commit, describe_machine
from stable_baselines3.common.monitor import load_results

from sb3_dtqn.zoo.runs import RunFolder

FRAMES_PER_STEP = 4
EVALUATION_SEED = 1000


def run_module(module: str, *arguments: str) -> str:
    """Runs the command, and returns it as one would type it."""
    subprocess.run([sys.executable, "-m", module, *arguments], check=True)
    return shlex.join(["python", "-m", module, *arguments])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of the result file, such as final/breakout-dtqn-11")
    parser.add_argument("--games", default="30")
    parser.add_argument("--held-episodes", default="0", help="above 0, also measures the baselines")
    parser.add_argument("--stock-zoo", action="store_true", help="trains with rl_zoo3.train")
    parser.add_argument("flags", nargs="+")
    args = parser.parse_args()

    logs = Path("logs", args.name)
    if logs.exists():
        parser.error(f"{logs} exists: remove it, or choose another name")
    trainer = ["rl_zoo3.train"] if args.stock_zoo else ["sb3_dtqn", "train", "--no-progress"]
    start, cpu_start = time.time(), os.times().children_user + os.times().children_system
    train = run_module(*trainer, *args.flags, "--num-threads", "1", "--eval-freq", "-1", "-f", str(logs))
    seconds, cpu_seconds = time.time() - start, os.times().children_user + os.times().children_system - cpu_start

    (run,) = logs.glob("*/*")
    scoring = ["--eval-episodes", args.games, "--held-episodes", args.held_episodes, "--seed", str(EVALUATION_SEED)]
    score = run_module("sb3_dtqn", "eval", str(run), *scoring, "--json", str(run / "scores.json"))

    games = load_results(str(run))
    result = {
        "commands": [train, score],
        "config": RunFolder(run).config,
        "commit": describe_commit(),
        "machine": describe_machine(),
        "seconds": round(seconds),
        "cpu_seconds": round(cpu_seconds),
        "final": json.loads((run / "scores.json").read_text()),
        # One entry for each training game, at the number of steps in the games finished so far.
        "curve": {
            "steps": (games["l"].cumsum() // FRAMES_PER_STEP).tolist(),
            "scores": games["r"].astype(int).tolist(),
        },
    }
    path = RESULTS / f"{args.name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in result.items()) + "\n}\n"
    )


if __name__ == "__main__":
    main()
