"""How ``DTQN`` chooses its actions while it trains."""

from typing import Any

import numpy as np

from sb3_dtqn.actions import Choices
from sb3_dtqn.learning.habits import Habits
from sb3_dtqn.learning.settings import DTQNSettings


class Explorer:
    """Plays at random in the warm-up, and then epsilon-greedily. ``left`` is always the share of the run still to come.

    :param parts: (actions, parts), for the habits
    """

    def __init__(self, settings: DTQNSettings, choices: Choices, parts: Any = None) -> None:
        self.settings, self.choices = settings, choices
        self.rewards_seen = 0
        self.waited = 0.0  # the share of the run that had passed when the wait for rewards ended
        self.knows_the_game = False  # so it plays its own warm-up
        self.habits: Habits | None = None
        self.steps_left = np.zeros(0, int)  # of each environment's held action
        if settings.habit_noise:
            self.habits = Habits(np.array(parts or np.eye(choices.n_columns)), settings.habit_noise)

    def start(self, n_envs: int) -> None:
        """For fresh episodes in all environments."""
        self.held, self.steps_left = (
            self.choices.best(np.zeros((n_envs, self.choices.n_columns))),
            np.zeros(n_envs, int),
        )
        if self.habits:
            self.habits.start(n_envs)

    def get_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("rewards_seen", "waited", "knows_the_game", "habits")}

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state, habits=state["habits"] or self.habits)

    @property
    def is_plain(self) -> bool:
        """Whether it would explore as DQN does. Training then acts through ``predict``, as SB3's users expect."""
        return not (self.settings.action_masking or self.habits or self.settings.longest_hold > 1)

    def awaits_rewards(self, left: float) -> bool:
        """Until there are rewards to learn from, random play finds them sooner than an agent, and costs less."""
        return self.rewards_seen < self.settings.warm_up_rewards and left > 0.5

    def is_warming_up(self, step: int, left: float) -> bool:
        return not self.knows_the_game and (step < self.settings.learning_starts or self.awaits_rewards(left))

    def decay_left(self, step: int, left: float) -> float:
        """What epsilon's schedule is to read. It starts to fall only once the wait for rewards is over."""
        if self.awaits_rewards(left) and step > self.settings.learning_starts:
            self.waited = 1 - left
        return min(left / (1 - self.waited), 1)

    def choose(self, values: np.ndarray, masks: np.ndarray, epsilon: float) -> np.ndarray:
        """An action for each row of masks (n_envs, columns), with a coin for each where DQN throws one for all."""
        actions = self.choices.best(values, masks)
        if epsilon:
            explore = np.random.rand(len(masks)) < epsilon
            actions[explore] = self.choices.draw(masks, self.choices.space.np_random)[explore]
        return actions

    def act(self, values: np.ndarray, masks: np.ndarray, epsilon: float) -> np.ndarray:
        """As ``choose``, in training. Holding an action gets further than dithering (arXiv 2006.01782)."""
        if self.settings.longest_hold == 1:
            return self.choose(values, masks, epsilon)
        if len(self.steps_left) != len(masks):  # a loaded model that goes on in its episodes
            self.start(len(masks))
        lengths = np.arange(1, self.settings.longest_hold + 1)
        chances = lengths**-2.0 / (lengths**-2.0).sum()
        chance_to_begin = epsilon / ((1 - epsilon) * (lengths @ chances) + epsilon)
        columns = self.choices.columns(self.held.reshape(len(masks), -1))
        self.steps_left *= np.take_along_axis(masks, columns, axis=1).all(axis=1)
        if (begins := (self.steps_left == 0) & (np.random.rand(len(masks)) < chance_to_begin)).any():
            self.held[begins] = self.choices.draw(masks[begins], self.choices.space.np_random)
            self.steps_left[begins] = np.random.choice(lengths, begins.sum(), p=chances)
        actions, holding = self.choices.best(values, masks), self.steps_left > 0
        actions[holding], self.steps_left = self.held[holding], self.steps_left - holding
        return actions

    def observe(self, rewards: np.ndarray, dones: np.ndarray, left: float) -> None:
        if len(self.steps_left):
            self.steps_left[dones] = 0
        if self.habits and self.habits.unit:  # which is 0 in the warm-up
            self.habits.observe(rewards, dones, pace=min(2 * left, 1))
