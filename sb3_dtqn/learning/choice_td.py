"""Targets and the loss for a ``ChoiceNetwork``. Like those of td.py, they are pure functions."""

from typing import Any

import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.learning.batch import Batch
from sb3_dtqn.learning.objectives import Objective
from sb3_dtqn.learning.td import Loss, bootstrapped, by_choice, q_values

_SMALL_BATCH = 4  # a batch this small isn't centred, since its mean error says little about other samples
_OWN_PENALTY = 0.1  # a penalty on own terms, so that they learn only what no token can explain


@th.no_grad()
def choice_targets(
    policy: DQNPolicy, batch: Batch, double_q: bool, terminal_value: float, lost_life_value: float | None = None
) -> th.Tensor:
    """The Q-value that each step should have, (batch, 1)."""
    target: Any = policy.q_net_target
    observations, masks = batch.next_observations, None if batch.next_masks is None else batch.next_masks[:, 0]
    if double_q:
        ranks = by_choice(q_values(policy.q_net, observations, masks), batch, masks)
        state, columns = target.encode(observations), target.options[:, 0] + ranks.argmax(dim=-1)
        gaps = target.gaps(state, columns, masks)[0]
        next_value = target.values(state.outputs) + target.lead(gaps, masks)[:, 0] - gaps.gather(1, columns).sum(dim=1)
    elif batch.options is None:
        values = q_values(target, observations, masks)
        next_value = values.gather(1, by_choice(values, batch, masks).argmax(dim=-1))[:, 0]
    else:
        next_value = target.values(target.outputs(observations))
    return bootstrapped(next_value[:, None], batch, terminal_value, lost_life_value)


@th.no_grad()
def choice_gaps(network: Any, batch: Batch) -> th.Tensor:
    """How far each option that was taken trails the best legal one, (batch, choices)."""
    columns, masks = batch.columns[:, 0], None if batch.masks is None else batch.masks[:, 0]
    return network.gaps(network.encode(batch.observations), columns, masks)[0].gather(1, columns)


def choice_loss(
    network: Any,
    batch: Batch,
    targets: th.Tensor,
    objective: Objective,
    gap_weight: float,
    usual_error: th.Tensor,
    gaps: th.Tensor | None = None,
) -> Loss:
    """The loss of a ``ChoiceNetwork``, given the targets (batch, 1).

    With a histogram head, only V is a histogram. The gaps are scalars, so they can be far finer than its bins.

    :param usual_error: the mean TD error, by which the gaps' squared error is divided
    :param gaps: (batch, choices), the gaps that lower the targets, times ``gap_weight``; by default the network's own
    """
    columns, masks = batch.columns[:, 0], None if batch.masks is None else batch.masks[:, 0]
    state = network.encode(batch.observations)
    with th.autocast(state.outputs.device.type, enabled=False):
        all_gaps = network.gaps(state, columns, masks)  # (versions, batch, columns)
        taken = all_gaps.take_along_dim(columns[None], dim=2)  # (versions, batch, choices)
        gaps = (taken[0].detach() if gaps is None else gaps).clamp(min=0)
        targets = targets[:, 0] - gap_weight * gaps.sum(dim=1)
        leads = network.lead(all_gaps, masks)
        trailing = taken.sum(dim=2) - leads[..., 0]  # (versions, batch): V - Q
        value = objective.values(state.outputs.detach())
        errors = value - trailing - targets  # (versions, batch)
        weights = th.ones_like(targets) if batch.weights is None else batch.weights

        # While values are rising, all errors have a common part. Only V should learn it, or it would narrow the gaps.
        shared = (errors.detach() @ weights / weights.sum())[:, None] * (len(targets) > _SMALL_BATCH)
        squares = (errors - shared).square() / (2 * usual_error)
        if objective.n_outputs == 1:
            losses = objective.losses(state.outputs - trailing[0, :, None], targets)
        else:
            losses = objective.losses(state.outputs, targets + trailing[0].detach()) + squares[0]
        evidence = None
        if network.guesses:
            own = trailing[1] - trailing[0]
            losses = losses + _OWN_PENALTY * own.square() / (2 * usual_error if objective.n_outputs > 1 else 2)
            evidence = th.stack([(squares[1] - squares[0]) / usual_error, own, trailing[0]]).detach()

        values = value[:, None] + (leads - all_gaps)[0].detach()
        option_targets = values.gather(1, columns) - errors[0, :, None].detach()
    return Loss((weights * losses).mean(), values[:, None], option_targets[:, None], gaps[:, None], evidence)
