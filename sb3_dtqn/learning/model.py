"""The half of ``DTQN`` that doesn't train: its settings, its parts, and saving and loading them."""

import io
import warnings
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any, ClassVar, Self, cast

from stable_baselines3 import DQN
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, TrainFreq
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.actions import check_discrete
from sb3_dtqn.checks import check_format
from sb3_dtqn.envs.masks import MaskReader
from sb3_dtqn.envs.usable import prepared
from sb3_dtqn.learning.actor import Actor
from sb3_dtqn.learning.defaults import with_auto_defaults
from sb3_dtqn.learning.environments import Environments
from sb3_dtqn.learning.learner import Learner
from sb3_dtqn.learning.objectives import SWITCHABLE
from sb3_dtqn.learning.progress import Progress
from sb3_dtqn.learning.requirements import (
    buffer_arguments,
    check_actions,
    check_batch_size,
    check_observations,
    fitted_to_lists,
    has_own_buffer,
    may_have_choices,
    policy_arguments,
    suitable_batch_size,
    with_choices,
)
from sb3_dtqn.learning.reward_scale import RewardScale
from sb3_dtqn.learning.settings import DQNSettings, DTQNSettings
from sb3_dtqn.migrations.models import upgrade_model
from sb3_dtqn.nets.auto import AutoPolicy
from sb3_dtqn.nets.history import check_window
from sb3_dtqn.nets.policies import ConvPolicy, HistoryPolicy, MultiInputPolicy, QPolicy
from sb3_dtqn.replay.buffer import SequentialReplayBuffer, check_fit
from sb3_dtqn.sb3.buffers import owning_buffers
from sb3_dtqn.sb3.models import check_first_action
from sb3_dtqn.sb3.rollouts import AnyDiscreteActions
from sb3_dtqn.spaces import window_length

FORMAT = 3
_SETTINGS = DTQNSettings.model_fields
# These settings determine the network's head or the replay buffer, so they can't change once the model is built.
_FIXED = ("loss", "value_range", "n_bins", "dueling", "action_parts", "habit_noise", "buffer_size", "policy_kwargs")
_UNUSED_HOOKS = ("collect_rollouts", "_sample_action", "_store_transition", "_on_step")  # hooks of SB3's loop
_PARTS = ("actor", "learner", "progress", "scale")  # each has get_state and set_state


class Model(DQN, AnyDiscreteActions):
    """The base of ``DTQN``. As in SB3, each setting is an attribute. The parts read the same values in ``settings``."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "AutoPolicy": AutoPolicy,
        "CnnPolicy": ConvPolicy,
        "HistoryPolicy": HistoryPolicy,
        "MlpPolicy": QPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    actor: Actor  # type: ignore[assignment]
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
        settings = dict(**dict(zip(DQNSettings.model_fields, args, strict=False)), **settings)
        if _init_setup_model and policy in ("AutoPolicy", AutoPolicy):  # a loaded model has its own settings
            settings = with_auto_defaults(settings)
        checked = DTQNSettings(**settings)
        checked.warn_if_idle()
        env = prepared(env)
        if hasattr(env, "observation_space"):
            check_discrete(env.action_space)
            # In both cases, SB3's own error would steer the user away from HistoryPolicy.
            if policy == "HistoryPolicy":
                check_window(env.observation_space)
            elif policy in ("MlpPolicy", "CnnPolicy") and window_length(env.observation_space):
                raise ValueError(f'Under HistoryWrapper, use "HistoryPolicy", not "{policy}"')
        values = {**dict(checked), "replay_buffer_class": checked.replay_buffer_class or SequentialReplayBuffer}
        super().__init__(policy, env, **DQNSettings.among(values), _init_setup_model=False)
        vars(self).update({**values, **vars(self)}, format_version=FORMAT)
        self._updates_due = 0
        self.paced_envs: int | None = getattr(self, "n_envs", None)  # the n_envs that train_freq was chosen for
        if _init_setup_model:
            self._setup_model()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if hooks := sorted(vars(cls).keys() & _UNUSED_HOOKS):
            raise TypeError(
                f"DTQN has its own loop, which would never call {cls.__name__}.{hooks[0]}. Use a callback, a wrapper "
                "around the environment, or a replay_buffer_class"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        """Checks a setting that is assigned, and passes it on to the parts that read it."""
        is_built = name in _SETTINGS and "learner" in vars(self)
        if is_built:
            self._check_assignment(name, value)
        if name in _SETTINGS and "settings" in vars(self):
            vars(self.settings)[name] = value
        super().__setattr__(name, value)
        if is_built:
            self._follow_assignment(name, value)

    def _check_assignment(self, name: str, value: Any) -> None:
        DTQNSettings(**{name: value})
        before = getattr(self, name)
        switches_loss = name == "loss" and value in ("huber", "mse") and self.learner.can_switch_loss
        adds_lives = name == "lost_life_value" and before is None and value is not None
        if adds_lives or (name in _FIXED and not switches_loss and value != before):
            raise ValueError(f"{name} can't change once the model is built: make a new model")
        if name in ("n_steps", "prioritized_replay"):
            buffer_arguments(self.settings.model_copy(update={name: value}), windows=False)

    def _follow_assignment(self, name: str, value: Any) -> None:
        """Updates what is derived from a setting, such as a schedule. Most settings are read where they are used."""
        if name == "learning_rate":
            self._setup_lr_schedule()
        elif name in ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction"):
            ends = self.exploration_initial_eps, self.exploration_final_eps
            self.exploration_schedule = LinearSchedule(*ends, self.exploration_fraction)
        elif name == "batch_size" and value == "auto":
            self.batch_size = suitable_batch_size(self.q_net.features_extractor)
        elif name == "train_freq":
            self._convert_train_freq()
        elif name == "loss" and value in ("huber", "mse"):
            self.learner.own_objective = SWITCHABLE[value]
        elif name in ("n_steps", "gamma") and has_own_buffer(self.settings):
            setattr(self.replay_buffer, name, value)  # so that its own samples follow the model

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return prepared(DQN._wrap_env(prepared(env), verbose, monitor_wrapper))  # SB3 may add a Monitor between

    def _setup_model(self) -> None:
        """Builds a new model, or one whose attributes ``load`` has just filled in."""
        check_format("This model", self.format_version, FORMAT)
        upgrade_model(vars(self))
        self.format_version = FORMAT
        self.settings = settings = DTQNSettings.model_construct(**DTQNSettings.among(vars(self)))
        self._calibrating = windows = issubclass(self.policy_class, HistoryPolicy)
        if self.action_masking is None and has_own_buffer(settings) and self.env and MaskReader(self.env).asks:
            self.action_masking = True  # masks in an info or an observation show only after the first reset
        check_actions(settings, self.action_space, self.policy_class)
        if issubclass(self.policy_class, AutoPolicy):  # the choice is saved, so loading doesn't repeat it
            actions = self.action_space if may_have_choices(settings, self.policy_class) else None
            self.policy_kwargs = self.policy_class.choose(self.observation_space, self.policy_kwargs, actions)
        self.policy_kwargs = with_choices(settings, self.policy_class, self.action_space)
        self.replay_buffer_kwargs = buffer_arguments(settings, windows)
        check_batch_size(settings, self.observation_space, self.action_space)
        check_observations(settings, self.observation_space, self.env, windows)
        self.policy_kwargs = policy_arguments(settings, self.policy_class, self.env)
        with owning_buffers(self), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`n_steps=")  # SB3 says that a custom buffer ignores it
            super()._setup_model()
        check_first_action(self)
        self._follow_assignment("batch_size", self.batch_size)
        if self.action_masking is None and has_own_buffer(settings):
            self.replay_buffer.looks_for_masks = True

        self.actor = Actor(settings, self.policy, self.policy_kwargs.get("action_parts"))
        self.learner = Learner(settings, self.policy)
        self.progress = Progress(settings)
        # Another class of buffer may give n-step sums, from which no per-step offset can be subtracted.
        # lengths_differ=True turns the offset off.
        self.scale = RewardScale(lengths_differ=not has_own_buffer(settings))
        self.environments: Environments | None = None  # from the first call of learn on
        self._learning = False
        for part in (getattr(self, name) for name in _PARTS):
            part.set_state({name: vars(self).pop(name, fresh) for name, fresh in part.get_state().items()})

    def restart_schedules(self) -> None:
        """Makes the next ``learn`` start the warm-up, epsilon and the learning rate over, as for a new agent."""
        self.num_timesteps, has_learned = 0, bool(self._n_updates or self.progress.annealed)
        self.progress = Progress(self.settings)
        self.progress.annealed = float(has_learned)  # so that its network isn't reset

    def start_new_task(self) -> None:
        """Keeps the network, but clears replay, the reward scale and the learned masks, and restarts the schedules."""
        self.restart_schedules()
        self.replay_buffer.reset()
        self.scale = RewardScale(lengths_differ=not has_own_buffer(self.settings))
        self.learner.legality = None
        self._last_obs = None

    @property
    def reward_scale(self) -> float:
        """The reward that a Q-value of 1 stands for."""
        return self.scale.unit

    @property
    def reward_offset(self) -> float:
        """What is subtracted from each reward before scaling. It is 0 unless all rewards cluster far from 0."""
        return self.scale.offset

    @property
    def loss_switches(self) -> list[dict[str, Any]]:
        """The step, new loss and reason of each switch so far."""
        return self.learner.switches

    def save(self, path: str | Path | io.BufferedIOBase, *args: Any, **kwargs: Any) -> None:
        """Saves as SB3 does. SB3 stores only attributes, so the parts' state is set as attributes during the call."""
        state = {name: value for part in _PARTS for name, value in getattr(self, part).get_state().items()}
        vars(self).update(state)
        try:
            super().save(path, *args, **kwargs)
        finally:
            for name in state:
                del vars(self)[name]

    def _excluded_save_params(self) -> list[str]:
        rebuilt = [*_PARTS, "settings", "environments", "_learning", "_calibrating"]
        # bf16 and compile suit a machine, not a model: ask for them again with load(..., bf16=True).
        return [*super()._excluded_save_params(), *rebuilt, "bf16", "compile"]

    @classmethod
    def load(cls, path: Any, env: Any = None, *args: Any, **kwargs: Any) -> Self:
        """Loads as SB3 does, and checks the settings. An agent that picks from a list accepts any number of actions."""
        DTQNSettings(**DTQNSettings.among(kwargs))
        if str(path).endswith(".safetensors"):
            raise ValueError(f"{path} is an agent's file, and not one of SB3's zips: open it with sb3_dtqn.load_agent")
        if isinstance(env, type):
            env = env()
        if env is not None:
            env, spaces = fitted_to_lists(path, cls._wrap_env(env))
            kwargs["custom_objects"] = {**spaces, **(kwargs.get("custom_objects") or {})}
        model = super().load(path, env, *args, **kwargs)
        if {"train_freq", "gradient_steps"} & {*kwargs, *(kwargs.get("custom_objects") or ())}:
            model.paced_envs = model.n_envs
        model.keep_pace()
        return model

    def keep_pace(self) -> None:
        """Adjusts ``train_freq`` and ``gradient_steps`` when ``n_envs`` changes, to keep the updates per transition."""
        frequency, unit = cast(TrainFreq, self.train_freq)
        if self.paced_envs not in (None, self.n_envs) and unit.value == "step" and self.gradient_steps > 0:
            steps = frequency * self.paced_envs / self.n_envs  # vector steps that collect as many transitions as before
            self.train_freq = max(round(steps), 1)
            self.gradient_steps = max(round(self.gradient_steps * max(round(steps), 1) / steps), 1)
        self.paced_envs = self.n_envs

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
vars(Model.__init__)["__signature__"] = Signature(
    [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "policy", "env")]
    + [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=field.default) for name, field in _SETTINGS.items()]
)
