"""The update's passes through the networks, as pure functions. These are what ``compile=True`` compiles."""

from typing import Any

import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.learning.feed import Batch


@th.no_grad()
def td_targets(
    policy: DQNPolicy, batch: Batch, double_q: bool, terminal_value: float, lost_life_value: float | None = None
) -> th.Tensor:
    """The Q-value that each step should have, (batch, steps).

    :param double_q: the online network chooses the action that the target network values
    :param terminal_value: what to bootstrap from where the episode has ended
    :param lost_life_value: takes its place where it ended with a lost life
    """
    next_q = _next_q(policy.q_net_target, batch)
    ranks = _by_choice(_next_q(policy.q_net, batch) if double_q else next_q, batch, batch.next_legal)
    next_value = _by_choice(next_q, batch).gather(-1, ranks.argmax(dim=-1, keepdim=True)).mean(dim=(-2, -1))
    final_value: Any = terminal_value
    if lost_life_value is not None and batch.lost_life is not None:
        final_value = th.where(batch.lost_life[:, None], lost_life_value, terminal_value)
    return batch.rewards + batch.discounts * ((1 - batch.dones) * next_value + batch.dones * final_value)


def with_gaps(targets: th.Tensor, values: th.Tensor, batch: Batch, gap_weight: float) -> th.Tensor:
    """Each choice's target (batch, steps, choices), by how far its option trails in values (batch, steps, columns)."""
    gaps = (_by_choice(values, batch, batch.legal).amax(dim=-1) - values.gather(-1, batch.columns)).clamp(min=0)
    if batch.options is not None:
        # The choices' gaps add up, so each option learns the return that it would have had beside the best others.
        targets = targets + (1 - gap_weight) * (gaps.sum(dim=-1, keepdim=True) - gaps)
    return targets - gap_weight * gaps


def _by_choice(values: th.Tensor, batch: Batch, legal: th.Tensor | None = None) -> th.Tensor:
    """(..., columns) -> (..., choices, options), where an illegal option is worth less than any other."""
    values = values if legal is None else values.masked_fill(~legal, -th.inf)
    return values[..., None, :] if batch.options is None else values[..., batch.options]


@th.no_grad()
def step_values(network: Any, batch: Batch) -> th.Tensor:
    """The Q-values at each step, (batch, steps, columns)."""
    if batch.valid is None:
        return q_values(network, batch.observations)[:, None]
    return network.values(network.outputs(batch.observations))


def q_values(network: Any, observations: Any) -> th.Tensor:
    """(batch, columns), without the habit that a network may add for choosing among them."""
    values, habit = network(observations).float(), getattr(network, "habit", None)
    return values if habit is None else values - habit


def _next_q(network: Any, batch: Batch) -> th.Tensor:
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
