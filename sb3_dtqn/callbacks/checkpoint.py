"""Checkpoints during training, and on Ctrl-C or SIGTERM."""

import signal
import threading
from pathlib import Path
from types import FrameType
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_dtqn.checkpoints.folder import CheckpointFolder
from sb3_dtqn.checkpoints.state import last_saved, save_checkpoint
from sb3_dtqn.checks import check_count
from sb3_dtqn.learning.learner import Learner


class ResumableCheckpointCallback(BaseCallback):
    """Saves all that ``load_checkpoint`` needs to carry on: model, replay buffer and random generators.

    It also saves when training ends, and before Ctrl-C or SIGTERM takes effect. A second signal acts at once.

    :param save_freq: steps between checkpoints, summed over all environments
    :param save_path: the folder, which only one run can use
    :param keep: how many checkpoints to keep
    """

    model: OffPolicyAlgorithm

    def __init__(self, save_freq: int, save_path: str | Path, keep: int = 3, verbose: int = 0) -> None:
        check_count("save_freq", save_freq)
        check_count("keep", keep)
        super().__init__(verbose)
        self.save_freq, self.folder, self.keep = save_freq, CheckpointFolder(save_path), keep
        self.their_handlers: dict[int, Any] = {}
        self.signal: int | None = None  # received, and waiting for a checkpoint

    def _init_callback(self) -> None:
        if not isinstance(self.model, OffPolicyAlgorithm):
            raise ValueError(f"{type(self.model).__name__} has no replay buffer to save: use SB3's CheckpointCallback")
        self.lock = self.folder.lock()
        if self.folder.steps() and last_saved(self.model, self.folder) is None:
            self.lock.release()
            raise ValueError(
                f"{self.folder.root} already holds checkpoints. To carry on from them, use load_checkpoint and "
                "learn(..., reset_num_timesteps=False); to start again, choose another save_path"
            )
        self.saved_step, self.signal = self.model.num_timesteps, None

    def _on_training_start(self) -> None:
        self._restore_handlers()
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self.their_handlers[number] = signal.signal(number, self._postpone)

    def _postpone(self, number: int, frame: FrameType | None) -> None:
        self._restore_handlers()
        while frame and not (frame.f_code.co_name == "learn" and frame.f_locals.get("self") is self.model):
            frame = frame.f_back
        if frame is None:  # an exception ended training, and left this handler in place
            signal.raise_signal(number)
        else:
            self.signal = number

    def _restore_handlers(self) -> None:
        while self.their_handlers:
            signal.signal(*self.their_handlers.popitem())

    def _on_rollout_start(self) -> None:
        # Only here do the counters, the buffer and the weights all describe the same step.
        if self.signal is not None or self.model.num_timesteps // self.save_freq > self.saved_step // self.save_freq:
            self._save()
            self._deliver_signal()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        if self.lock.is_locked:  # the zoo calls this twice
            self._save()
            self._restore_handlers()
            self.lock.release()
            self._deliver_signal()

    def _deliver_signal(self) -> None:
        if self.signal is not None:
            number, self.signal = self.signal, None
            signal.raise_signal(number)

    def _save(self) -> None:
        if self.model.num_timesteps > self.saved_step:
            if isinstance(self.model, Learner):
                self.model.catch_up()
            save_checkpoint(self.model, self.folder, self.keep, self._describe_run())
            self.saved_step = self.model.num_timesteps
            if self.verbose:
                print(f"Saved a checkpoint at step {self.saved_step} in {self.folder.root}", flush=True)

    def _describe_run(self) -> dict[str, Any]:
        return {}
