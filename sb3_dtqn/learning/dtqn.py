"""The DTQN algorithm: SB3's training loop around an update, an explorer and a reward scale."""

import io
import warnings
from functools import partial
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.checks import check_format
from sb3_dtqn.envs.masks import MaskReader, as_masks, has_masks, prepare_masks, successor_masks
from sb3_dtqn.envs.usable import prepared
from sb3_dtqn.learning.explorer import Explorer
from sb3_dtqn.learning.feed import sample_transitions
from sb3_dtqn.learning.fitting import buffer_arguments, check_observations, has_own_buffer, policy_arguments
from sb3_dtqn.learning.reward_scale import RewardScale
from sb3_dtqn.learning.settings import DQNSettings, DTQNSettings, warn_of_short_run
from sb3_dtqn.learning.td import q_values
from sb3_dtqn.learning.update import Update
from sb3_dtqn.migrations.models import upgrade_model
from sb3_dtqn.nets.auto import AutoPolicy
from sb3_dtqn.nets.history import HistoryExtractor, check_window
from sb3_dtqn.nets.policies import ConvPolicy, HistoryPolicy, MultiInputPolicy, QPolicy
from sb3_dtqn.replay.buffer import MASKS, NEXT_MASKS, SequentialReplayBuffer, check_fit
from sb3_dtqn.replay.trajectories import Trajectories
from sb3_dtqn.sb3.buffers import owning_buffers
from sb3_dtqn.sb3.models import check_first_action
from sb3_dtqn.sb3.rollouts import WholeSteps
from sb3_dtqn.spaces import window_length

FORMAT = 2
_SETTINGS = DTQNSettings.model_fields
_CALIBRATION_STEPS = 256


class DTQN(DQN, WholeSteps):
    """SB3's DQN with the usual improvements and a faster update. Each setting is also an attribute of the model.

    :param policy: ``"AutoPolicy"`` (a network that suits the observations),
        ``"CnnPolicy"`` (the small conv transformer, or any ``features_extractor_class``),
        ``"HistoryPolicy"`` (memory, under ``HistoryWrapper``), ``"MlpPolicy"`` or ``"MultiInputPolicy"``
    :param settings: all of DQN's arguments, and the others of :class:`DTQNSettings`. docs/reference.md lists them.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "AutoPolicy": AutoPolicy,
        "CnnPolicy": ConvPolicy,
        "HistoryPolicy": HistoryPolicy,
        "MlpPolicy": QPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    replay_buffer: Any
    format_version: int
    action_masking: bool | None

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        *args: Any,
        _init_setup_model: bool = True,
        **settings: Any,
    ) -> None:
        checked = DTQNSettings(**dict(zip(DQNSettings.model_fields, args, strict=False)), **settings)
        checked.warn_if_idle()
        if hasattr(env, "observation_space"):  # SB3's own advice would lead away from memory in both cases
            if policy == "HistoryPolicy":
                check_window(env.observation_space)
            elif policy in ("MlpPolicy", "CnnPolicy") and window_length(env.observation_space):
                raise ValueError(f'Under HistoryWrapper, use "HistoryPolicy", not "{policy}"')
        values = {**dict(checked), "replay_buffer_class": checked.replay_buffer_class or SequentialReplayBuffer}
        super().__init__(policy, env, **DQNSettings.among(values), _init_setup_model=False)
        vars(self).update({**values, **vars(self)}, format_version=FORMAT)
        if _init_setup_model:
            self._setup_model()

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting that is assigned is checked, and reaches the parts that read it."""
        if name in _SETTINGS and "update" in vars(self):
            if name != "train_freq":  # which SB3 keeps in a form of its own
                DTQNSettings(**{name: value})
            if name in ("n_steps", "gamma") and has_own_buffer(self.settings):
                setattr(self.replay_buffer, name, value)  # so that its own samples follow the model
            elif name == "n_steps":
                buffer_arguments(self.settings.model_copy(update={name: value}), windows=False)
        if name in _SETTINGS and "settings" in vars(self):
            vars(self.settings)[name] = value
        super().__setattr__(name, value)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return DQN._wrap_env(prepared(env), verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        """Builds a new model, or one whose attributes ``load`` has just filled in."""
        check_format("This model", self.format_version, FORMAT)
        upgrade_model(vars(self))
        self.format_version = FORMAT
        self.settings = settings = DTQNSettings.model_construct(**DTQNSettings.among(vars(self)))
        self._calibrating = windows = issubclass(self.policy_class, HistoryPolicy)
        if self.action_masking is None:
            self.action_masking = has_own_buffer(settings) and self.env is not None and has_masks(self.env)
        if self.action_masking and self.env is not None:
            prepare_masks(self.env)
        if issubclass(self.policy_class, AutoPolicy):  # the choice is saved, and so never made twice
            self.policy_kwargs = self.policy_class.choose(self.observation_space, self.policy_kwargs)
        self.replay_buffer_kwargs = buffer_arguments(settings, windows)
        check_observations(settings, self.observation_space, self.env, windows)
        self.policy_kwargs = policy_arguments(settings, self.policy_class, self.env)
        with owning_buffers(self), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`n_steps=")  # SB3 says that a custom buffer ignores it
            super()._setup_model()
        check_first_action(self)

        self.update, self.scale = Update(settings, self.policy), RewardScale()
        self.explorer = Explorer(settings, self.update.choices, self.policy_kwargs.get("action_parts"))
        self._masks = MaskReader()
        for part in self._parts:
            part.set_state({name: vars(self).pop(name, fresh) for name, fresh in part.get_state().items()})

    @property
    def _parts(self) -> tuple[Update, Explorer, RewardScale]:
        return self.update, self.explorer, self.scale

    @property
    def reward_scale(self) -> float:
        """The reward that a Q-value of 1 stands for."""
        return self.scale.unit

    @property
    def loss_switches(self) -> list[dict[str, Any]]:
        """The step, new loss and reason of each switch so far."""
        return self.update.switches

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DTQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        if reset_num_timesteps:
            warn_of_short_run(self, total_timesteps)
        super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        if self.num_timesteps > self.learning_starts:
            self._warn_of_few_rewards()
        self.update.catch_up(self)
        return self

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if self.action_masking and self.env is not None:
            prepare_masks(self.env)
        elif self.env is not None and has_masks(self.env):
            warnings.warn(
                "The environment has action_masks(), but this agent has action_masking=False, and will try illegal "
                "actions too",
                stacklevel=2,
            )
        if reset_num_timesteps:
            self.explorer.waited = 0.0
        if self.explorer.habits and (reset_num_timesteps or self._last_obs is None):  # SB3 is about to reset
            self.explorer.habits.start(self.n_envs)
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Epsilon-greedy actions, with a coin for each environment where DQN throws one for all.

        :param action_masks: True for each legal action, with a row for each observation. Only those are chosen.
        """
        if action_masks is not None:
            values, vectorized = self._values(self.q_net, observation)
            masks = as_masks(action_masks, len(values), self.explorer.choices)
            actions = self.explorer.choose(values, masks, 0 if deterministic else self.exploration_rate)
            return actions if vectorized else actions.squeeze(0), state
        if deterministic or not self.policy.is_vectorized_observation(observation):
            return super().predict(observation, state, episode_start, deterministic)
        n_envs = len(next(iter(observation.values())) if isinstance(observation, dict) else observation)
        explore = np.random.rand(n_envs) < self.exploration_rate
        space: Any = self.action_space
        actions = np.zeros((n_envs, *space.shape), np.int64) if explore.all() else self.policy.predict(observation)[0]
        for env in np.flatnonzero(explore):
            actions[env] = space.sample()
        return actions, state

    @th.no_grad()
    def _values(self, network: Any, observation: Any) -> tuple[np.ndarray, bool]:
        """(n_envs, columns), and whether the observation was a batch."""
        self.policy.set_training_mode(False)
        batch, vectorized = self.policy.obs_to_tensor(observation)
        return network(batch).float().numpy(force=True), vectorized

    def _sample_action(self, learning_starts: int, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        explorer = self.explorer
        at_random = explorer.is_warming_up(self.num_timesteps, self._current_progress_remaining)
        with self.update.precision():
            if not (self.action_masking or explorer.habits):
                return super()._sample_action(self.num_timesteps + at_random, *args, **kwargs)
            values = np.zeros((self.n_envs, explorer.choices.n_columns))
            if not at_random:
                values = self._values(partial(q_values, self.q_net), self._last_obs)[0]
                values = explorer.habits.perturb(values) if explorer.habits else values
        masks = self._masks.at(self._last_obs, self.env) if self.action_masking else np.ones(values.shape, bool)
        actions = explorer.choose(values, masks, 1.0 if at_random else self.exploration_rate)
        return actions, actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self.action_masking:
            before = self._masks.at(self._last_obs, self.env)
            after = successor_masks(before, self._masks.at(new_obs, self.env), infos)
            infos = [{**info, MASKS: before[i], NEXT_MASKS: after[i]} for i, info in enumerate(infos)]
        if self.update.objective.scales_rewards:
            self.scale.observe(reward)
        self.explorer.observe(reward, dones, self._current_progress_remaining)
        if self.explorer.habits and self.explorer.habits.unit:
            self.q_net.get_buffer("habit").copy_(th.from_numpy(self.explorer.habits.bias))
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may overshoot, and a falling learning rate would go below zero.
        self._current_progress_remaining = max(1 - num_timesteps / total_timesteps, 0.0)

    def _on_step(self) -> None:
        left = self._current_progress_remaining
        self._current_progress_remaining = self.explorer.decay_left(self.num_timesteps, left)
        super()._on_step()
        self._current_progress_remaining = left

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        if self.explorer.awaits_rewards(self._current_progress_remaining):
            return
        self._warn_of_few_rewards()
        if self._calibrating:
            self._calibrate()
        self.update.train(self, partial(self._draw, batch_size), gradient_steps, self.reward_scale)

    def _warn_of_few_rewards(self) -> None:
        """For when the wait ends without them, at half of the run or because the run was stopped."""
        if (seen := self.explorer.rewards_seen) < self.settings.warm_up_rewards and not self._n_updates:
            warnings.warn(
                f"Random play found {seen} rewards in {self.num_timesteps:,} steps, and the warm-up was waiting for "
                f"{self.settings.warm_up_rewards}. The agent has little to learn from. Train for longer, explore "
                "for longer with exploration_fraction=0.9, or reward steps on the way to the goal",
                stacklevel=2,
            )

    def _calibrate(self) -> None:
        """Scales a fresh HistoryPolicy's inputs to the steps seen so far, for good once there are enough."""
        online, target = self.q_net.features_extractor, self.q_net_target.features_extractor
        self._calibrating = isinstance(online, HistoryExtractor) and not online.tokenizers[0].calibrated
        if self._calibrating:
            windows = self.replay_buffer.sample(_CALIBRATION_STEPS).observations
            for extractor in cast(list[Any], [online, target]):
                extractor.tokenizers[0].calibrate(
                    windows, self.replay_buffer.size() * self.n_envs >= _CALIBRATION_STEPS
                )

    def _draw(self, batch_size: int) -> tuple[Trajectories, float | np.ndarray]:
        buffer, settings, normalize = self.replay_buffer, self.settings, self._vec_normalize_env
        marked = self.action_masking or settings.lost_life_value is not None
        needs_trajectories = marked or settings.prioritized_replay or self.update.windows
        if type(buffer).sample is not SequentialReplayBuffer.sample and not needs_trajectories:
            return sample_transitions(buffer, batch_size, normalize, self.gamma)  # it samples in its own way
        beta = 1 - (1 - settings.priority_beta) * self._current_progress_remaining
        drawn = buffer.sample_trajectories(
            batch_size, self.n_steps, beta if settings.prioritized_replay else None, normalize, self.update.windows
        )
        if self.action_masking and drawn.legal is None:
            raise ValueError("This replay buffer was filled without action_masking, so it holds no masks: leave it out")
        return drawn if self.action_masking else drawn._replace(legal=None, choices=None), self.gamma

    def save(self, path: str | Path | io.BufferedIOBase, *args: Any, **kwargs: Any) -> None:
        """As SB3's, which stores attributes, so the state of each part is one for that long."""
        state = {name: value for part in self._parts for name, value in part.get_state().items()}
        vars(self).update(state)
        try:
            super().save(path, *args, **kwargs)
        finally:
            for name in state:
                del vars(self)[name]

    def _excluded_save_params(self) -> list[str]:
        # bf16 and compile suit a machine, not a model: ask for them again with load(..., bf16=True).
        parts = ["settings", "update", "explorer", "scale", "_masks", "_calibrating"]
        return [*super()._excluded_save_params(), *parts, "bf16", "compile"]

    @classmethod
    def load(cls, path: Any, *args: Any, **kwargs: Any) -> Self:
        """As SB3's, with the settings that it is given checked like the constructor's."""
        DTQNSettings(**DTQNSettings.among(kwargs))
        return super().load(path, *args, **kwargs)

    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        with owning_buffers(self):
            own = self.replay_buffer
            super().load_replay_buffer(path, truncate_last_traj)
        try:
            check_fit(self.replay_buffer, own)
        except ValueError:
            self.replay_buffer = own
            raise


# So that `help`, notebooks and the zoo see each setting as an argument.
vars(DTQN.__init__)["__signature__"] = Signature(
    [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "policy", "env")]
    + [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=field.default) for name, field in _SETTINGS.items()]
)
