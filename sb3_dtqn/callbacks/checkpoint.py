"""Checkpoints during training, and on Ctrl-C, SIGTERM or SIGHUP."""

import signal
import threading
from pathlib import Path
from types import FrameType
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_dtqn.checkpoints.folder import CheckpointFolder
from sb3_dtqn.checkpoints.state import last_saved, save_checkpoint
from sb3_dtqn.checks import check_count, check_number
from sb3_dtqn.files import drop_dead_output
from sb3_dtqn.sb3.rollouts import finish_step, running_learn

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class ResumableCheckpointCallback(BaseCallback):
    """Saves all that ``load_checkpoint`` needs to carry on: model, replay buffer and random generators.

    It also saves when training ends, and before Ctrl-C, SIGTERM or SIGHUP takes effect.
    A second Ctrl-C acts at once. An on-policy model, such as PPO, is saved between its rollouts.

    :param save_freq: steps between checkpoints, summed over all environments
    :param save_path: the folder, which only one run can use
    :param keep: how many checkpoints to keep
    """

    model: Any

    def __init__(self, save_freq: int, save_path: str | Path, keep: int = 3, verbose: int = 0) -> None:
        check_count("save_freq", save_freq)
        check_count("keep", keep)
        check_number("verbose", verbose or 0)
        super().__init__(verbose)
        self.save_freq, self.folder, self.keep = save_freq, CheckpointFolder(save_path), keep
        self.their_handlers: dict[int, Any] = {}
        self.signal: int | None = None  # received, and waiting for a checkpoint
        self.learning: FrameType | None = None  # the call of `learn` that the handlers serve

    def _init_callback(self) -> None:
        self.lock = self.folder.lock()
        if self.folder.steps() and last_saved(self.model, self.folder) is None:
            self.lock.release()
            raise ValueError(
                f"{self.folder.root} already holds checkpoints. To carry on from them, use load_checkpoint and "
                "learn(..., reset_num_timesteps=False); to start again, choose another save_path"
            )
        self.saved_step, self.signal, self.in_rollout = self.model.num_timesteps, None, False

    def _on_training_start(self) -> None:
        self._restore_handlers()
        self.learning = running_learn(self.model)
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self.their_handlers[number] = signal.signal(number, self._postpone)

    def _postpone(self, number: int, frame: FrameType | None) -> None:
        # Only a repeated Ctrl-C skips the checkpoint: one hang-up or shutdown often sends SIGHUP or SIGTERM repeatedly.
        insists = self.signal is not None and number == signal.SIGINT
        # If an exception has ended training, this handler is still installed, and must pass the signal on.
        if insists or running_learn(self.model) is not self.learning:
            self._restore_handlers()
            signal.raise_signal(number)
        else:
            self.signal = self.signal or number
            drop_dead_output()

    def _restore_handlers(self) -> None:
        while self.their_handlers:
            signal.signal(*self.their_handlers.popitem())

    def _on_rollout_start(self) -> None:
        # Only here do the counters, the buffer and the weights all describe the same step.
        if self.signal is not None or self.model.num_timesteps // self.save_freq > self.saved_step // self.save_freq:
            self._save()
            self._deliver_signal()
        self.in_rollout = True

    def _on_step(self) -> bool:
        # The signal may since have killed the process that reads our output, and SB3 is about to print.
        if self.signal is not None:
            drop_dead_output()
        return True

    def _on_rollout_end(self) -> None:
        self.in_rollout = False

    def _on_training_end(self) -> None:
        if self.lock.is_locked:  # the zoo calls this twice
            if self.in_rollout and isinstance(self.model, OffPolicyAlgorithm):  # a callback stopped it mid-step
                finish_step(self.model, self.locals)
            self._save()
            self._restore_handlers()
            self.learning = None
            self.lock.release()
            self._deliver_signal()

    def _deliver_signal(self) -> None:
        if self.signal is not None:
            self._restore_handlers()
            number, self.signal = self.signal, None
            signal.raise_signal(number)

    def _save(self) -> None:
        # A run resumed from an earlier checkpoint may reach the step of a final model that was kept. That one is not
        # overwritten.
        if self.model.num_timesteps > self.saved_step and not self.folder.is_kept(self.model.num_timesteps):
            if learner := getattr(self.model, "learner", None):
                learner.read_results(self.model)
            save_checkpoint(self.model, self.folder, self.keep, self._describe_run())
            self.saved_step = self.model.num_timesteps
            if self.verbose:
                print(f"Saved a checkpoint at step {self.saved_step} in {self.folder.root}", flush=True)

    def _describe_run(self) -> dict[str, Any]:
        return {}
