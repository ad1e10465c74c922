"""Keeping a run's logs continuous: a checkpoint notes where they stood, and a resume winds them back to there."""

import os
import pickle
import time
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dtqn.callbacks.checkpoint import ResumableCheckpointCallback
from sb3_dtqn.files import atomic_write


class RunCheckpointCallback(ResumableCheckpointCallback):
    """Also records the state of the run folder's logs."""

    def __init__(self, save_freq: int, save_path: str, settings_path: str) -> None:
        super().__init__(save_freq, save_path)
        self.settings_path = Path(settings_path)

    def _describe_run(self) -> dict[str, Any]:
        if (normalize := self.model.get_vec_normalize_env()) is not None:
            save_normalization(normalize, self.settings_path)  # where `enjoy` and `eval` look for it
        return {
            "monitor_sizes": {path.name: path.stat().st_size for path in self.folder.root.glob("*monitor.csv")},
            "seconds": time.time() - self.training_env.get_attr("t_start", 0)[0],
            "tensorboard": self.logger.dir if self.model.tensorboard_log else None,
        }


def save_normalization(normalize: VecNormalize, settings_path: Path) -> None:
    with atomic_write(settings_path / "vecnormalize.pkl") as file:
        pickle.dump(normalize, file)


def continue_logs(model: BaseAlgorithm, folder: Path, record: dict[str, Any]) -> None:
    """Drops what was logged after the checkpoint, since those steps will be taken again."""
    for path in folder.glob("*monitor.csv"):
        os.truncate(path, min(record["monitor_sizes"].get(path.name, 0), path.stat().st_size))
    assert model.env is not None
    model.env.env_method("set_wrapper_attr", "t_start", time.time() - record["seconds"])
    if record["tensorboard"]:
        from torch.utils.tensorboard import SummaryWriter

        SummaryWriter(record["tensorboard"], purge_step=model.num_timesteps + 1).close()
        model.set_logger(
            configure(record["tensorboard"], ["stdout", "tensorboard"] if model.verbose else ["tensorboard"])
        )
