"""The one update: for ``DTQN``, with history or without, and for stock DQN under the loss callback."""

from collections.abc import Callable
from functools import cache
from math import isfinite
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.actions import Choices
from sb3_dtqn.checks import DivergenceError
from sb3_dtqn.learning.codes import codes_checked
from sb3_dtqn.learning.feed import Batch, make_batch
from sb3_dtqn.learning.loss_switch import LossSwitch
from sb3_dtqn.learning.objectives import SWITCHABLE, Objective, make_objective
from sb3_dtqn.learning.settings import DTQNSettings
from sb3_dtqn.learning.td import step_outputs, step_values, td_targets, with_gaps
from sb3_dtqn.learning.vitals import Vitals
from sb3_dtqn.nets.policies import HistoryPolicy
from sb3_dtqn.replay.trajectories import Returns, Trajectories, n_step_returns
from sb3_dtqn.sb3.models import begin_updates, count_as_made
from sb3_dtqn.sb3.torch import clipped_step, has_native_bf16
from sb3_dtqn.spaces import is_shiftable

GPU_READ_INTERVAL = 16  # updates; reading a result makes the CPU wait for the GPU
_SHAPE_THE_HEAD = ("loss", "value_range", "n_bins", "dueling", "action_parts", "habit_noise")
_PRIORITY_FLOOR = 1e-6  # so that a transition with no error can still be drawn
_BF16_PARAMETERS = 250_000  # a smaller network spends more on converting to bfloat16 than it gains

Draw = Callable[[], tuple[Trajectories, float | np.ndarray]]  # gives trajectories, and the discount of their steps


@cache
def _compiled(function: Callable[..., th.Tensor], cuda_graphs: bool) -> Callable[..., th.Tensor]:
    # Functions are compiled, not the modules, so the parameter names in a saved model don't change.
    return th.compile(function, mode="reduce-overhead" if cuda_graphs else None, dynamic=False)


class _Result(NamedTuple):
    """Of one update. Its tensors are still on the device."""

    td_errors: th.Tensor  # (batch,)
    signs: dict[str, th.Tensor]
    indices: np.ndarray | None
    returns: Returns
    objective: Objective


class Update:
    """Trains a policy's Q-network on trajectories. With the default settings, it is stock DQN's update."""

    def __init__(self, settings: DTQNSettings, policy: DQNPolicy) -> None:
        self.settings, self.policy, self.device = settings, policy, policy.device
        self.choices, self.windows = Choices(policy.action_space), isinstance(policy, HistoryPolicy)
        self.takes_images = is_shiftable(policy.observation_space)
        large = sum(parameter.numel() for parameter in policy.q_net.parameters()) >= _BF16_PARAMETERS
        self.bf16_pays = large and has_native_bf16(self.device)
        self.own_objective = make_objective(settings.loss, settings.value_range, settings.n_bins)
        self.switch = LossSwitch() if settings.loss == "auto" else None
        self.switches: list[dict[str, Any]] = []  # the step, new loss and reason of each so far
        self.vitals, self.unread, self.losses = Vitals(), list[_Result](), list[float]()

    def get_state(self) -> dict[str, Any]:
        return {"loss_switch": self.switch, "loss_switches": self.switches}

    def set_state(self, state: dict[str, Any]) -> None:
        self.switch, self.switches = state["loss_switch"] or self.switch, list(state["loss_switches"])

    def follow_assignment(self, name: str, value: Any) -> None:
        """Huber and MSE can take over from each other. All else that shapes the head is fixed once that is built."""
        if name == "loss" and value in ("huber", "mse") and self.own_objective in SWITCHABLE.values():
            self.own_objective = SWITCHABLE[value]
        elif name in _SHAPE_THE_HEAD and value != getattr(self.settings, name):
            raise ValueError(f"{name} can't change once the network is built: make a new model")

    @property
    def loss(self) -> str | Objective:
        return self.settings.loss if self.switch is None else self.switch.loss

    @property
    def objective(self) -> Objective:
        return self.own_objective if self.switch is None else SWITCHABLE[self.switch.loss]

    @property
    def read_interval(self) -> int:
        return 1 if self.device.type == "cpu" else GPU_READ_INTERVAL

    def precision(self) -> th.autocast:
        bf16 = self.bf16_pays if self.settings.bf16 == "auto" else bool(self.settings.bf16)
        return th.autocast(self.device.type, th.bfloat16, enabled=bf16, cache_enabled=False)

    def step(self, batch: Batch) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        """One gradient step, in which nothing waits for a GPU. Gives each sample's error, and the vital signs."""
        settings, policy, objective = self.settings, self.policy, self.objective
        uses_gaps = settings.gap_weight or batch.options is not None
        if settings.compile and self.device.type == "cuda":
            th.compiler.cudagraph_mark_step_begin()
        with self.precision():
            endings = settings.terminal_value, settings.lost_life_value
            targets = self._fast(td_targets)(policy, batch, settings.double_q, *endings)[..., None]
            if uses_gaps and not settings.online_gap:
                judged = self._fast(step_values)(policy.q_net_target, batch)
            every_output = self._fast(step_outputs)(policy.q_net, batch, objective.n_outputs)
        if uses_gaps:
            judged = objective.values(every_output.detach()) if settings.online_gap else judged
            targets = with_gaps(targets, judged, batch, settings.gap_weight)  # (batch, steps, choices)
        outputs = every_output.take_along_dim(batch.columns[..., None], dim=-2)  # (batch, steps, choices, outputs)
        losses = batch.mean_over_steps(objective.losses(outputs, targets))  # (batch,)
        loss = (losses if batch.weights is None else batch.weights * losses).mean()
        grad_norm = clipped_step(policy.optimizer, loss, settings.max_grad_norm)

        values = objective.values(outputs.detach())
        td_errors = batch.mean_over_steps((values - targets).abs())
        signs = {"loss": loss.detach(), "grad_norm": grad_norm, "td_error": td_errors.mean()}
        return td_errors, signs | self.vitals.measure(policy.q_net, batch, values, targets, objective.bounds)

    def train(self, model: DQN, draw: Draw, gradient_steps: int, reward_unit: float = 1.0) -> None:
        """What ``DQN.train`` does: so many steps, with their results in the model's log and replay buffer."""
        begin_updates(model)
        for _ in range(gradient_steps):
            drawn, gamma = draw()
            returns = n_step_returns(drawn, gamma, reward_unit)
            shift = self.settings.random_shift if self.takes_images else None
            batch = make_batch(drawn, returns, self.choices, self.device, shift, self.windows)
            with codes_checked(self.policy, drawn):
                self.unread.append(_Result(*self.step(batch), drawn.indices, returns, self.objective))
            if len(self.unread) >= self.read_interval:
                self.catch_up(model)
        count_as_made(model, gradient_steps)
        model.logger.record("train/loss_is_mse", int(self.loss == "mse"))
        if self.losses:
            model.logger.record("train/loss", fmean(self.losses))
            self.losses.clear()

    def catch_up(self, model: Any) -> None:
        """Reads the results that are still on the device, which raises if one of them isn't finite."""
        settings, unread, self.unread = self.settings, self.unread, []
        for td_errors, signs, indices, returns, objective in unread:
            if indices is not None and np.isfinite(errors := td_errors.numpy(force=True)).all():
                model.replay_buffer.set_priorities(indices, (errors + _PRIORITY_FLOOR) ** settings.priority_alpha)
            if objective is self.objective:  # or the rule has switched since
                numbers = {name: sign.item() for name, sign in signs.items()}
                self._observe(model, **numbers)
                clipped = numbers["clipped_targets"]
                self.vitals.watch_clipping(clipped, returns, objective, settings.terminal_value, settings.gap_weight)

    def _fast(self, function: Callable[..., th.Tensor]) -> Callable[..., th.Tensor]:
        return _compiled(function, self.device.type == "cuda") if self.settings.compile else function

    def _observe(self, model: DQN, loss: float, **signs: float) -> None:
        """Logs an update's vital signs, and shows its loss to the rule."""
        if isfinite(loss + signs["grad_norm"]):
            self.losses.append(loss)
            for name, value in signs.items():
                model.logger.record_mean(f"train/{name}", value)
        else:
            loss = np.nan
        if self.switch is not None and (reason := self.switch.observe(loss)):
            self.switches.append({"step": model.num_timesteps, "loss": self.loss, "reason": reason})
            message = f"Switched to {self.loss} at step {model.num_timesteps}: {reason}"
            model.logger.record("train/loss_switch", message, exclude=("stdout", "log"))
            model.logger.info(message)
        elif not isfinite(loss):
            raise DivergenceError(
                f"The {self.loss} loss or its gradient is not finite at step {model.num_timesteps}, "
                "so the update was skipped. Look for NaN or infinite rewards and observations, "
                "clip the rewards, or lower the learning rate."
            )
