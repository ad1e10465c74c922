"""Tracks how far training has come: whether the warm-up is over, and the progress that the schedules are given.

SB3's schedules are given the share of one call of ``learn`` that is left. Here they follow the agent's whole life, so
it matters little how training is split into calls. In the first call the two are the same.
"""

from math import sqrt
from typing import Any

from sb3_dtqn.learning.settings import DTQNSettings

_ASSUMED_BUDGET = 50_000  # steps; an agent trained in several calls explores as if its budget were at least this
_SETTLING = 2_000  # steps; each call restarts the learning rate, at a height that falls once the agent is past this age
_ENOUGH_REPLAY = 20_000  # steps; an agent that has lost its replay buffer learns more slowly until it holds this many
_SAVED = ("earlier_steps", "rewards_seen", "waited_steps", "annealed", "cycle")


class Progress:
    def __init__(self, settings: DTQNSettings) -> None:
        self.settings = settings
        self.earlier_steps = 0  # the steps that the agent had taken when SB3's num_timesteps was last reset
        self.rewards_seen = 0  # non-zero rewards only
        self.waited_steps = 0  # the step at which the wait for rewards ended
        self.annealed = 0.0  # the share of the agent's first run that is done; it stays 1 afterwards
        self.cycle = 0  # the annealing cycle of the last update
        self.steps = 0  # the steps of the agent's whole life
        self.in_first_half = True
        self.rate_remaining = 1.0  # the progress_remaining for the learning rate's schedule
        self.exploration_remaining = 1.0  # the progress_remaining for epsilon's schedule
        self.begin_call(0, 0, 0, 0, is_piece=False)

    def get_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def begin_call(self, step: int, total: int, rollout: int, replay_steps: int, is_piece: bool) -> None:
        """Sets up for a call of ``learn`` that takes SB3's ``num_timesteps`` from ``step`` to ``total``.

        :param rollout: the steps between updates
        :param replay_steps: how many steps the replay buffer holds
        :param is_piece: whether the call adds to the budget, rather than resuming an unfinished call
        """
        self.steps, self.total = self.earlier_steps + step, total
        self.first_remaining = 1 - step / total if total > step else 1.0
        self.last_rollout = rollout / max(total - step, rollout, 1)  # as a share of the call
        # After replay was lost, large updates on a few new steps would undo what was learned from the lost ones.
        self.wanted_replay = min(self.steps, self.settings.buffer_size, _ENOUGH_REPLAY)
        self.lost_steps = self.steps - replay_steps
        if self.steps and (is_piece or replay_steps < min(self.steps, self.settings.buffer_size) / 2):
            self.end_annealing()
        trust = self.trust if is_piece and self.steps else 0.0
        self.restart = trust * sqrt(_SETTLING / (_SETTLING + self.steps))
        self.assumed_budget = trust * _ASSUMED_BUDGET

    def end_annealing(self) -> None:
        """Stops network resets, which would erase what a trained agent knows. It can relearn only from replay."""
        self.annealed = 1.0

    @property
    def trust(self) -> float:
        """How much of ``wanted_replay`` the buffer holds, from 0 to 1. Less than 1 lowers a decaying learning rate."""
        return min((self.steps - self.lost_steps) / self.wanted_replay, 1.0) if self.wanted_replay else 1.0

    def advance(self, step: int, remaining: float) -> None:
        """:param remaining: the share of SB3's budget that is left, in steps or in time"""
        self.steps = self.earlier_steps + step
        self.annealed = max(self.annealed, 1 - remaining)
        total = step / (1 - remaining) if step and remaining < 1 else self.total
        budget = max(self.earlier_steps + total, 1)
        # The last rollout counts as still to come, or a call of one step would have a learning rate of 0.
        of_call = min(remaining / self.first_remaining + self.last_rollout, 1)
        self.rate_remaining = max(self.trust * remaining * total / budget, self.restart * of_call)

        budget = max(budget, self.assumed_budget)
        self.in_first_half = self.steps < budget / 2
        if self.awaits_rewards and self.steps > self.settings.learning_starts:
            self.waited_steps = self.steps  # epsilon starts to fall only once the wait is over
        self.exploration_remaining = min((budget - self.steps) / max(budget - self.waited_steps, 1), 1)
        if not remaining:  # the call is over, and `predict` mustn't explore as if more were to come
            self.exploration_remaining = 0.0

    @property
    def awaits_rewards(self) -> bool:
        """Whether the warm-up still waits for rewards. Random play finds the first ones sooner, and more cheaply."""
        return self.rewards_seen < self.settings.warm_up_rewards and self.in_first_half

    @property
    def is_warming_up(self) -> bool:
        return self.steps < self.settings.learning_starts or self.awaits_rewards

    def may_update(self, replay_steps: int) -> bool:
        """Whether updates may run. A loaded agent is past its warm-up, but must first refill its replay buffer."""
        settings = self.settings
        enough = replay_steps >= min(settings.learning_starts, settings.buffer_size / 2)
        return self.steps > settings.learning_starts and enough and not self.awaits_rewards
