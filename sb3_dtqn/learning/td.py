"""Targets, and the loss given targets, as pure functions of networks and a batch. ``compile=True`` compiles these."""

from typing import Any, NamedTuple

import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.learning.batch import Batch
from sb3_dtqn.learning.objectives import Objective
from sb3_dtqn.nets.choices import ChoiceNetwork


class Loss(NamedTuple):
    """A batch's loss, and what was computed on the way. Only ``total`` has a gradient."""

    total: th.Tensor
    values: th.Tensor  # (batch, steps, columns): the Q-values of all options
    targets: th.Tensor  # (batch, steps, choices): the targets for the Q-values of the options that were taken
    gaps: th.Tensor  # (batch, steps, choices): how far those options trail the best ones
    evidence: th.Tensor | None = None  # (3, batch), for ``ChoiceNetwork.weigh``


def joined(losses: list[Loss]) -> Loss:
    """Combines the losses of the pieces of one batch."""
    if len(losses) == 1:
        return losses[0]
    totals, values, targets, gaps, _ = zip(*losses, strict=True)
    return Loss(th.stack(totals).sum(), th.cat(values), th.cat(targets), th.cat(gaps))


@th.no_grad()
def td_targets(
    policy: DQNPolicy, batch: Batch, double_q: bool, terminal_value: float, lost_life_value: float | None = None
) -> th.Tensor:
    """The Q-value that each step should have, (batch, steps).

    :param double_q: the online network chooses the action that the target network values
    :param terminal_value: what to bootstrap from where the episode has ended
    :param lost_life_value: replaces ``terminal_value`` where the episode ended with a lost life
    """
    next_q = _next_values(policy.q_net_target, batch)
    ranks = _next_values(policy.q_net, batch) if double_q else next_q
    best = by_choice(ranks, batch, batch.next_masks).argmax(dim=-1, keepdim=True)
    next_value = by_choice(next_q, batch).gather(-1, best).mean(dim=(-2, -1))
    return bootstrapped(next_value, batch, terminal_value, lost_life_value)


def bootstrapped(
    next_value: th.Tensor, batch: Batch, terminal_value: float, lost_life_value: float | None
) -> th.Tensor:
    """The TD targets (batch, steps): each n-step return plus its successor's discounted value, ``next_value``."""
    final_value: Any = terminal_value
    if lost_life_value is not None and batch.lost_life is not None:
        final_value = th.where(batch.lost_life[:, None], lost_life_value, terminal_value)
    return batch.rewards + batch.discounts * ((1 - batch.dones) * next_value + batch.dones * final_value)


def td_loss(
    network: Any,
    batch: Batch,
    targets: th.Tensor,
    objective: Objective,
    gap_weight: float,
    gap_values: th.Tensor | None = None,
) -> Loss:
    """The loss of the network, given the targets (batch, steps).

    :param gap_weight: each target is lowered by this share of how far its action trails the best one
    :param gap_values: the Q-values (batch, steps, columns) that give those gaps; by default the network's own
    """
    outputs = step_outputs(network, batch, objective.n_outputs)
    with th.autocast(outputs.device.type, enabled=False):
        values = objective.values(outputs.detach())
        gaps = action_gaps(values if gap_values is None else gap_values, batch)
        targets = targets[..., None]
        if batch.options is not None:
            # Gaps are additive, so each option learns the return that it would have had if the other choices were best.
            targets = targets + (1 - gap_weight) * (gaps.sum(dim=-1, keepdim=True) - gaps)
        if gap_weight:
            targets = targets - gap_weight * gaps
        taken = outputs.take_along_dim(batch.columns[..., None], dim=-2)  # (batch, steps, choices, outputs)
        losses = batch.mean_over_steps(objective.losses(taken, targets))  # (batch,)
        if batch.weights is not None:
            losses = batch.weights * losses
    return Loss(losses.mean(), values, targets, gaps)


def action_gaps(values: th.Tensor, batch: Batch) -> th.Tensor:
    """How far each option that was taken trails the best legal one: (batch, steps, columns) -> (.., .., choices)."""
    best = by_choice(values, batch, batch.masks).amax(dim=-1)
    return (best - values.gather(-1, batch.columns)).clamp(min=0)


def by_choice(values: th.Tensor, batch: Batch, masks: th.Tensor | None = None) -> th.Tensor:
    """Groups values by choice, (..., columns) -> (..., choices, options), with -inf for illegal options."""
    if masks is not None:
        values = values.masked_fill(~masks, -th.inf)
    return values[..., None, :] if batch.options is None else values[..., batch.options]


def preferences(network: Any, observations: Any, masks: Any = None) -> th.Tensor:
    """The values to act on, (batch, columns), with any habit. Only a ``ChoiceNetwork``'s depend on the masks."""
    if masks is not None and isinstance(network, ChoiceNetwork):
        return network(observations, th.as_tensor(masks, device=network.options.device))
    return network(observations).float()


def q_values(network: Any, observations: Any, masks: Any = None) -> th.Tensor:
    """The Q-values (batch, columns), without the habit bonus that a network may add for choosing actions."""
    values = preferences(network, observations, masks)
    habit = getattr(network, "habit", None)
    return values if habit is None else values - habit


@th.no_grad()
def step_values(network: Any, batch: Batch) -> th.Tensor:
    """The Q-values at each step, (batch, steps, columns)."""
    if batch.valid is None:
        return q_values(network, batch.observations)[:, None]
    return network.values(network.outputs(batch.observations))


def _next_values(network: Any, batch: Batch) -> th.Tensor:
    """The Q-values of each step's successor, (batch, steps, columns)."""
    if batch.valid is None:
        return q_values(network, batch.next_observations)[:, None]
    both = {key: th.cat([rows, batch.next_observations[key]]) for key, rows in batch.observations.items()}
    end_to_end = th.cat(network.values(network.outputs(both)).chunk(2), dim=1)  # (batch, 2 * steps, columns)
    return end_to_end.take_along_dim(batch.next_positions[..., None], dim=1)


def step_outputs(network: Any, batch: Batch, n_outputs: int) -> th.Tensor:
    """The network's outputs at each step, (batch, steps, columns, n_outputs)."""
    if batch.valid is not None:
        return network.outputs(batch.observations)
    if n_outputs > 1:
        return network.outputs(batch.observations)[:, None]
    return q_values(network, batch.observations)[:, None, :, None]  # any Q-network will do, SB3's included
