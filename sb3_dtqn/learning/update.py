"""The one TD update, for stock DQN under the loss callback and for DTQN, plain or compiled."""

from collections.abc import Callable

import torch as th
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.learning.td import LOSSES, hl_gauss, td_targets
from sb3_dtqn.nets.q_network import QHeadNetwork


def td_losses(
    policy: DQNPolicy, batch: ReplayBufferSamples, gamma: float, loss: str, double_q: bool, bf16: bool
) -> tuple[th.Tensor, th.Tensor]:
    """Each transition's loss and TD error, both (batch,). It holds every forward pass, so it is what gets compiled."""
    q_net, actions = policy.q_net, batch.actions.long()
    with th.autocast(actions.device.type, th.bfloat16, enabled=bf16, cache_enabled=False):
        with th.no_grad():
            next_q = policy.q_net_target(batch.next_observations).float()
            selector_q = q_net(batch.next_observations) if double_q else None
            discounts = gamma if batch.discounts is None else batch.discounts
            targets = td_targets(batch.rewards, batch.dones, discounts, next_q, selector_q)
        if loss == "hl_gauss":
            assert isinstance(q_net, QHeadNetwork)
            logits = q_net.outputs(batch.observations).take_along_dim(actions[..., None], dim=1).squeeze(1)
            return hl_gauss(logits, targets, q_net.bin_edges), q_net.values(logits.detach()) - targets.squeeze(1)
        errors = (q_net(batch.observations).float().gather(1, actions) - targets).squeeze(1)
        return LOSSES[loss](errors), errors


def td_update(
    policy: DQNPolicy,
    batch: ReplayBufferSamples,
    *,
    gamma: float,
    loss: str,
    max_grad_norm: float,
    double_q: bool = False,
    bf16: bool = False,
    weights: th.Tensor | None = None,
    losses_of: Callable[..., tuple[th.Tensor, th.Tensor]] = td_losses,
) -> tuple[th.Tensor, th.Tensor]:
    """One gradient step. If the loss or gradient isn't finite, the weights stay as they are.

    :return: the loss (NaN if the step was skipped) and the absolute TD errors, both left on the device
    """
    losses, errors = losses_of(policy, batch, gamma, loss, double_q, bf16)
    mean = (losses if weights is None else weights * losses).mean()
    policy.optimizer.zero_grad()
    mean.backward()
    finite = _step_if_finite(policy.optimizer, mean.detach(), max_grad_norm)
    return th.where(finite, mean.detach(), th.nan), errors.detach().abs()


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
