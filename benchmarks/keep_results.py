"""Copies a study without its models and replay buffers. ``sb3-dtqn report`` gives the same tables from the copy.

python benchmarks/keep_results.py STUDY COPY
"""

import argparse
import json
from pathlib import Path

from sb3_dtqn.files import atomic_write
from sb3_dtqn.report.finding import read_records

SCORES = ("study.json", "baselines/*.json", "scores.json", "error.txt", "time.json", "*.yml")
CURVES = ("*.monitor.csv", "*.npz", "checkpoints/*.json")  # a checkpoint's manifest holds the time that the run took


def keep_results(study: Path, copy: Path, curves: bool = True) -> None:
    records = read_records(study)
    patterns = SCORES + CURVES if curves else SCORES
    for path in [path for pattern in patterns for path in study.rglob(pattern)]:
        with atomic_write(copy / path.relative_to(study)) as file:  # without the paths of this machine
            file.write(path.read_bytes().replace(bytes(study.resolve()), b"study"))
    for record in records:
        if (scores := copy / record.folder / "scores.json").exists():  # it gains what only the model could tell
            known = {"parameters": record.parameters, "loss_switches": record.switches}
            scores.write_text(json.dumps({**json.loads(scores.read_bytes()), **known}) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("copy", type=Path, help="a folder that doesn't exist yet")
    parser.add_argument("--no-curves", action="store_true", help="leaves out the many logs of training")
    args = parser.parse_args()
    if args.copy.exists():
        parser.error(f"{args.copy} exists: remove it, or name a new folder")
    keep_results(args.study, args.copy, curves=not args.no_curves)
