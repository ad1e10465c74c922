"""Trains one agent with sb3-dtqn, scores its final model, and keeps the result as a small JSON file.

python benchmarks/learning.py NAME [--games 30] [--held-episodes 0] [--no-control] [--stock-zoo] -- FLAGS_OF_TRAIN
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

from sb3_dtqn.runs.folder import RunFolder

FRAMES_PER_STEP = 4
EVALUATION_SEED = 1000


def run_module(module: str, *arguments: str) -> str:
    """Runs the command, and returns it as one would type it."""
    subprocess.run([sys.executable, "-m", module, *arguments], check=True)
    return shlex.join(["python", "-m", module, *arguments])


def train(flags: list[str], logs: Path, stock_zoo: bool) -> dict[str, object]:
    trainer = ["rl_zoo3.train"] if stock_zoo else ["sb3_dtqn", "train", "--no-progress"]
    start, cpu_start = time.time(), os.times().children_user + os.times().children_system
    command = run_module(*trainer, *flags, "--num-threads", "1", "--eval-freq", "-1", "-f", str(logs))
    return {
        "command": command,
        "commit": describe_commit(),
        "machine": describe_machine(),
        "seconds": round(time.time() - start),
        "cpu_seconds": round(os.times().children_user + os.times().children_system - cpu_start),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of the result file, such as long/asteroids-44")
    parser.add_argument("--games", type=int, default=30, help="0 only trains, and the same command scores later")
    parser.add_argument("--held-episodes", default="0", help="above 0, also measures the baselines")
    parser.add_argument("--no-control", action="store_true", help="leaves out the games on unrelated screens")
    parser.add_argument("--stock-zoo", action="store_true", help="trains with rl_zoo3.train")
    parser.add_argument("flags", nargs="+")
    args = parser.parse_args()

    logs = Path("logs", args.name)
    if not (trained := logs / "trained.json").exists():
        if logs.exists():
            parser.error(f"{logs} holds an unfinished run: remove it, or choose another name")
        trained.write_text(json.dumps(train(args.flags, logs, args.stock_zoo)))
    if not args.games:
        return

    (run,) = logs.glob("*/*")
    scoring = ["--eval-episodes", str(args.games), "--held-episodes", args.held_episodes]
    scoring += [] if args.no_control else ["--control"]
    scoring += ["--seed", str(EVALUATION_SEED), "--json", str(run / "scores.json")]
    score = run_module("sb3_dtqn", "eval", str(run), *scoring)

    games = load_results(str(run))
    result = {
        **json.loads(trained.read_text()),
        "config": RunFolder(run).config,
        "scoring": {"command": score, "commit": describe_commit()},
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
