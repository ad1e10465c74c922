"""How far training has come: whether the warm-up is over, and what the schedules are to read."""

from typing import Any

from sb3_dtqn.learning.settings import DTQNSettings

_SAVED = ("rewards_seen", "waited", "knows_the_game")


class Progress:
    def __init__(self, settings: DTQNSettings) -> None:
        self.settings = settings
        self.rewards_seen = 0
        self.waited = 0.0  # the share of the run that had passed when the wait for rewards ended
        self.knows_the_game = False  # so it plays its own warm-up

    def get_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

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
