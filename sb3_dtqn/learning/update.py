"""The one TD update, for stock DQN under the loss callback and for DTQN, plain or compiled."""

from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.learning.td import LOSSES, hl_gauss, td_targets
from sb3_dtqn.nets.history import MASK
from sb3_dtqn.replay.windows import WindowSamples

Batch = ReplayBufferSamples | WindowSamples


def td_losses(
    policy: DQNPolicy, batch: Batch, gamma: float, loss: str, double_q: bool, bf16: bool, terminal_value: float = 0.0
) -> tuple[th.Tensor, th.Tensor]:
    """Each sample's loss and absolute TD error, both (batch,). It holds every forward pass, so it gets compiled."""
    q_net: Any = policy.q_net
    with th.autocast(batch.actions.device.type, th.bfloat16, enabled=bf16, cache_enabled=False):
        with th.no_grad():
            next_q = _next_values(policy.q_net_target, batch)
            selector_q = _next_values(q_net, batch) if double_q else None
            discounts = gamma if batch.discounts is None else batch.discounts
            targets = td_targets(batch.rewards, batch.dones, discounts, next_q, selector_q, terminal_value)
        # Only a window's samples have a steps axis, and only a histogram has more than one bin.
        whole = loss == "hl_gauss" or isinstance(batch, WindowSamples)
        outputs = q_net.outputs(batch.observations) if whole else q_net(batch.observations).float()[..., None]
        taken = outputs.take_along_dim(batch.actions.long()[..., None], dim=-2).squeeze(-2)  # (batch, [steps,] bins)
    if loss == "hl_gauss":
        losses, errors = hl_gauss(taken, targets, q_net.bin_edges), q_net.values(taken.detach()) - targets.squeeze(-1)
    else:
        errors = (taken - targets).squeeze(-1)
        losses = LOSSES[loss](errors)
    errors = errors.detach().abs()
    if isinstance(batch, WindowSamples):
        valid = batch.observations[MASK] > 0
        losses, errors = (th.where(valid, values, 0).sum(dim=1) / valid.sum(dim=1) for values in (losses, errors))
    return losses, errors


def _next_values(network: Any, batch: Batch) -> th.Tensor:
    """The Q-values of each transition's next state: (batch, [steps,] actions)."""
    if not isinstance(batch, WindowSamples):
        return network(batch.next_observations).float()
    both = {key: th.cat([rows, batch.next_observations[key]]) for key, rows in batch.observations.items()}
    end_to_end = th.cat(network.values(network.outputs(both)).chunk(2), dim=1)  # (batch, 2 * steps, actions)
    return end_to_end.take_along_dim(batch.next_positions, dim=1)


def td_update(
    policy: DQNPolicy,
    batch: Batch,
    *,
    gamma: float,
    loss: str,
    max_grad_norm: float,
    double_q: bool = False,
    terminal_value: float = 0.0,
    bf16: bool = False,
    weights: th.Tensor | None = None,
    losses_of: Callable[..., tuple[th.Tensor, th.Tensor]] = td_losses,
) -> tuple[th.Tensor, th.Tensor]:
    """One gradient step. If the loss or gradient isn't finite, the weights stay as they are.

    :return: the loss (NaN if the step was skipped) and the absolute TD errors, both left on the device
    """
    losses, errors = losses_of(policy, batch, gamma, loss, double_q, bf16, terminal_value)
    mean = (losses if weights is None else weights * losses).mean()
    policy.optimizer.zero_grad()
    mean.backward()
    finite = _step_if_finite(policy.optimizer, mean.detach(), max_grad_norm)
    return th.where(finite, mean.detach(), th.nan), errors


def _step_if_finite(optimizer: th.optim.Optimizer, loss: th.Tensor, max_grad_norm: float) -> th.Tensor:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    norm = th.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], foreach=True)
    finite = (norm + loss).isfinite()
    if all(group.get("fused") for group in optimizer.param_groups):
        # The hooks that GradScaler uses: the fused kernel clips and skips by itself, so a GPU needn't be waited for.
        vars(optimizer).update(grad_scale=((norm + 1e-6) / max_grad_norm).clamp(min=1), found_inf=(~finite).float())
        try:
            optimizer.step()
        finally:
            del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
    elif finite:
        th.nn.utils.clip_grads_with_norm_(parameters, max_grad_norm, norm)
        optimizer.step()
    return finite
