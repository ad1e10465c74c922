"""Counting whole games. With life loss as terminal, SB3's own episode count is a count of lives."""

from dataclasses import dataclass

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_dtqn.checks import check_count
from sb3_dtqn.envs.repeat_penalty import monitored
from sb3_dtqn.sb3.models import check_first_action
from sb3_dtqn.sb3.rollouts import finish_step


def check_verbose(verbose: object) -> None:
    if not isinstance(verbose, bool | None):
        check_count("verbose", verbose, minimum=0)


@dataclass
class GameCount:
    """Kept on the model as ``game_count``, so that it is saved with it and shared by all callbacks."""

    games: int = 0
    warm_up_games: int = 0  # those of them that ended before learning started
    counted_step: int = -1


class GameCallback(BaseCallback):
    """The base class of callbacks that count whole games."""

    def __init__(self, verbose: int = 0) -> None:
        check_verbose(verbose)
        super().__init__(verbose)

    def _init_callback(self) -> None:
        check_first_action(self.model)
        self.count: GameCount = vars(self.model).setdefault("game_count", GameCount())
        self.count.counted_step = -1
        self.has_monitor = monitored(self.training_env) is self.training_env

    def _on_step(self) -> bool:
        if self.count.counted_step != self.num_timesteps:  # otherwise another callback has counted this step
            self.count.counted_step = self.num_timesteps
            ended = ("episode" in info for info in self.locals["infos"]) if self.has_monitor else self.locals["dones"]
            finished = int(sum(ended))
            self.count.games += finished
            if self.num_timesteps <= getattr(self.model, "learning_starts", 0):
                self.count.warm_up_games += finished
            self.logger.record("rollout/games", self.count.games)
        return True


class StopTrainingOnGames(GameCallback):
    """Ends training after ``max_episodes`` whole games, counted across saves and resumes."""

    def __init__(self, max_episodes: int, verbose: int = 0) -> None:
        check_count("max_episodes", max_episodes)
        super().__init__(verbose)
        self.max_episodes = max_episodes

    def _init_callback(self) -> None:
        super()._init_callback()
        if self.count.games >= self.max_episodes and not self.model.num_timesteps:
            raise ValueError(f"This model has played {self.count.games} games already: raise max_episodes to train on")

    def _on_step(self) -> bool:
        return super()._on_step() and self.count.games < self.max_episodes

    def _on_training_end(self) -> None:
        if (
            isinstance(self.model, OffPolicyAlgorithm)
            and self.count.games >= self.max_episodes
            and "new_obs" in self.locals
        ):
            finish_step(self.model, self.locals)
