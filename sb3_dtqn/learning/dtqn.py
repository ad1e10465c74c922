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
from sb3_dtqn.envs.masks import MaskReader, as_masks, masks_unasked
from sb3_dtqn.envs.usable import prepared
from sb3_dtqn.learning.explorer import Explorer
from sb3_dtqn.learning.feed import sample_transitions
from sb3_dtqn.learning.fitting import (
    buffer_arguments,
    check_actions,
    check_observations,
    fitted_to_lists,
    has_own_buffer,
    keep_masks,
    policy_arguments,
)
from sb3_dtqn.learning.reward_scale import RewardScale
from sb3_dtqn.learning.settings import DQNSettings, DTQNSettings, warn_of_short_run
from sb3_dtqn.learning.td import q_values
from sb3_dtqn.learning.update import Draw, Update
from sb3_dtqn.migrations.models import upgrade_model
from sb3_dtqn.nets.auto import AutoPolicy
from sb3_dtqn.nets.history import HistoryExtractor, check_window
from sb3_dtqn.nets.policies import ConvPolicy, HistoryPolicy, MultiInputPolicy, QPolicy
from sb3_dtqn.replay.buffer import MASKS, NEXT_MASKS, SequentialReplayBuffer, check_fit
from sb3_dtqn.replay.trajectories import Trajectories
from sb3_dtqn.sb3.buffers import owning_buffers
from sb3_dtqn.sb3.models import check_first_action, offline_updates
from sb3_dtqn.sb3.rollouts import AnyDiscreteActions, WholeSteps
from sb3_dtqn.spaces import as_stored, window_length

FORMAT = 2
_SETTINGS = DTQNSettings.model_fields
_CALIBRATION_STEPS = 256


class DTQN(DQN, WholeSteps, AnyDiscreteActions):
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
            DTQNSettings(**{name: value})
            self.update.follow_assignment(name, value)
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
        if self.action_masking is None and has_own_buffer(settings) and self.env and MaskReader(self.env).asks:
            self.action_masking = True  # masks of other kinds show only once the environment has been reset
        check_actions(settings, self.action_space, self.policy_class)
        if issubclass(self.policy_class, AutoPolicy):  # the choice is saved, and so never made twice
            actions = self.action_space if settings.action_parts is None else None
            self.policy_kwargs = self.policy_class.choose(self.observation_space, self.policy_kwargs, actions)
        self.replay_buffer_kwargs = buffer_arguments(settings, windows)
        check_observations(settings, self.observation_space, self.env, windows)
        self.policy_kwargs = policy_arguments(settings, self.policy_class, self.env)
        with owning_buffers(self), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`n_steps=")  # SB3 says that a custom buffer ignores it
            super()._setup_model()
        check_first_action(self)

        self.update, self.scale = Update(settings, self.policy), RewardScale()
        self.explorer = Explorer(settings, self.update.choices, self.policy_kwargs.get("action_parts"))
        self._legal: Any = None
        self._learning = False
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
        self._learning = True
        try:
            super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        finally:
            self._learning = False
        if self.num_timesteps > self.learning_starts:
            self._warn_of_few_rewards()
        self.update.catch_up(self)
        return self

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if self.action_masking and hasattr(self, "_reader") and self._reader.missed_a_reset:
            self._last_obs = None
        resets = reset_num_timesteps or self._last_obs is None
        if reset_num_timesteps:
            self.explorer.waited = 0.0
        if resets:
            self.explorer.start(self.n_envs)
        self._count_given_rewards()
        ready = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        self._reader: MaskReader = MaskReader(cast(VecEnv, self.env))
        if self.action_masking is None and not has_own_buffer(self.settings):
            self.action_masking = False
        if self.action_masking is not False:
            self._reader.keep_final_masks()
            if resets or self._legal is None or self._reader.asks:
                self._legal = self._reader.find(self._last_obs)
                self._heed_masks(self._legal is not None)
        elif self._reader.offers_any(self._last_obs):
            warnings.warn(
                "The environment has action masks, but this agent has action_masking=False, or another class of replay "
                "buffer, and will try illegal actions too",
                stacklevel=2,
            )
        return ready

    def _heed_masks(self, found: bool) -> None:
        if found and self.action_masking is None:
            self.action_masking = True
            self.replay_buffer_kwargs = buffer_arguments(self.settings, self.update.windows)
            keep_masks(self.replay_buffer)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Epsilon-greedy actions, with a coin for each environment where DQN throws one for all.

        :param action_masks: True for each legal action, with a row for each observation. Only those are chosen. An
            agent that masks finds them by itself in the observation, and under SB3's ``evaluate_policy``.
        """
        if action_masks is None and self.action_masking:
            action_masks = masks_unasked(observation, self.explorer.choices)
        observation = as_stored(self.observation_space, observation)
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
            if explorer.is_plain:
                return super()._sample_action(self.num_timesteps + at_random, *args, **kwargs)
            values = np.zeros((self.n_envs, explorer.choices.n_columns))
            if not at_random:
                values = self._values(partial(q_values, self.q_net), self._last_obs)[0]
                values = explorer.habits.perturb(values) if explorer.habits else values
        masks = self._reader.everything() if self._legal is None else self._legal
        actions = explorer.act(values, masks, 1.0 if at_random else self.exploration_rate)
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
        if self.action_masking is None:  # some environments give masks with each step, and none at a reset
            self._heed_masks(self._reader.find(new_obs, infos, dones) is not None)
            self.action_masking = bool(self.action_masking)
        if self.action_masking:
            before = self._reader.everything() if self._legal is None else self._legal
            self._legal = self._reader.read(new_obs, infos, dones)
            after = self._reader.successors(before, self._legal, infos)
            infos = [{**info, MASKS: before[i], NEXT_MASKS: after[i]} for i, info in enumerate(infos)]
        self._count_rewards(reward)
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

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Makes so many updates. Outside ``learn``, it trains on whatever has been added to the replay buffer.

        The learning rate then follows its schedule over this call, and the target network is refreshed as often for
        each update as it is in ``learn``.
        """
        left = self._current_progress_remaining
        draw = partial(self._draw, batch_size or self.batch_size, 1 - (1 - self.settings.priority_beta) * left)
        if self._learning:
            if not self.explorer.awaits_rewards(left):
                self._warn_of_few_rewards()
                self._update(draw, gradient_steps)
            return
        self._count_given_rewards()
        for _ in offline_updates(self, gradient_steps):
            self._update(draw, 1)

    def _update(self, draw: Draw, gradient_steps: int) -> None:
        if self._calibrating:
            self._calibrate()
        self.update.train(self, draw, gradient_steps, self.reward_scale)

    def _count_given_rewards(self) -> None:
        """A model that has had no reward of its own takes its unit from those that the user has put in the buffer."""
        if not self.explorer.rewards_seen and (filled := self.replay_buffer.size()):
            rewards, normalize = self.replay_buffer.rewards[:filled].ravel(), self.get_vec_normalize_env()
            self._count_rewards(rewards if normalize is None else normalize.normalize_reward(rewards))

    def _count_rewards(self, rewards: np.ndarray) -> None:
        self.explorer.rewards_seen += int(np.count_nonzero(rewards))
        if self.update.objective.scales_rewards:
            self.scale.observe(rewards)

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

    def _draw(self, batch_size: int, beta: float) -> tuple[Trajectories, float | np.ndarray]:
        buffer, settings, normalize = self.replay_buffer, self.settings, self._vec_normalize_env
        marked = self.action_masking or settings.lost_life_value is not None
        needs_trajectories = marked or settings.prioritized_replay or self.update.windows
        if type(buffer).sample is not SequentialReplayBuffer.sample and not needs_trajectories:
            return sample_transitions(buffer, batch_size, normalize, self.gamma)  # it samples in its own way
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
        parts = ["settings", "update", "explorer", "scale", "_reader", "_legal", "_learning", "_calibrating"]
        return [*super()._excluded_save_params(), *parts, "bf16", "compile"]

    @classmethod
    def load(cls, path: Any, env: Any = None, *args: Any, **kwargs: Any) -> Self:
        """As SB3's, with its settings checked. An agent that picks from a list takes any number of actions."""
        DTQNSettings(**DTQNSettings.among(kwargs))
        if env is not None:
            env, spaces = fitted_to_lists(path, cls._wrap_env(env))
            kwargs["custom_objects"] = {**spaces, **(kwargs.get("custom_objects") or {})}
        return super().load(path, env, *args, **kwargs)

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
