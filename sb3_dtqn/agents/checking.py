"""Making a ``RunSpec`` that is known to work, before any file is written."""

import importlib
import warnings
from contextlib import closing, redirect_stdout
from inspect import Parameter, signature
from math import prod
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.actions import CONTINUOUS_ADVICE, is_discrete
from sb3_dtqn.agents.build import Builder
from sb3_dtqn.agents.layout import steps_of
from sb3_dtqn.agents.pretrained import config_for_model, with_its_bins, with_its_envs, with_its_network
from sb3_dtqn.callbacks.epsilon import EpisodeEpsilonCallback, EvalEpsilonCallback
from sb3_dtqn.callbacks.loss_switch import DTQNCallback, LossSwitchCallback
from sb3_dtqn.checks import check_choice, check_memory, check_number
from sb3_dtqn.config.lookup import is_atari
from sb3_dtqn.config.packaged import ALGORITHMS, choose_config, full_path
from sb3_dtqn.config.spec import NoSettingsFault, RunSpec, check_budget, naming_places, read_spec
from sb3_dtqn.config.variants import Variant
from sb3_dtqn.envs.masks import has_masks
from sb3_dtqn.envs.usable import check_not_normalised
from sb3_dtqn.nets.policies import QPolicy
from sb3_dtqn.nets.q_network import HEAD_ARGUMENTS
from sb3_dtqn.replay.buffer import SequentialReplayBuffer
from sb3_dtqn.sb3.rollouts import is_reshaped
from sb3_dtqn.typed import check_keys

_NEED_AN_ALGORITHM = (LossSwitchCallback, DTQNCallback, EpisodeEpsilonCallback, EvalEpsilonCallback)


def make_spec(env: str, conf_file: str | None = None, algo: str | None = None, **flags: Any) -> RunSpec:
    """Reads a config and any flags of ``sb3-dtqn train`` into a ``RunSpec``, and checks that it can be built."""
    return with_its_envs(checked(read_run(env, conf_file, algo, **flags)))


def read_run(env: str, conf_file: str | None = None, algo: str | None = None, **flags: Any) -> RunSpec:
    """Reads a ``RunSpec``, with the checks that need nothing built. A missing or negative seed is drawn at random."""
    for package in flags.get("gym_packages", ()):
        importlib.import_module(package)
    variant = Variant.parse(conf_file)
    algo, config = choose_config(algo, variant.config)
    check_choice("algo", algo, ALGORITHMS)
    config = config_for_model(config, env, model := flags.get("trained_agent"))
    check_budget(flags.get("n_timesteps", -1), flags.get("minutes"), flags.get("clock"), flags.get("vec_env"))
    settings, places = variant.read(config, env, flags)
    if model and not (model.lower().endswith((".zip", ".safetensors")) and Path(model).is_file()):
        raise ValueError(
            f"-i takes the path of a saved model, ending in .zip or .safetensors. There is none at {model}"
        )
    settings = with_its_bins(settings, places, model) if model else settings
    for name in ("tensorboard_log", "trained_agent"):  # a resume may start from another directory
        flags[name] = str(full_path(Path(flags[name]))) if flags.get(name) else ""
    flags["trained_agent_steps"] = steps_of(model) if model else None
    check_number("seed", seed := flags.get("seed", -1))
    flags["seed"] = int(np.random.default_rng().integers(2**32 - 1)) if seed < 0 else seed
    return read_spec(settings, env=env, algo=algo, conf_file=str(config), places=places, **flags)


def checked(spec: RunSpec) -> RunSpec:
    """Checks the run by building a throwaway environment and model, and returns the spec that will be recorded."""
    with naming_places(spec.entry.given, spec.places, spec.conf_file):
        builder = Builder(spec.but(vec_env=spec.vec_env.replace("subproc", "dummy")))
        # PPO checks its batch size against the number of environments, so it needs all of them.
        env = builder.make_env(n_envs=None if spec.algo == "ppo" else 1)
        with closing(env), redirect_stdout(None):  # the real model will print the same messages
            model = checked_model(builder, env, device="cpu", verbose=0)
        return with_its_network(spec, builder.arguments, model) if spec.trained_agent else spec


def checked_model(builder: Builder, env: VecEnv, **overrides: Any) -> Any:
    """Builds the model in that environment, and raises if the two can't train together."""
    _check_actions(builder.spec, env)
    _check_frame_skip(builder.spec, env)
    check_not_normalised(env)
    _check_sizes(builder, env)
    try:
        model = builder.make_model(env, **overrides)
    except (TypeError, ValueError):
        _check_policy_kwargs(builder)  # raises a clearer error if policy_kwargs are at fault
        raise
    _check_model(builder, model)
    for callback in builder.callbacks:
        if isinstance(callback, _NEED_AN_ALGORITHM):
            callback.check(model)
    return model


def _check_model(builder: Builder, model: Any) -> None:
    """Raises for settings that would otherwise fail, or silently go wrong, only once training is under way."""
    switches = any(isinstance(callback, LossSwitchCallback | DTQNCallback) for callback in builder.callbacks)
    our_update = builder.spec.algo == "dtqn" or (builder.spec.algo == "dqn" and switches)
    if np.any(getattr(model.action_space, "start", 0)) and not (our_update and isinstance(model.policy, QPolicy)):
        raise ValueError(f"{type(model).__name__} plays actions from 0, but these are {model.action_space}: use DTQN")
    if not isinstance(model, OffPolicyAlgorithm):
        return
    if builder.spec.entry.n_envs > 1 and "episode" in str(builder.arguments.get("train_freq")):
        raise ValueError("train_freq can count episodes only with one environment: count steps, or set n_envs to 1")
    reshaped = is_reshaped(model.get_vec_normalize_env(), model.observation_space)
    if reshaped and not our_update and not isinstance(model.replay_buffer, SequentialReplayBuffer):
        raise ValueError(
            "normalize doesn't work on stacked or transposed observations with SB3's buffer: "
            "add replay_buffer_class: sb3_dtqn.SequentialReplayBuffer"
        )


def _check_policy_kwargs(builder: Builder) -> None:
    policy = builder.arguments["policy"]
    if isinstance(policy, str):
        check_choice("policy", policy, builder.algorithm.policy_aliases)
        policy = builder.algorithm.policy_aliases[policy]
    known = set(HEAD_ARGUMENTS if issubclass(policy, QPolicy) else ())
    for base in policy.__mro__:  # collect arguments up to the first constructor that takes no **kwargs
        if "__init__" in vars(base):
            parameters = signature(base).parameters
            known |= {name for name, each in parameters.items() if each.kind < Parameter.VAR_KEYWORD}
            known -= {name for name, each in parameters.items() if each.kind is Parameter.VAR_POSITIONAL}
            if all(each.kind is not Parameter.VAR_KEYWORD for each in parameters.values()):
                break
    given = builder.arguments.get("policy_kwargs") or {}
    if not isinstance(given, dict):
        raise ValueError(f"policy_kwargs must be the policy's arguments by name, not {given!r}")
    check_keys(
        given, known - {"observation_space", "action_space", "lr_schedule"}, f"policy_kwargs of {policy.__name__}"
    )


def _check_actions(spec: RunSpec, env: VecEnv) -> None:
    space = env.action_space
    if spec.algo != "ppo" and not is_discrete(space):
        raise NoSettingsFault(f"{spec.env} has continuous actions, or unbounded ones: {space}. {CONTINUOUS_ADVICE}")
    if spec.algo not in ("ppo", "dtqn") and not isinstance(space, gym.spaces.Discrete):
        raise NoSettingsFault(f"{spec.env} has several choices at once, {space}, which need --algo dtqn or ppo")
    if spec.algo != "dtqn" and is_discrete(space) and not is_atari(spec.env) and has_masks(env.unwrapped):
        warnings.warn(
            f"{spec.env} has action masks, which {spec.algo} ignores, so it will try illegal actions", stacklevel=2
        )


def _check_frame_skip(spec: RunSpec, env: VecEnv) -> None:
    if not is_atari(spec.env):
        return
    skip = {**gym.spec(spec.env).kwargs, **spec.entry.env_kwargs}.get("frameskip", 1)
    own_wrapper = env.has_attr("protocol")  # our wrapper takes over the game's own frame skipping
    if skip != 1 and not own_wrapper and any(env.env_is_wrapped(MaxAndSkipEnv)):
        warnings.warn(
            f"{spec.env} skips frames itself (frameskip={skip}), and the config's wrapper skips again, so a step is "
            "16 frames or so, not 4. Use <Game>NoFrameskip-v4, or pass --env-kwargs frameskip:1",
            stacklevel=2,
        )


def _check_sizes(builder: Builder, env: VecEnv) -> None:
    """Raises if a batch, the environments or SB3's replay buffer wouldn't fit in memory. Our buffer checks itself."""
    space, arguments = env.observation_space, builder.arguments
    parts = space.values() if isinstance(space, gym.spaces.Dict) else [space]
    size = sum(prod(part.shape or ()) * np.dtype(part.dtype).itemsize for part in parts)
    if (batch_size := arguments.get("batch_size", 32)) != "auto":
        check_memory(f"batch_size={batch_size}", batch_size * 4 * size)
    elif builder.spec.algo != "dtqn":
        raise ValueError(f"Only DTQN takes batch_size=auto: give {builder.spec.algo} a number")
    check_memory(f"n_envs={builder.spec.entry.n_envs}", builder.spec.entry.n_envs * 4 * size)
    buffer = arguments.get("replay_buffer_class")
    compressed = issubclass(buffer, SequentialReplayBuffer) if buffer else builder.spec.algo == "dtqn"
    if issubclass(builder.algorithm, OffPolicyAlgorithm) and not compressed:
        # This counts only one of SB3's two observation arrays, since memory is allocated only once it is written.
        capacity = arguments.get("buffer_size", signature(builder.algorithm).parameters["buffer_size"].default)
        check_memory(f"buffer_size={capacity}, in SB3's buffer,", capacity * size)
