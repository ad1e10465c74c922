"""The one learner: for ``DTQN``, with history or without, and for stock DQN under the loss callback."""

from collections.abc import Callable
from functools import cache
from math import isfinite
from statistics import fmean
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import DQN

from sb3_dtqn.checks import DivergenceError
from sb3_dtqn.compat.rollouts import WholeSteps
from sb3_dtqn.compat.torch import clipped_step
from sb3_dtqn.learning.feed import make_batch, sample_transitions
from sb3_dtqn.learning.loss_switch import LossSwitch
from sb3_dtqn.learning.objectives import SWITCHABLE, Objective, make_objective
from sb3_dtqn.learning.reward_scale import RewardScale
from sb3_dtqn.learning.td import action_gaps, step_outputs, step_values, taken, td_targets
from sb3_dtqn.learning.vitals import Vitals
from sb3_dtqn.replay.trajectories import Trajectories, n_step_returns

GPU_READ_INTERVAL = 16  # updates; reading a result makes the CPU wait for the GPU
_PRIORITY_FLOOR = 1e-6  # so that a transition with no error can still be drawn


@cache
def _compiled(function: Callable[..., th.Tensor], cuda_graphs: bool) -> Callable[..., th.Tensor]:
    # Functions are compiled, not the modules, so the parameter names in a saved model don't change.
    return th.compile(function, mode="reduce-overhead" if cuda_graphs else None, dynamic=False)


class Progress:
    """What the learner keeps between updates. None of it is saved."""

    def __init__(self) -> None:
        self.unread: list[Callable[[], None]] = []  # each fetches one update's results from the device
        self.losses: list[float] = []  # fetched, and not yet logged
        self.vitals = Vitals()


class Learner(DQN, WholeSteps):
    """The base of ``DTQN``, and the class that ``LossSwitchCallback`` lends a stock DQN while it trains.

    It needs no constructor, and adds only plain attributes to a saved model. Its defaults are stock DQN's update.
    """

    loss: str | Objective = "huber"  # used while there is no switch
    loss_switch: LossSwitch | None = None
    loss_switches: tuple[dict[str, Any], ...] = ()  # the step, new loss and reason of each switch so far
    double_q, terminal_value, priority_alpha, compile = False, 0.0, 0.5, False
    lost_life_value: float | None = None
    gap_weight, online_gap = 0.0, False
    scale: RewardScale | None = None  # if the objective scales rewards
    _uses_bf16, _has_history = False, False
    _image_shift: int | None = None
    _progress: Progress

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        if "_progress" not in vars(self):
            self._progress = Progress()
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        for _ in range(gradient_steps):
            self._update(batch_size)
            if len(self._progress.unread) >= self._read_interval:
                self.catch_up()
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss_is_mse", int(self.loss_in_use == "mse"))
        if self._progress.losses:
            self.logger.record("train/loss", fmean(self._progress.losses))
            self._progress.losses.clear()

    def _update(self, batch_size: int) -> None:
        """One update: sample, returns, targets, loss, step, priorities. Nothing in it waits for a GPU."""
        objective, vitals = self.objective, self._progress.vitals
        trajectories, gamma = self._sample(batch_size)  # DTQN's draws by priority, if it is asked to
        returns = n_step_returns(trajectories, gamma, self.reward_scale)
        batch = make_batch(trajectories, returns, self.device, self._image_shift, self._has_history)
        endings = self.terminal_value, self.lost_life_value

        if self.compile and self.device.type == "cuda":
            th.compiler.cudagraph_mark_step_begin()
        with self._precision():
            targets = self._fast(td_targets)(self.policy, batch, self.double_q, *endings)  # (batch, steps)
            if self.gap_weight and not self.online_gap:
                gaps = action_gaps(self._fast(step_values)(self.q_net_target, batch), self.q_net, batch)
            every_output = self._fast(step_outputs)(self.q_net, batch, objective.n_outputs)
        if self.gap_weight:
            if self.online_gap:
                gaps = action_gaps(objective.values(every_output.detach()), self.q_net, batch)
            targets = targets - self.gap_weight * gaps
        outputs = taken(every_output, self.q_net, batch)  # (batch, steps, n_outputs)
        losses = batch.mean_over_steps(objective.losses(outputs, targets))  # (batch,)
        loss = (losses if batch.weights is None else batch.weights * losses).mean()
        grad_norm = clipped_step(self.policy.optimizer, loss, self.max_grad_norm)

        values = objective.values(outputs.detach())
        td_errors = batch.mean_over_steps((values - targets).abs())  # (batch,)
        signs = {"loss": loss.detach(), "grad_norm": grad_norm, "td_error": td_errors.mean()}
        signs |= vitals.measure(self.q_net, batch, values, targets, objective.bounds)
        indices, loss_used = trajectories.indices, self.loss_in_use

        def finish() -> None:  # at once on a CPU; on a GPU a few updates later, when the results are there
            if indices is not None and np.isfinite(errors := td_errors.numpy(force=True)).all():
                self.replay_buffer.set_priorities(indices, (errors + _PRIORITY_FLOOR) ** self.priority_alpha)  # type: ignore[union-attr]
            if loss_used == self.loss_in_use:  # or the rule has switched since
                numbers = {name: sign.item() for name, sign in signs.items()}
                self._observe(**numbers)
                clipped = numbers["clipped_targets"]
                vitals.watch_clipping(clipped, returns, objective, self.terminal_value, self.gap_weight)

        self._progress.unread.append(finish)

    def catch_up(self) -> None:
        """Reads the results that are still on the device, which raises if one of them isn't finite."""
        if "_progress" in vars(self):
            unread, self._progress.unread = self._progress.unread, []
            for read in unread:
                read()

    @property
    def loss_in_use(self) -> str | Objective:
        return self.loss if self.loss_switch is None else self.loss_switch.loss

    @property
    def objective(self) -> Objective:
        return self._own_objective() if self.loss_switch is None else SWITCHABLE[self.loss_switch.loss]

    @property
    def reward_scale(self) -> float:
        """The reward that a Q-value of 1 stands for."""
        return 1.0 if self.scale is None else self.scale.unit

    @property
    def _read_interval(self) -> int:
        return 1 if self.device.type == "cpu" else GPU_READ_INTERVAL

    def _own_objective(self) -> Objective:
        return make_objective(self.loss)

    def _sample(self, batch_size: int) -> tuple[Trajectories, float | np.ndarray]:
        """Trajectories, and the discount of each of their steps."""
        assert self.replay_buffer is not None
        return sample_transitions(self.replay_buffer, batch_size, self._vec_normalize_env, self.gamma)

    def _precision(self) -> th.autocast:
        return th.autocast(self.device.type, th.bfloat16, enabled=self._uses_bf16, cache_enabled=False)

    def _fast(self, function: Callable[..., th.Tensor]) -> Callable[..., th.Tensor]:
        return _compiled(function, self.device.type == "cuda") if self.compile else function

    def _observe(self, loss: float, **signs: float) -> None:
        """Logs an update's vital signs, and shows its loss to the rule."""
        if isfinite(loss + signs["grad_norm"]):
            self._progress.losses.append(loss)
            for name, value in signs.items():
                self.logger.record_mean(f"train/{name}", value)
        else:
            loss = np.nan
        if self.loss_switch is not None and (reason := self.loss_switch.observe(loss)):
            switch = {"step": self.num_timesteps, "loss": self.loss_in_use, "reason": reason}
            self.loss_switches = (*self.loss_switches, switch)  # a loaded model's is a list
            message = f"Switched to {self.loss_in_use} at step {self.num_timesteps}: {reason}"
            self.logger.record("train/loss_switch", message, exclude=("stdout", "log"))
            self.logger.info(message)
        elif not isfinite(loss):
            raise DivergenceError(
                f"The {self.loss_in_use} loss or its gradient is not finite at step {self.num_timesteps}, "
                "so the update was skipped. Look for NaN or infinite rewards and observations, "
                "clip the rewards, or lower the learning rate."
            )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_progress"]
