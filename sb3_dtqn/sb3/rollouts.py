"""Fixes for the cases where SB3's rollout collection drops a step or stores a wrong one."""

import inspect
from types import FrameType
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_dtqn.sb3.episodes import cut_episodes


def finish_step(model: OffPolicyAlgorithm, step: dict[str, Any]) -> None:
    """Stores the step on which a callback stopped training. ``step`` is that callback's ``locals``.

    SB3 counts that step but doesn't store it, and the next ``learn`` would start from the observation before it.
    """
    if model._last_obs is not step["new_obs"]:  # otherwise the step is already stored
        model._update_info_buffer(step["infos"], step["dones"])
        names = "replay_buffer", "buffer_actions", "new_obs", "rewards", "dones", "infos"
        model._store_transition(*(step[name] for name in names))
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        model._on_step()


def is_reshaped(normalize: VecNormalize | None, space: spaces.Space) -> bool:
    """Whether a wrapper around ``VecNormalize`` stacks or transposes its observations into ``space``.

    SB3 would store the observations as ``VecNormalize`` saw them, in a shape that fits neither buffer nor network.
    """
    return normalize is not None and get_obs_shape(normalize.observation_space) != get_obs_shape(space)


class _StepGuard(CallbackList):
    """Wraps a rollout's callback, so that the current step is still stored if the callback stops training or raises."""

    model: OffPolicyAlgorithm
    mid_step = False  # whether the environment may have taken a step that the model hasn't stored

    def _on_rollout_start(self) -> None:
        super()._on_rollout_start()
        self.mid_step = True

    def _on_step(self) -> bool:
        goes_on = False
        try:
            return (goes_on := super()._on_step())
        finally:
            if not goes_on:
                finish_step(self.model, self.locals)
                self.model._episode_num += int(np.sum(self.locals["dones"]))
                self.mid_step = False

    def _on_rollout_end(self) -> None:
        self.mid_step = False
        super()._on_rollout_end()


class WholeSteps(OffPolicyAlgorithm):
    """Makes a stock algorithm store each step once and as the policy saw it, however training stops."""

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if reset_num_timesteps or self._last_obs is None:  # SB3 is about to reset the environment
            cut_episodes(self.replay_buffer)
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any) -> RolloutReturn:
        guard = _StepGuard([callback])
        guard.model = self
        try:
            return super().collect_rollouts(env, guard, *args, **kwargs)
        except BaseException:
            if guard.mid_step:
                self._last_obs = None  # so that the next `learn` starts fresh episodes
            raise

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        normalize = self._vec_normalize_env
        try:
            if normalize is not None and is_reshaped(normalize, self.observation_space):
                if normalize.norm_obs and not getattr(replay_buffer, "takes_reshaped", False):
                    raise ValueError(
                        f"{type(replay_buffer).__name__} can't normalise observations that are stacked outside "
                        "VecNormalize: make that the outermost wrapper, or use SequentialReplayBuffer"
                    )
                self._vec_normalize_env, reward = None, normalize.get_original_reward()
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        finally:
            self._vec_normalize_env = normalize


def lend_class(model: OffPolicyAlgorithm, lent: type) -> None:
    """Mixes ``lent`` into this model's class. Methods of a user's subclass still take precedence.

    Saved models aren't affected, because SB3 doesn't store the class in the zip.
    """
    own = type(model)
    if not issubclass(own, lent):
        model.__class__ = lent if issubclass(lent, own) else type(own.__name__, (own, lent), {})


def running_learn(model: OffPolicyAlgorithm) -> FrameType | None:
    """The stack frame of the running ``model.learn``, or None. SB3 doesn't tell callbacks when ``learn`` raises."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "learn" and frame.f_locals.get("self") is model):
        frame = frame.f_back
    return frame


class AnyDiscreteActions(OffPolicyAlgorithm):
    """Lifts ``DQN``'s restriction to ``Discrete`` actions. List this mixin after ``DQN`` among the base classes."""

    def __init__(self, *args: Any, supported_action_spaces: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
