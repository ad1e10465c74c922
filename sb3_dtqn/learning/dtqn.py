"""The DTQN algorithm."""

import io
from inspect import signature
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium.spaces import flatdim
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.checks import check_choice, check_format, check_memory
from sb3_dtqn.compat.buffers import owning_buffers
from sb3_dtqn.compat.models import check_first_action
from sb3_dtqn.compat.torch import has_native_bf16
from sb3_dtqn.envs.joystick import switches
from sb3_dtqn.envs.masks import has_masks, prepare_masks
from sb3_dtqn.envs.sprites import check_not_normalised
from sb3_dtqn.envs.usable import prepared
from sb3_dtqn.learning.actor import Actor
from sb3_dtqn.learning.habits import Habits
from sb3_dtqn.learning.loss_switch import LossSwitch
from sb3_dtqn.learning.migrations import upgrade_model
from sb3_dtqn.learning.objectives import Objective, make_objective
from sb3_dtqn.learning.reward_scale import RewardScale
from sb3_dtqn.learning.settings import check_settings, warn_of_idle_settings, warn_of_short_run
from sb3_dtqn.nets.auto import AutoPolicy
from sb3_dtqn.nets.heads import Histogram
from sb3_dtqn.nets.history import HistoryExtractor, check_window
from sb3_dtqn.nets.policies import ConvPolicy, HistoryPolicy, MultiInputPolicy, QPolicy
from sb3_dtqn.replay.buffer import SequentialReplayBuffer, check_fit, check_same_n_steps
from sb3_dtqn.replay.trajectories import Trajectories
from sb3_dtqn.spaces import MAX_CHANNELS, frame_layout, is_sb3_image, window_length

FORMAT = 2
_DQN_ARGUMENTS = [name for name in signature(DQN).parameters if name != "_init_setup_model"]
_CALIBRATION_STEPS = 256
_BF16_PARAMETERS = 250_000  # a smaller network spends more on converting to bfloat16 than it gains

SelfDTQN = TypeVar("SelfDTQN", bound="DTQN")


class DTQN(Actor):
    """SB3's DQN with the usual improvements and a faster update. Takes all of DQN's arguments, and these:

    :param policy: ``"AutoPolicy"`` (a network that suits the observations),
        ``"CnnPolicy"`` (the small conv transformer, or any ``features_extractor_class``),
        ``"HistoryPolicy"`` (memory, under ``HistoryWrapper``), ``"MlpPolicy"`` or ``"MultiInputPolicy"``
    :param n_steps: the length of the returns. It and ``gamma`` may be assigned at any time.
    :param double_q: let the online network choose the action that the target network values
    :param dueling: end the network in a value and advantages
    :param prioritized_replay: draw transitions in proportion to ``|TD error| ** priority_alpha``
    :param priority_alpha: 0 is uniform, 1 fully proportional
    :param priority_beta: the importance-sampling exponent at the start; it rises to 1 by the end of training
    :param random_shift: move each training image by up to this many pixels
    :param terminal_value: the value of a terminal state. Below 0, it makes ending an episode (losing a life) costly.
    :param lost_life_value: takes its place where the step's info has ``lost_life``, as ``AtariPreprocessing`` gives it
    :param loss: ``"huber"``, ``"mse"``, ``"auto"`` for the rule of ``LossSwitchCallback``,
        ``"hl_gauss"``, which learns each Q-value as a histogram and needs ``value_range``, or your own ``Objective``
    :param value_range: the lowest and highest Q-value that the histogram can express. ``"auto"`` suits rewards of
        any size: it counts values in units of the mean reward, and makes the bins wider far from zero.
    :param n_bins: the histogram's number of bins
    :param action_parts: learn an advantage for each part of an action, not for each action. ``"joystick"`` takes
        Atari's four directions and its button. Otherwise, give a row of 0 and 1 for each action.
    :param habit_noise: above 0, also learn from whole episodes which actions to lean towards in every state.
        It is how far each episode's leaning varies at first, in units of the Q-values' usual spread.
    :param gap_weight: lowers each target by this share of how far its action trails the best one, which widens the
        gaps between Q-values by ``1 / (1 - gap_weight)``
    :param online_gap: take that gap from the online network, which saves a pass through the target network
    :param warm_up_rewards: the warm-up goes on until so many rewards weren't zero, but for at most half of the run
    :param action_masking: choose only among the actions that ``env.action_masks()`` allows; by default, if the
        environment has that method
    :param bf16: train in bfloat16, with float32 weights. ``"auto"`` does so where the hardware makes it faster.
    :param compile: run the update's passes through ``torch.compile``, with CUDA graphs on a GPU
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "AutoPolicy": AutoPolicy,
        "CnnPolicy": ConvPolicy,
        "HistoryPolicy": HistoryPolicy,
        "MlpPolicy": QPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    replay_buffer: ReplayBuffer
    action_parts: Any = None
    habit_noise = 0.0
    _takes_images: bool

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 2.5e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 2_000,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = SequentialReplayBuffer,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 5,
        target_update_interval: int = 1_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.01,
        max_grad_norm: float | None = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double_q: bool = False,
        dueling: bool = True,
        prioritized_replay: bool = False,
        priority_alpha: float = 0.5,
        priority_beta: float = 0.4,
        random_shift: int = 0,
        terminal_value: float = 0.0,
        lost_life_value: float | None = None,
        loss: str | Objective = "huber",
        value_range: tuple[float, float] | str | None = None,
        n_bins: int = 51,
        action_parts: Any = None,
        habit_noise: float = 0.0,
        gap_weight: float = 0.0,
        online_gap: bool = False,
        warm_up_rewards: int = 0,
        action_masking: bool | None = None,
        bf16: bool | str = False,
        compile: bool = False,
    ) -> None:
        given = {**locals(), "replay_buffer_class": replay_buffer_class or SequentialReplayBuffer}
        check_settings(given)
        warn_of_idle_settings(given)
        if hasattr(env, "observation_space"):  # SB3's own advice would lead away from memory in both cases
            if policy == "HistoryPolicy":
                check_window(env.observation_space)
            elif policy in ("MlpPolicy", "CnnPolicy") and window_length(env.observation_space):
                raise ValueError(f'Under HistoryWrapper, use "HistoryPolicy", not "{policy}"')
        super().__init__(**{name: given[name] for name in _DQN_ARGUMENTS}, _init_setup_model=False)
        self.format_version = FORMAT
        self.double_q, self.dueling, self.random_shift, self.loss = double_q, dueling, random_shift, loss
        self.terminal_value, self.prioritized_replay = terminal_value, prioritized_replay
        self.priority_alpha, self.priority_beta = priority_alpha, priority_beta
        self.value_range, self.n_bins = value_range, n_bins
        if action_masking is None and _init_setup_model:  # a model that is being loaded keeps its own
            action_masking = self._has_own_buffer and self.env is not None and has_masks(self.env)
        self.lost_life_value, self.action_masking = lost_life_value, bool(action_masking)
        self.action_parts, self.habit_noise = action_parts, habit_noise
        self.gap_weight, self.online_gap, self.warm_up_rewards = gap_weight, online_gap, warm_up_rewards
        self.bf16, self.compile = bf16, compile
        if _init_setup_model:
            self._setup_model()

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return Actor._wrap_env(prepared(env), verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        check_format("This model", self.format_version, FORMAT)
        upgrade_model(vars(self))
        self.format_version = FORMAT
        if issubclass(self.policy_class, AutoPolicy):  # the choice is saved, and so never made twice
            self.policy_kwargs = self.policy_class.choose(self.observation_space, self.policy_kwargs)
        self._has_history = self._calibrating = issubclass(self.policy_class, HistoryPolicy)
        self._adopt_buffer_horizon()
        self._check_options()
        if self._has_history:
            self._check_history()
        self._configure_replay()
        self._configure_head()
        if self._own_objective().scales_rewards and self.scale is None:
            self.scale = RewardScale()
        if self.loss == "auto" and self.loss_switch is None:
            self.loss_switch = LossSwitch()
        n_steps, self.n_steps = self.n_steps, 1  # or SB3 would warn that a custom buffer ignores it
        with owning_buffers(self):
            super()._setup_model()
        self.n_steps = n_steps
        check_first_action(self)
        if self.habit_noise and self.habits is None:
            parts = self.policy_kwargs.get("action_parts") or np.eye(self.action_space.n)
            self.habits = Habits(np.array(parts), self.habit_noise)
        large = sum(parameter.numel() for parameter in self.q_net.parameters()) >= _BF16_PARAMETERS
        self._bf16_pays = large and has_native_bf16(self.device)

    def __setattr__(self, name: str, value: Any) -> None:
        """Passes ``n_steps`` and ``gamma`` on to the buffer, so that its samples follow the model."""
        if name in ("n_steps", "gamma") and (buffer := vars(self).get("replay_buffer")) is not None:
            check_settings({name: value})
            self._check_buffer(value if name == "n_steps" else 1)
            if isinstance(buffer, SequentialReplayBuffer):
                setattr(buffer, name, value)
        super().__setattr__(name, value)

    def _check_buffer(self, n_steps: int) -> None:
        if not self._has_own_buffer and (self.prioritized_replay or n_steps > 1):
            raise ValueError(
                "prioritized_replay and n_steps need SequentialReplayBuffer: "
                "leave replay_buffer_class out, or pass n_steps=1 and prioritized_replay=False"
            )

    def _adopt_buffer_horizon(self) -> None:
        """``replay_buffer_kwargs`` may give them too, and would otherwise undo an assignment at the next load."""
        if self._has_own_buffer:
            kwargs = self.replay_buffer_kwargs = dict(self.replay_buffer_kwargs)
            n_steps, gamma = kwargs.pop("n_steps", None), kwargs.pop("gamma", None)
            if n_steps is not None:
                check_same_n_steps(self.n_steps, n_steps)
                self.n_steps = n_steps
            if gamma is not None and self.n_steps != 1:  # a single step is discounted by the model's
                self.gamma = gamma

    def _configure_replay(self) -> None:
        """Has the buffer keep what these options need of each step."""
        if self.action_masking and self.env is not None:
            prepare_masks(self.env)
        kept = {"keep_masks": self.action_masking, "keep_lives": self.lost_life_value is not None}
        kept = {name: True for name, wanted in kept.items() if wanted}
        if kept and not self._has_own_buffer:
            raise ValueError(
                "action_masking and lost_life_value need SequentialReplayBuffer: leave replay_buffer_class out"
            )
        self.replay_buffer_kwargs = {**self.replay_buffer_kwargs, **kept}

    @property
    def _has_own_buffer(self) -> bool:
        return issubclass(self.replay_buffer_class, SequentialReplayBuffer)  # type: ignore[arg-type]

    @property
    def _needs_marks(self) -> bool:
        return self.action_masking or self.lost_life_value is not None

    @property
    def _uses_bf16(self) -> bool:  # type: ignore[override]
        return self._bf16_pays if self.bf16 == "auto" else bool(self.bf16)

    @property
    def _image_shift(self) -> int | None:  # type: ignore[override]
        return self.random_shift if self._takes_images else None

    def _own_objective(self) -> Objective:
        return make_objective(self.loss, self.value_range, self.n_bins)

    def _configure_head(self) -> None:
        objective = self._own_objective()
        for name in ("terminal_value", "lost_life_value"):
            if (value := getattr(self, name)) and not objective.bounds[0] <= value <= objective.bounds[1]:
                raise ValueError(
                    f"{name}={value} lies outside value_range={self.value_range}, "
                    f"and would be clipped: widen the range, or pass {name}=0"
                )
        head = {"dueling": self.dueling, **objective.policy_kwargs}
        if self.action_parts is not None and self.dueling:
            head["action_parts"] = self._parts_of_actions()
        if self.habit_noise:
            head["habit"] = True
        given = {**self.policy_kwargs, "head": head.get("head")}  # a loaded objective is a copy of its head
        saved = self.policy_kwargs.get("head") or self.policy_kwargs.get("histogram")
        other_bins = isinstance(saved, Histogram | list) and isinstance(self.loss, str)
        other_bins = other_bins and saved not in objective.policy_kwargs.values()
        if other_bins or any(given.get(name, value) != value for name, value in head.items()):
            raise ValueError(
                f"dueling, loss, value_range and action_parts ask for the head {head}, "
                f"but the policy has {self.policy_kwargs}"
            )
        if issubclass(self.policy_class, QPolicy):
            self.policy_kwargs = {**self.policy_kwargs, **head}
        elif any(head.values()):
            raise ValueError(
                f"dueling and loss={self.loss!r} need one of DTQN's policies, not {self.policy_class}: "
                "name the policy with a string, or pass dueling=False and loss='huber'"
            )

    def _parts_of_actions(self) -> list[list[int]]:
        if not isinstance(self.action_parts, str):
            return np.array(self.action_parts, dtype=object).tolist()  # as it comes back from a saved model
        check_choice("action_parts", self.action_parts, ["joystick"])
        if "action_parts" in self.policy_kwargs:  # a saved model's, which may be loaded without its game
            return self.policy_kwargs["action_parts"]
        if self.env is None or not self.env.has_attr("get_action_meanings"):
            raise ValueError("action_parts='joystick' needs an Atari game: pass action_parts=None, or your own rows")
        closed = switches(self.env.env_method("get_action_meanings", indices=0)[0])
        return closed[:, closed.any(axis=0)].astype(int).tolist()

    def _check_options(self) -> None:
        self._check_buffer(self.n_steps)
        check_not_normalised(self.env)
        space: Any = self.observation_space
        check_memory(f"batch_size={self.batch_size}", 4 * self.batch_size * flatdim(space))
        self._takes_images = is_sb3_image(space) and frame_layout(space).shape[0] <= MAX_CHANNELS
        if self.random_shift and not self._takes_images:
            given = "HistoryPolicy's windows" if self._has_history else space
            raise ValueError(
                f"random_shift needs uint8 images of up to {MAX_CHANNELS} channels, not {given}: pass random_shift=0"
            )

    def _check_history(self) -> None:
        check_window(self.observation_space)
        if not self._has_own_buffer:
            raise ValueError(
                "HistoryPolicy learns from SequentialReplayBuffer's windows: leave replay_buffer_class out"
            )
        if self._vec_normalize_env is not None and self._vec_normalize_env.norm_obs:
            raise ValueError("HistoryPolicy scales its own inputs: give VecNormalize norm_obs=False")

    def learn(
        self: SelfDTQN,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DTQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfDTQN:
        if reset_num_timesteps:
            warn_of_short_run(self, total_timesteps)
        super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        if self.num_timesteps > self.learning_starts:
            self._warn_of_few_rewards()
        self.catch_up()
        return self

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may overshoot, and a falling learning rate would go below zero.
        self._current_progress_remaining = max(1 - num_timesteps / total_timesteps, 0.0)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        if self._awaits_rewards:
            return
        self._warn_of_few_rewards()
        if self._calibrating:
            self._calibrate()
        super().train(gradient_steps, batch_size)

    def _calibrate(self) -> None:
        """Scales a fresh HistoryPolicy's inputs to the steps seen so far, for good once there are enough."""
        online, target = self.q_net.features_extractor, self.q_net_target.features_extractor
        self._calibrating = isinstance(online, HistoryExtractor) and not online.calibrated
        if self._calibrating:
            windows: Any = self.replay_buffer.sample(_CALIBRATION_STEPS).observations
            enough = self.replay_buffer.size() * self.n_envs >= _CALIBRATION_STEPS
            for extractor in (online, target):
                extractor.calibrate(windows, final=enough)  # type: ignore[operator]

    def _sample(self, batch_size: int) -> tuple[Trajectories, float | np.ndarray]:
        buffer: Any = self.replay_buffer
        needs_trajectories = self.prioritized_replay or self._has_history or self._needs_marks
        if type(buffer).sample is not SequentialReplayBuffer.sample and not needs_trajectories:
            return super()._sample(batch_size)  # another class, or a subclass that samples in its own way
        beta = (
            1 - (1 - self.priority_beta) * max(self._current_progress_remaining, 0) if self.prioritized_replay else None
        )
        drawn = buffer.sample_trajectories(batch_size, buffer.n_steps, beta, self._vec_normalize_env, self._has_history)
        if self.action_masking and drawn.legal is None:
            raise ValueError("This replay buffer was filled without action_masking, so it holds no masks: leave it out")
        return drawn if self.action_masking else drawn._replace(legal=None, choices=None), buffer.gamma

    @classmethod
    def load(cls: type[SelfDTQN], path: Any, *args: Any, **kwargs: Any) -> SelfDTQN:
        """As SB3's, with the settings that it is given checked like the constructor's."""
        check_settings(kwargs)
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

    def _excluded_save_params(self) -> list[str]:
        # bf16 and compile suit a machine, not a model: ask for them again with load(..., bf16=True).
        derived = ["_has_history", "_takes_images", "_calibrating", "_bf16_pays"]
        return [*super()._excluded_save_params(), *derived, "bf16", "compile"]
