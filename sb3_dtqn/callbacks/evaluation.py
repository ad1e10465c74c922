"""Evaluation during training."""

import os
import warnings
import zipfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_dtqn.callbacks.games import GameCallback
from sb3_dtqn.checks import check_count, check_fraction
from sb3_dtqn.envs.make import make_twin
from sb3_dtqn.evaluation.play import (
    EPSILON,
    MAX_STEPS,
    Games,
    action_names,
    as_scored,
    list_actions,
    mask_reader,
    play,
    uses_masks,
)
from sb3_dtqn.files import atomic_write
from sb3_dtqn.sb3.models import saved_attribute, wrap_as_in_training
from sb3_dtqn.sb3.wrappers import copy_normalization


class EpisodeEvalCallback(GameCallback):
    """Every ``eval_freq`` whole games, plays fresh ones and logs their raw scores and the spread of actions.

    The results so far are in ``evaluations``, and are saved with the model.

    :param eval_env: a separate environment; by default a copy of the Atari game being trained on
    :param eval_freq: how many training games pass between evaluations
    :param n_eval_episodes: how many games each evaluation plays
    :param epsilon: the chance of a random action, whatever the training epsilon is
    :param max_steps: a game that lasts this long is stopped, and counted as capped
    :param best_model_save_path: a folder for ``best_model.zip``, the model with the highest mean so far
    :param log_path: a folder for ``evaluations.npz``, laid out as by SB3's ``EvalCallback``
    :param name: the prefix of its log keys and, unless it is ``eval``, of its files. Two of these callbacks on one
        model need different names.
    """

    def __init__(
        self,
        eval_env: gym.Env | VecEnv | None = None,
        eval_freq: int = 500,
        n_eval_episodes: int = 5,
        epsilon: float = EPSILON,
        max_steps: int = MAX_STEPS,
        best_model_save_path: str | Path | None = None,
        log_path: str | Path | None = None,
        verbose: int = 0,
        name: str = "eval",
    ) -> None:
        for what, value in dict(eval_freq=eval_freq, n_eval_episodes=n_eval_episodes, max_steps=max_steps).items():
            check_count(what, value)
        check_fraction("epsilon", epsilon)
        for what, folder in dict(best_model_save_path=best_model_save_path, log_path=log_path).items():
            if not isinstance(folder, str | os.PathLike | None):
                raise ValueError(f"{what} must be a folder or None, not {folder!r}")
        if not (eval_env is None or hasattr(eval_env, "step")):
            raise ValueError(f"eval_env must be an environment or None, not {eval_env!r}")
        super().__init__(verbose)
        self.eval_env, self.eval_freq, self.n_eval_episodes = eval_env, eval_freq, n_eval_episodes
        self.epsilon, self.max_steps = epsilon, max_steps
        self.best_model_save_path, self.log_path = best_model_save_path, log_path
        self.name, self.saved_as = name, "evaluations" if name == "eval" else f"evaluations_{name}"
        self.evaluations: list[dict[str, Any]] = []

    def _init_callback(self) -> None:
        super()._init_callback()
        self.env = (
            make_twin(self.training_env) if self.eval_env is None else wrap_as_in_training(self.model, self.eval_env)
        )
        self.actions = list_actions(self.env) or action_names(self.env)
        mask_reader(self.env, uses_masks(self.model))  # raises at once if the environment lacks needed masks
        if self.env.unwrapped is self.training_env.unwrapped:
            raise ValueError(
                "eval_env is the training environment, whose games evaluation would cut short: make a second one"
            )
        if self.env.observation_space.shape != self.training_env.observation_space.shape:
            raise ValueError(
                f"Evaluation would see {self.env.observation_space}, but training sees "
                f"{self.training_env.observation_space}: pass an eval_env with the same wrappers"
            )
        if (unwrap_vec_normalize(self.env) is None) != (self.model.get_vec_normalize_env() is None):
            raise ValueError("Only one of the training and evaluation environments is under VecNormalize: wrap both")
        if not self.model.num_timesteps:  # a new run has a new best
            vars(self.model).pop(self.saved_as, None)
        self.evaluations = vars(self.model).setdefault(self.saved_as, [])
        self.periods = self._clock() // self.eval_freq
        self.best_mean = max((fmean(earlier["scores"]) for earlier in self.evaluations), default=-np.inf)
        if self.model.num_timesteps:
            self._carry_on()

    def _carry_on(self) -> None:
        """On a resume, rewrites the log from the model's evaluations, and recovers the best mean from the best model.

        A resumed model has lost the evaluations after its checkpoint, but the best model may come from one of those.
        """
        if self.log_path is not None:
            self._write_results(self._file(self.log_path, "evaluations.npz"))
        if self.best_model_save_path is not None:
            path = self._file(self.best_model_save_path, "best_model.zip")
            with suppress(FileNotFoundError, zipfile.BadZipFile, KeyError, IndexError):
                scores = saved_attribute(path, self.saved_as)[-1]["scores"]
                self.best_mean = max(self.best_mean, fmean(scores))

    def _on_training_start(self) -> None:
        if _evaluation_names(self.locals.get("callback")).count(self.name) > 1:
            raise ValueError(f"Two evaluation callbacks named {self.name!r} would mix their results: give one a name=")

    def _clock(self) -> int:
        return self.count.games

    def _on_step(self) -> bool:
        super()._on_step()
        periods = self._clock() // self.eval_freq  # several games may end at once, and step over a multiple
        if periods > self.periods:
            self.periods = periods
            self._evaluate()
        return True

    def _evaluate(self) -> None:
        copy_normalization(self.training_env, self.env)
        games = play(
            self.env,
            as_scored(self.model, self.env),
            self.n_eval_episodes,
            self.epsilon,
            self.max_steps,
            self.num_timesteps,
        )
        best, self.best_mean = games.mean > self.best_mean, max(games.mean, self.best_mean)
        self.evaluations.append({"step": self.num_timesteps, "games": self.count.games, **asdict(games)})
        self._log(games)
        if best and self.best_model_save_path is not None:
            with atomic_write(self._file(self.best_model_save_path, "best_model.zip")) as file:
                self.model.save(file)
        if self.log_path is not None:
            self._write_results(self._file(self.log_path, "evaluations.npz"))

    def _log(self, games: Games) -> None:
        self.logger.record(f"{self.name}/min_reward", min(games.scores))
        self.logger.record(f"{self.name}/max_reward", max(games.scores))
        self.logger.record(f"{self.name}/mean_reward", games.mean)
        self.logger.record(f"{self.name}/mean_ep_length", float(np.mean(games.lengths)))
        self.logger.record(f"{self.name}/capped_games", sum(games.capped))
        self.logger.record(f"{self.name}/top_action_share", games.top_action_share)
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)
        if games.collapsed:
            warnings.warn(
                f"At step {self.num_timesteps} the policy has collapsed onto action {self.actions[games.top_action]} "
                f"({games.top_action_share:.0%} of steps): it may be no better than holding that action.",
                stacklevel=2,
            )

    def _file(self, folder: str | Path, name: str) -> Path:
        return Path(folder, name if self.name == "eval" else f"{self.name}_{name}")

    def _write_results(self, path: Path) -> None:
        # The file's arrays are rectangular, so earlier evaluations with a different number of games are left out.
        rows = [row for row in self.evaluations if len(row["scores"]) == self.n_eval_episodes]
        steps, scores, lengths = ([row[key] for row in rows] for key in ("step", "scores", "lengths"))
        with atomic_write(path) as file:
            np.savez(file, timesteps=steps, results=scores, ep_lengths=lengths)


class StepEvalCallback(EpisodeEvalCallback):
    """The same evaluation every ``eval_freq`` steps, which is what the zoo's ``--eval-freq`` counts."""

    def _clock(self) -> int:
        return self.model.num_timesteps


def _evaluation_names(callback: BaseCallback | None) -> list[str]:
    if isinstance(callback, CallbackList):
        return [name for child in callback.callbacks for name in _evaluation_names(child)]
    return [callback.name] if isinstance(callback, EpisodeEvalCallback) else []
