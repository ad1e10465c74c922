"""Writing an agent to a ``.safetensors`` file."""

import tempfile
from collections.abc import Collection, Mapping
from numbers import Number
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from stable_baselines3 import DQN
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from sb3_dtqn.actions import Choices
from sb3_dtqn.agents import layout
from sb3_dtqn.agents.file import AgentFile
from sb3_dtqn.agents.layout import LEGALITY, NETWORK, REWARDS, STATISTICS, Record, shapes
from sb3_dtqn.agents.make import ORIGINS
from sb3_dtqn.agents.pretrained import OPTIMIZER, network_of
from sb3_dtqn.agents.trust import foreign_modules, with_named_classes
from sb3_dtqn.checkpoints.state import keeping_random_states
from sb3_dtqn.config.values import plain
from sb3_dtqn.envs.unseen import UnseenWrapper
from sb3_dtqn.envs.usable import PadLists
from sb3_dtqn.files import atomic_write
from sb3_dtqn.learning.dtqn import DTQN
from sb3_dtqn.learning.settings import DTQNSettings
from sb3_dtqn.replay.buffer import SequentialReplayBuffer
from sb3_dtqn.sb3.wrappers import stack_depth

# These keys aren't copied from the config. They don't affect how an agent plays, and most can hold code.
_LEFT_OUT = (
    "callback monitor_kwargs learning_rate n_timesteps n_envs bf16 compile "
    "replay_buffer_class replay_buffer_kwargs optimize_memory_usage"
)
_OF_THE_RUN = "seed verbose bf16 compile buffer_size optimize_memory_usage"  # chosen anew when a model is loaded
# These settings determine what DTQN's outputs mean.
_SHAPING = "dueling loss value_range n_bins action_parts habit_noise action_masking gamma gap_weight"
# These wrappers are added automatically when an environment is made, so the file needn't name them.
_UNASKED = (Monitor, UnseenWrapper, OrderEnforcing, PassiveEnvChecker, TimeLimit)


def save_agent(model: DQN, path: str | Path, gym_packages: Collection[str] = ()) -> None:
    """Saves a ``DTQN``'s or ``DQN``'s network and its environment's settings for ``load_agent``, without any pickle.

    If the environment has no id, or has wrappers that no config named, whoever loads the file must supply the
    environment.

    :param gym_packages: the modules that register the environment. The file lists them for whoever loads it.
    """
    if not isinstance(model, DQN):
        raise ValueError(f"save_agent takes a DTQN or a DQN, not {type(model).__name__}")
    if not layout.is_agent_file(path):
        raise ValueError(f"An agent's file must end in {layout.SUFFIX}, unlike {path}")
    env_id, entry, packages = ORIGINS[env] if (env := model.get_env()) in ORIGINS else (*_how_made(env), [])
    env_id = env_id if env_id in gym.registry else layout.NO_ENV
    packages = [*packages, *([gym_packages] if isinstance(gym_packages, str) else gym_packages)]
    write_agent(model, model.get_vec_normalize_env(), env_id, entry, packages, path)


def _how_made(env: VecEnv | None) -> tuple[str, dict[str, Any]]:
    """Infers from an environment's wrappers the id and config entry that would make it again, as far as possible."""
    layer: Any = env
    while isinstance(layer, VecFrameStack | VecMonitor | VecNormalize | VecTransposeImage):
        layer = layer.venv
    if env is None or isinstance(layer, VecEnvWrapper):
        return layout.NO_ENV, {}
    limit: dict[str, Any] = {}
    entry: dict[str, Any] = {"frame_stack": depth} if (depth := stack_depth(env)) > 1 else {}
    if env.has_attr("game_spec"):
        spec, sprites = env.get_attr("game_spec", 0)[0], env.has_attr("sprite_settings")
        arguments = env.get_attr("sprite_settings", 0)[0] if sprites else vars(env.get_attr("protocol", 0)[0])
        entry["env_wrapper"] = [{f"sb3_dtqn.{'AtariSprites' if sprites else 'AtariPreprocessing'}": arguments}]
    else:
        layer = env.unwrapped.envs[0] if isinstance(env.unwrapped, DummyVecEnv) else None
        while isinstance(layer, (*_UNASKED, PadLists)):
            if isinstance(layer, PadLists):
                edges = {} if layer.max_edges is None else {"max_edges": layer.max_edges}
                entry["env_wrapper"] = [{"sb3_dtqn.PadLists": {"max_length": layer.max_length, **edges}}]
            if isinstance(layer, TimeLimit) and layer.spec:
                limit.setdefault("max_episode_steps", layer.spec.max_episode_steps)
            layer = layer.env
        if layer is None or isinstance(layer, gym.Wrapper) or (spec := layer.spec) is None:
            return layout.NO_ENV, entry
    usual = gym.registry[spec.id].kwargs if spec.id in gym.registry else {}
    changed = {
        key: value for key, value in spec.kwargs.items() if key != "render_mode" and repr(value) != repr(usual.get(key))
    }
    return spec.id, {**entry, "env_kwargs": changed | limit}


def write_agent(
    model: Any, normalize: VecNormalize | None, env_id: str, entry: Mapping[str, Any], packages: list[str], path: Any
) -> None:
    """Writes an agent's file, after checking that a temporary copy of it can be loaded."""
    algo = "dtqn" if isinstance(model, DTQN) else "dqn"
    settings = _settings(entry, model, algo, normalize)
    packages = list(dict.fromkeys([*packages, *foreign_modules(settings)]))
    observations, n_actions = shapes(model.observation_space), Choices(model.action_space).n_columns
    steps = model.num_timesteps + (model.progress.earlier_steps if algo == "dtqn" else 0)
    choices, categories = layout.choices_of(model.action_space), layout.categories_of(model.observation_space)
    record = Record(env_id, algo, steps, settings, observations, n_actions, packages, choices, categories)
    parts = {NETWORK: model.q_net.state_dict(), STATISTICS: layout.statistics_of(normalize)}
    if isinstance(model, DTQN):
        parts[LEGALITY] = model.learner.legality.state_dict() if model.learner.legality else {}
        parts[REWARDS] = model.scale.as_tensors() if model.scale.count else {}
    content = layout.encode(record, {prefix + name: part[name] for prefix, part in parts.items() for name in part})
    with tempfile.TemporaryDirectory() as scratch, keeping_random_states():
        (draft := Path(scratch, "agent.safetensors")).write_bytes(content)
        try:
            if env_id:
                AgentFile(draft, packages).load_model(draft, "cpu").env.close()
            else:
                layout.read(draft)[0].trusted_settings(draft, packages)
        except ValueError as error:
            cause = str(error).replace(str(draft), "the file")
            raise ValueError(f"This agent can't be exported as .safetensors: {cause}") from error
    with atomic_write(path) as file:
        file.write(content)
    plays = env_id or "your environment"
    print(f"Saved {path} ({len(content) / 1e6:.1f} MB): the agent for {plays} after {record.steps:,} steps")
    if not env_id:
        print("The file can't name that environment, so load it with load_agent(path, env=...)")
    if packages:
        print(f"Whoever loads it must pass --gym-packages {' '.join(packages)}")


def _training_settings(model: DTQN, entry: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that let a loaded agent continue training as this model would.

    They are read from the model rather than the config, because the user may have assigned new values since.
    """
    settings: dict[str, Any] = {}
    for name, field in DTQNSettings.model_fields.items():
        value = getattr(model, name)
        if isinstance(value, Number) and name not in _OF_THE_RUN.split() and (name in entry or value != field.default):
            settings[name] = value
    settings.update(n_envs=model.n_envs, gradient_steps=model.gradient_steps)
    frequency, unit = cast(TrainFreq, model.train_freq)
    settings["train_freq"] = [frequency, unit.value]
    rate = model.learning_rate
    if isinstance(rate, Number):
        settings["learning_rate"] = rate
    elif isinstance(rate, LinearSchedule) and (rate.end, rate.end_fraction) == (0, 1):
        settings["learning_rate"] = f"lin_{rate.start}"
    elif isinstance(entry.get("learning_rate"), str):  # the model holds only the schedule made from this text
        settings["learning_rate"] = entry["learning_rate"]
    return settings


def _settings(entry: Mapping[str, Any], model: Any, algo: str, normalize: Any) -> dict[str, Any]:
    """Returns the settings to store: the config entry's, as plain values.

    Those that a config may give as Python code are read from the model and from ``normalize`` instead.
    """
    settings = {key: value for key, value in entry.items() if key not in _LEFT_OUT.split()}
    network = network_of(model, algo)
    network["policy_kwargs"] = {key: value for key, value in network["policy_kwargs"].items() if key not in OPTIMIZER}
    settings.update(network, normalize=False)
    if algo == "dtqn":  # store the resolved values, since a later release might resolve them differently
        settings.update({name: getattr(model, name) for name in _SHAPING.split()})
        settings.update(_training_settings(model, entry))
    if normalize is not None and normalize.norm_obs:
        kept = {name: getattr(normalize, name) for name in ("clip_obs", "epsilon", "norm_obs_keys")}
        settings["normalize"] = {**kept, "norm_reward": False}
    if model.replay_buffer_class is SequentialReplayBuffer:  # SB3's default buffer would need gigabytes
        settings["replay_buffer_class"] = SequentialReplayBuffer
    else:
        settings.update(buffer_size=min(model.buffer_size, 10_000))
    for key, value in with_named_classes(settings).items():
        try:
            settings[key] = plain(value)
        except ValueError as error:
            raise ValueError(f"This agent can't be exported as .safetensors, because of its {key}. {error}") from error
    return settings
