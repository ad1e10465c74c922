"""The gradient update. ``DTQN`` uses it with or without history, and ``LossSwitchCallback`` lends it to stock DQN."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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
from sb3_dtqn.envs.masks import MASK_KEYS
from sb3_dtqn.learning.batch import Batch, make_batch
from sb3_dtqn.learning.choice_td import choice_gaps, choice_loss, choice_targets
from sb3_dtqn.learning.host import codes_checked, cut_padding, pieces, rows_of, takes_cut_lists
from sb3_dtqn.learning.legality import Legality
from sb3_dtqn.learning.loss_switch import LossSwitch
from sb3_dtqn.learning.metrics import Metrics
from sb3_dtqn.learning.objectives import SWITCHABLE, Objective, make_objective
from sb3_dtqn.learning.settings import DTQNSettings
from sb3_dtqn.learning.td import Loss, joined, step_values, td_loss, td_targets
from sb3_dtqn.nets.choices import ChoiceNetwork
from sb3_dtqn.nets.policies import HistoryPolicy
from sb3_dtqn.replay.trajectories import Returns, Trajectories
from sb3_dtqn.sb3.models import begin_updates, count_as_made
from sb3_dtqn.sb3.torch import clear_gradients, clipped_step, has_native_bf16, one_thread
from sb3_dtqn.spaces import is_shiftable, parts_of

GPU_READ_INTERVAL = 16  # updates; reading a result makes the CPU wait for the GPU
_PRIORITY_FLOOR = 1e-6  # so that a transition with no error can still be drawn
_COMPILED_ROWS = 16  # lists are cut to a multiple of this, since each length is compiled anew
_ERROR_RATE = 0.05
_LEAST_ERROR = 0.05  # the floor on the TD error that scales a ChoiceNetwork's loss, as a share of a typical reward
_THREADED_PARAMETERS = 2_000_000
_BF16_PARAMETERS = 250_000  # a smaller network spends more on converting to bfloat16 than it gains

Sample = Callable[[], tuple[Trajectories, Returns]]


@cache
def _compiled(function: Callable[..., Any], cuda_graphs: bool) -> Callable[..., Any]:
    # Functions are compiled, not the modules, so the parameter names in a saved model don't change.
    return th.compile(function, mode="reduce-overhead" if cuda_graphs else None, dynamic=False)


class _Result(NamedTuple):
    """The results of one update. Its tensors are still on the device."""

    td_errors: th.Tensor  # (batch,)
    gaps: th.Tensor  # (batch,)
    metrics: dict[str, th.Tensor]
    indices: np.ndarray | None  # the samples' indices, if the buffer is a SequentialReplayBuffer
    returns: Returns
    objective: Objective


class Learner:
    """Trains a policy's Q-network on trajectories. With the default settings, its update is stock DQN's."""

    def __init__(self, settings: DTQNSettings, policy: DQNPolicy) -> None:
        self.settings, self.policy, self.device = settings, policy, policy.device
        self.choices = Choices(policy.action_space)
        self.windows = isinstance(policy, HistoryPolicy)
        self.takes_images = is_shiftable(policy.observation_space)
        self.cuts_lists = takes_cut_lists(policy) and not settings.compile
        self.sees_masks = not parts_of(policy.observation_space).keys().isdisjoint(MASK_KEYS)
        self.n_parameters = sum(parameter.numel() for parameter in policy.q_net.parameters())
        self.bf16_pays = self.n_parameters >= _BF16_PARAMETERS and has_native_bf16(self.device)
        self.own_objective = make_objective(settings.loss, settings.value_range, settings.n_bins)
        self.switch = LossSwitch() if settings.loss == "auto" else None
        self.switches: list[dict[str, Any]] = []  # the step, the new loss and the reason for each switch so far
        self.usual_error = 0.0  # a running mean of the TD errors
        self.legality: Legality | None = None  # made at the first update, if predict may need it
        self.metrics = Metrics()
        self.unread: list[_Result] = []
        self.losses: list[float] = []

    def get_state(self) -> dict[str, Any]:
        weights = {} if self.legality is None else self.legality.state_dict()
        return {
            "loss_switch": self.switch,
            "loss_switches": self.switches,
            "usual_error": self.usual_error,
            "legality_weights": {name: tensor.numpy(force=True) for name, tensor in weights.items()},
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.switch, self.switches = state["loss_switch"] or self.switch, list(state["loss_switches"])
        self.usual_error = state["usual_error"]
        self.load_legality({name: th.from_numpy(array) for name, array in state["legality_weights"].items()})

    def load_legality(self, weights: dict[str, th.Tensor]) -> None:
        if weights:
            self.legality = Legality(self.policy)
            self.legality.load_state_dict(weights)

    @property
    def can_switch_loss(self) -> bool:
        """Huber and MSE share a head, so one can take over from the other."""
        return self.own_objective in SWITCHABLE.values()

    @property
    def loss(self) -> str | Objective:
        return self.settings.loss if self.switch is None else self.switch.loss

    @property
    def objective(self) -> Objective:
        return self.own_objective if self.switch is None else SWITCHABLE[self.switch.loss]

    @property
    def read_interval(self) -> int:
        return 1 if self.device.type == "cpu" else GPU_READ_INTERVAL

    def threads(self) -> AbstractContextManager[None]:
        """Limits a small network to one thread. More wouldn't be faster, and results would depend on their number."""
        return one_thread() if self.n_parameters < _THREADED_PARAMETERS else nullcontext()

    def precision(self) -> th.autocast:
        bf16 = self.bf16_pays if self.settings.bf16 == "auto" else bool(self.settings.bf16)
        return th.autocast(self.device.type, th.bfloat16, enabled=bf16, cache_enabled=False)

    def train(self, model: DQN, sample: Sample, gradient_steps: int, learning_rate: float | None = None) -> None:
        """Replaces ``DQN.train``: makes the updates, and writes their results to the model's log and replay buffer."""
        begin_updates(model, learning_rate)
        for _ in range(gradient_steps):
            trajectories, returns = sample()
            trajectories = cut_padding(self.policy, trajectories, _COMPILED_ROWS if self.settings.compile else 1)
            batches = self._batches(trajectories, returns)
            with codes_checked(self.policy, trajectories):
                loss, grad_norm = self.update(*batches)
                td_errors, metrics = self.metrics.measure(self.policy.q_net, batches, loss, self.objective.bounds)
            self._learn_legality(batches[0])
            metrics["grad_norm"] = grad_norm
            gaps = loss.gaps[:, -1].sum(dim=-1)  # only the drawn steps', which are last in their windows
            self.unread.append(_Result(td_errors, gaps, metrics, trajectories.indices, returns, self.objective))
            if len(self.unread) >= self.read_interval:
                self.read_results(model)
        count_as_made(model, gradient_steps)
        model.logger.record("train/loss_is_mse", int(self.loss == "mse"))
        if self.losses:
            model.logger.record("train/loss", fmean(self.losses))
            self.losses.clear()

    def _batches(self, trajectories: Trajectories, returns: Returns) -> list[Batch]:
        """Moves one batch to the device, split into pieces if its lists are too long for one pass."""
        shift = self.settings.random_shift if self.takes_images else None
        parts = pieces(self.policy, len(returns.rewards), trajectories.observations, trajectories.next_observations)
        cut = [(trajectories, returns)]
        if len(parts) > 1:
            cut = [(rows_of(trajectories, rows), rows_of(returns, rows)) for rows in parts]
        return [make_batch(drawn, sums, self.choices, self.device, shift, self.windows) for drawn, sums in cut]

    def update(self, *batches: Batch) -> tuple[Loss, th.Tensor]:
        """One gradient step, in which nothing waits for a GPU. It returns the loss, and the gradient's norm.

        :param batches: the pieces of one batch. Only one piece's activations are in memory at a time.
        """
        if self.settings.compile and self.device.type == "cuda":
            th.compiler.cudagraph_mark_step_begin()
        clear_gradients(self.policy.optimizer)
        n_samples, losses = sum(len(batch.rewards) for batch in batches), []
        for batch in batches:
            with self.precision():
                loss = self._choice_loss(batch) if isinstance(self.policy.q_net, ChoiceNetwork) else self._loss(batch)
            total = loss.total if len(batches) == 1 else loss.total * len(batch.rewards) / n_samples
            total.backward()
            losses.append(loss._replace(total=total.detach()))
        loss = joined(losses)
        return loss, clipped_step(self.policy.optimizer, loss.total, self.settings.max_grad_norm)

    def _loss(self, batch: Batch) -> Loss:
        settings, policy = self.settings, self.policy
        endings = settings.terminal_value, settings.lost_life_value
        targets = self._fast(td_targets)(policy, batch, settings.double_q, *endings)
        gap_values = None
        if (settings.gap_weight or batch.options is not None) and not settings.online_gap:
            gap_values = self._fast(step_values)(policy.q_net_target, batch)
        return self._fast(td_loss)(policy.q_net, batch, targets, self.objective, settings.gap_weight, gap_values)

    def _choice_loss(self, batch: Batch) -> Loss:
        settings, policy = self.settings, self.policy
        network: Any = policy.q_net
        endings = settings.terminal_value, settings.lost_life_value
        targets = self._fast(choice_targets)(policy, batch, settings.double_q, *endings)
        gaps = None
        if settings.gap_weight and not settings.online_gap:
            gaps = self._fast(choice_gaps)(policy.q_net_target, batch)
        unit = targets.new_full((), max(self.usual_error or 1, _LEAST_ERROR))
        loss = self._fast(choice_loss)(network, batch, targets, self.objective, settings.gap_weight, unit, gaps)
        if loss.evidence is not None:
            is_new = th.ones_like(targets[:, 0], dtype=th.bool) if batch.is_new is None else batch.is_new
            network.weigh(loss.evidence, is_new)
        return loss

    def _learn_legality(self, batch: Batch) -> None:
        if batch.masks is not None and not self.sees_masks:
            self.legality = self.legality or Legality(self.policy)
            if self.legality.is_due(self.metrics.updates):
                self.legality.update(batch)

    def read_results(self, model: Any) -> None:
        """Reads the pending results from the device into the log and replay. It raises if an update has diverged."""
        settings, unread, self.unread = self.settings, self.unread, []
        for td_errors, gaps, metrics, indices, returns, objective in unread:
            errors = td_errors.numpy(force=True)
            if indices is not None and np.isfinite(errors).all():
                self.usual_error += _ERROR_RATE * (float(errors.mean()) - self.usual_error)
                model.replay_buffer.set_gaps(indices, gaps.numpy(force=True))
                if settings.prioritized_replay:
                    model.replay_buffer.set_priorities(indices, (errors + _PRIORITY_FLOOR) ** settings.priority_alpha)
            if objective is self.objective:  # skip results from before a switch of loss
                numbers = {name: metric.item() for name, metric in metrics.items()}
                self._log(model, **numbers)
                clipped = numbers["clipped_targets"]
                self.metrics.watch_clipping(clipped, returns, objective, settings.terminal_value, settings.gap_weight)

    def _fast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _compiled(function, self.device.type == "cuda") if self.settings.compile else function

    def _log(self, model: DQN, loss: float, **metrics: float) -> None:
        """Logs an update's metrics, and shows its loss to the rule that switches losses."""
        if isfinite(loss + metrics["grad_norm"]):
            self.losses.append(loss)
            for name, value in metrics.items():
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
