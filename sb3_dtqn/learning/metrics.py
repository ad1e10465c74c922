"""Figures that say whether an agent is learning. They are measured outside the loss, and change nothing."""

import warnings
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_dtqn.learning.batch import Batch
from sb3_dtqn.learning.objectives import Objective
from sb3_dtqn.learning.td import Loss
from sb3_dtqn.replay.trajectories import Returns

_ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh)
_DORMANT = 0.025  # a unit is dormant below this share of its layer's mean activity (Sokar et al., arXiv 2302.12902)
_DORMANT_INTERVAL = 200  # updates; counting dormant units takes an extra forward pass
# An update with clipped targets adds a strike, any other removes _FORGIVEN of one, and _PATIENCE strikes bring a
# warning. So it comes once more than about one update in twenty keeps clipping.
_PATIENCE, _FORGIVEN = 20, 0.05


@th.no_grad()
def dormant_share(network: nn.Module, observations: Any) -> th.Tensor | None:
    """The share of hidden units that are nearly inactive on these observations, or None if there are no such layers."""
    dormant = []

    def note(_: nn.Module, inputs: Any, outputs: th.Tensor) -> None:
        units = outputs.movedim(1, -1) if outputs.ndim == 4 else outputs  # a convolution's units are its channels
        activity = units.abs().flatten(0, -2).float().mean(dim=0)
        dormant.append(activity <= _DORMANT * activity.mean())

    modes = {module: module.training for module in network.modules()}
    hooks = [module.register_forward_hook(note) for module in modes if isinstance(module, _ACTIVATIONS)]
    try:
        network.eval()(observations)  # in eval mode, so that batch statistics and the random generator don't change
    finally:
        for hook in hooks:
            hook.remove()
        for module, mode in modes.items():
            module.training = mode
    return th.cat(dormant).float().mean() if dormant else None


class Metrics:
    def __init__(self) -> None:
        self.updates = 0
        self.dormant: th.Tensor | None = None
        self.strikes, self.low, self.high, self.warned = 0.0, np.inf, -np.inf, False

    def measure(
        self, network: nn.Module, batches: list[Batch], loss: Loss, bounds: tuple[float, float]
    ) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        """Each sample's error (batch,), and the update's metrics by name. All are left on the device."""
        batch = batches[0]
        if self.updates % _DORMANT_INTERVAL == 0:
            self.dormant = dormant_share(network, batch.observations)
        self.updates += 1
        values = loss.values.gather(-1, th.cat([each.columns for each in batches]))
        clipped = (loss.targets < bounds[0]) | (loss.targets > bounds[1])
        by_sample = batch.mean_over_steps(th.stack([(values - loss.targets).abs(), values, clipped.float()]))
        metrics = dict(zip(("td_error", "q_mean", "clipped_targets"), by_sample.mean(dim=1), strict=True))
        metrics["loss"] = loss.total.detach().clone()  # or the next replay of a CUDA graph would overwrite it
        if self.dormant is not None:
            metrics["dormant_units"] = self.dormant
        return by_sample[0], metrics

    def watch_clipping(
        self, share: float, returns: Returns, objective: Objective, terminal_value: float, gap_weight: float = 0
    ) -> None:
        """Warns, once, when targets keep falling outside the range that the objective can learn."""
        self.strikes = self.strikes + 1 if share else max(self.strikes - _FORGIVEN, 0)
        if self.warned or not share:
            return
        if objective.scales_rewards:  # the range is automatic, so the advice can't be to widen it
            if self.strikes >= _PATIENCE:
                self.warned = True
                warnings.warn(
                    f"Returns keep passing {objective.bounds[1]:,.0f} times the mean reward, which is all that "
                    "value_range='auto' holds, and are clipped. Lower gamma, or give a value_range of your own.",
                    stacklevel=2,
                )
            return
        bounds = objective.bounds
        # The targets understate the range that is needed, since they bootstrap from clipped values. Instead, use the
        # return of repeating one step for ever, which bounds every Q-value. Without a discount, use 1,000 repeats.
        earned = returns.rewards + returns.discounts * returns.dones * terminal_value
        for_ever = earned / np.maximum(1 - returns.discounts * (1 - returns.dones), 1e-3)
        self.low, self.high = min(self.low, bounds[0], for_ever.min()), max(self.high, bounds[1], for_ever.max())
        if self.strikes >= _PATIENCE:
            self.low -= gap_weight / (1 - gap_weight) * (self.high - self.low)  # room for gaps widened by gap_weight
            self.warned, margin = True, 0.1 * (self.high - self.low)
            low = self.low - margin if self.low < bounds[0] else self.low
            high = self.high + margin if self.high > bounds[1] else self.high
            low, high = (float(f"{end:.3g}") for end in (low, high))
            warnings.warn(
                f"Targets keep falling outside value_range=({bounds[0]:g}, {bounds[1]:g}) and are clipped, so the "
                f"agent can't tell the largest returns apart. Try value_range=({low:g}, {high:g}), which holds all "
                "that these rewards can add up to, or scale the rewards down.",
                stacklevel=2,
            )
