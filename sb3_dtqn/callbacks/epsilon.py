"""Callbacks that set epsilon."""

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import Schedule

from sb3_dtqn.callbacks.games import GameCallback, check_verbose
from sb3_dtqn.checks import check_count, check_fraction
from sb3_dtqn.evaluation.play import EPSILON
from sb3_dtqn.sb3.models import check_first_action


def _check_epsilon_greedy(callback: BaseCallback, model: BaseAlgorithm) -> None:
    if not hasattr(model, "exploration_schedule"):
        raise ValueError(
            f"{type(callback).__name__} needs an epsilon-greedy model, such as DQN, not {type(model).__name__}"
        )
    check_first_action(model)


def _with_precedence(pending: list[float], own: Schedule) -> Schedule:
    """Returns a schedule that takes its value from ``pending`` if there is one, and from ``own`` otherwise.

    Each pending value is used once, so the model's own schedule applies again as soon as an exception ends ``learn``.
    It is a closure because SB3 saves closures by value, so the model can be loaded without this package.
    """

    def schedule(progress_remaining: float) -> float:
        return pending.pop() if pending else own(progress_remaining)

    vars(schedule)["own"] = own
    return schedule


class EpisodeEpsilonCallback(GameCallback):
    """Multiplies epsilon by a constant after each whole game, in place of the model's linear schedule.

    Games that end during the warm-up don't count, and a loaded model carries on where it was.

    :param start: epsilon until the first game after ``learning_starts`` ends
    :param end: the lowest epsilon
    :param decay_episodes: how many games epsilon takes to reach ``end``
    """

    def __init__(self, start: float = 1.0, end: float = 0.1, decay_episodes: int = 10_000, verbose: int = 0) -> None:
        check_fraction("start", start)
        check_fraction("end", end)
        if not 0 < end <= start <= 1:
            raise ValueError(f"An exponential decay needs 0 < end <= start <= 1, not start={start} and end={end}")
        check_count("decay_episodes", decay_episodes)
        super().__init__(verbose)
        self.start, self.end, self.decay_episodes = start, end, decay_episodes

    def check(self, model: BaseAlgorithm) -> None:
        """Raises if this callback can't work with that model."""
        _check_epsilon_greedy(self, model)

    def _init_callback(self) -> None:
        self.check(self.model)
        super()._init_callback()
        own = vars(self.model)["exploration_schedule"]
        self.own_schedule = getattr(own, "own", own)
        self.pending = [self._epsilon()]
        schedule = _with_precedence(self.pending, self.own_schedule)
        vars(self.model).update(exploration_schedule=schedule, exploration_rate=self._epsilon())

    def _epsilon(self) -> float:
        progress = (self.count.games - self.count.warm_up_games) / self.decay_episodes
        return max(self.end, self.start * (self.end / self.start) ** progress)

    def _on_step(self) -> bool:
        super()._on_step()
        self.pending[:] = [self._epsilon()]
        return True

    def _on_training_end(self) -> None:
        vars(self.model)["exploration_schedule"] = self.own_schedule


class EvalEpsilonCallback(BaseCallback):
    """Makes the callbacks listed after it, such as the zoo's evaluations, play at a fixed epsilon.

    They would otherwise use the training epsilon, and tuning would rank trials by how fast it decays.
    Training is unaffected: DQN sets epsilon from its schedule again before it next acts.
    """

    def __init__(self, epsilon: float = EPSILON, verbose: int = 0) -> None:
        check_fraction("epsilon", epsilon)
        check_verbose(verbose)
        super().__init__(verbose)
        self.epsilon = epsilon

    def check(self, model: BaseAlgorithm) -> None:
        """Raises if this callback can't work with that model."""
        _check_epsilon_greedy(self, model)

    def _init_callback(self) -> None:
        self.check(self.model)

    def _on_step(self) -> bool:
        vars(self.model)["exploration_rate"] = self.epsilon
        return True
