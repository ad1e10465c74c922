"""SB3's DQN with a ``train`` whose loss can change."""

from math import isfinite
from statistics import fmean
from typing import Any

import torch as th
from stable_baselines3 import DQN

from sb3_dtqn.learning.loss_switch import LossSwitch
from sb3_dtqn.learning.update import td_update

GPU_READ_INTERVAL = 16  # updates; reading a loss makes the CPU wait for the GPU


class SwitchableDQN(DQN):
    """The base of ``DTQN``, and the class that ``LossSwitchCallback`` lends a stock DQN while it trains.

    It needs no constructor, and adds only plain attributes to a saved model.
    """

    loss = "huber"  # used while there is no switch
    loss_switch: LossSwitch | None = None
    loss_switches: tuple[dict[str, Any], ...] = ()  # the step, new loss and reason of each switch so far
    _unread: tuple[th.Tensor, ...] = ()  # losses still on the device

    @property
    def loss_in_use(self) -> str:
        return self.loss if self.loss_switch is None else self.loss_switch.loss

    @property
    def _read_interval(self) -> int:
        return 1 if self.device.type == "cpu" else GPU_READ_INTERVAL

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        losses = []
        for _ in range(gradient_steps):
            self._unread += (self._gradient_step(batch_size),)
            if len(self._unread) >= self._read_interval:
                losses += self._read_results()
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss_is_mse", int(self.loss_in_use == "mse"))
        if losses:
            self.logger.record("train/loss", fmean(losses))

    def _gradient_step(self, batch_size: int) -> th.Tensor:
        assert self.replay_buffer is not None
        batch = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
        loss, _ = td_update(
            self.policy, batch, gamma=self.gamma, loss=self.loss_in_use, max_grad_norm=self.max_grad_norm
        )
        return loss

    def _catch_up(self) -> None:
        """Reads a GPU's last few results now, which raises if one of them isn't finite."""
        if self._unread:
            self._read_results()

    def _read_results(self) -> list[float]:
        """Fetches the waiting losses and shows them to the rule. Returns the finite ones."""
        losses, self._unread = th.stack(self._unread).tolist(), ()
        for loss in losses:
            if self.loss_switch is not None and (reason := self.loss_switch.observe(loss)):
                self._log_switch(reason)
                break  # the rest were measured with the old loss
            if not isfinite(loss):
                raise ValueError(
                    f"The {self.loss_in_use} loss or its gradient is not finite at step {self.num_timesteps}, "
                    "so the update was skipped. Look for NaN or infinite rewards and observations, "
                    "clip the rewards, or lower the learning rate."
                )
        return [loss for loss in losses if isfinite(loss)]

    def _log_switch(self, reason: str) -> None:
        self.loss_switches = (
            *self.loss_switches,
            {"step": self.num_timesteps, "loss": self.loss_in_use, "reason": reason},
        )
        message = f"Switched to {self.loss_in_use} at step {self.num_timesteps}: {reason}"
        self.logger.record("train/loss_switch", message, exclude=("stdout", "log"))
        self.logger.info(message)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_unread"]
