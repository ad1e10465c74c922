"""Keeping a run's logs continuous: a checkpoint notes where they stood, and a resume winds them back to there."""

import os
import shlex
import shutil
import signal
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_dtqn.callbacks.checkpoint import ResumableCheckpointCallback
from sb3_dtqn.files import atomic_write
from sb3_dtqn.runs.folder import RunFolder
from sb3_dtqn.sb3.logs import continued_logger, event_files, monitor_files, monitor_seconds, wind_back_monitors


class RunCheckpointCallback(ResumableCheckpointCallback):
    """A checkpoint callback that also records how far the run's logs had got."""

    def __init__(self, save_freq: int, run: RunFolder) -> None:
        super().__init__(save_freq, run.path)
        self.run = run

    def _deliver_signal(self) -> None:
        if self.signal not in (None, signal.SIGINT):  # `_train` prints this hint for any Ctrl-C
            print(f"Stopped. To carry on: sb3-dtqn train --resume {shlex.quote(str(self.run.path))}", flush=True)
        super()._deliver_signal()

    def _describe_run(self) -> dict[str, Any]:
        self.run.save_statistics(self.model)  # for `enjoy` and `eval`
        board = Path(self.logger.dir).resolve() if self.model.tensorboard_log and self.logger.dir else None
        return {
            "folder": str(self.folder.root),
            "monitor_sizes": {path.name: path.stat().st_size for path in monitor_files(self.folder.root)},
            "steps": self.model.num_timesteps,
            "seconds": monitor_seconds(self.training_env),
            "tensorboard": board and str(board),
            "event_files": [path.name for path in event_files(board)] if board else [],
        }


def continue_logs(model: BaseAlgorithm, folder: Path, record: dict[str, Any]) -> None:
    """Drops what was logged after the checkpoint, since those steps will be taken again."""
    assert model.env is not None
    sizes = record["monitor_sizes"]
    # Our environments' monitor files are numbered. Any that the checkpoint doesn't list were created after it.
    ours = [path for path in monitor_files(folder) if path.name in sizes or path.name.split(".")[0].isdigit()]
    cuts = {path: sizes.get(path.name, sizes.get(path.name.lower(), 0)) for path in ours}
    wind_back_monitors(model.env, cuts, record["seconds"])
    if record["tensorboard"]:
        model.set_logger(continued_logger(_own_board(folder.resolve(), record), model.num_timesteps, model.verbose))


def _own_board(run: Path, record: dict[str, Any]) -> Path:
    """The TensorBoard folder in which to continue logging. A copy of a run must not write to the original's folder."""
    board, own = Path(record["tensorboard"]), run / "tensorboard"
    if board.is_relative_to(run) or record.get("folder") == str(run):
        return board
    if "folder" in record and board.anchor == Path(record["folder"]).anchor:
        twin = (run / os.path.relpath(board, record["folder"])).resolve()  # where the logs are if they were copied too
        if twin != board.resolve() and any(path.name in record["event_files"] for path in event_files(twin)):
            return twin
    own.mkdir(exist_ok=True)
    for path in event_files(board):
        if path.name in record.get("event_files", [path.name]) and not (own / path.name).exists():
            with open(path, "rb") as source, atomic_write(own / path.name) as file:
                shutil.copyfileobj(source, file)
    print(f"{board} may belong to another copy of this run, so the TensorBoard log goes on in {own}")
    return own
