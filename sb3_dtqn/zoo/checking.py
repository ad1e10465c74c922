"""Making a ``RunSpec`` that is known to work, before any file is written."""

import difflib
import importlib
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import replace
from inspect import Parameter, signature
from math import inf, prod
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.envs.registration import load_env_creator
from rl_zoo3.utils import get_class_by_name
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_dtqn.callbacks.epsilon import EpisodeEpsilonCallback, EvalEpsilonCallback
from sb3_dtqn.callbacks.loss_switch import DTQNCallback, LossSwitchCallback
from sb3_dtqn.checks import check_choice, check_count, check_limit, check_memory, check_number
from sb3_dtqn.compat.rollouts import is_reshaped
from sb3_dtqn.envs.make import MAX_ENVS, VEC_ENVS
from sb3_dtqn.envs.sprites import check_not_normalised
from sb3_dtqn.learning.settings import check_settings
from sb3_dtqn.nets.policies import QPolicy
from sb3_dtqn.replay.buffer import SequentialReplayBuffer
from sb3_dtqn.zoo.budget import check_budget
from sb3_dtqn.zoo.build import SCHEDULES, Builder
from sb3_dtqn.zoo.configs import ALGORITHMS, choose_config, read_located_entry, setting_names, short_name
from sb3_dtqn.zoo.pretrained import config_for_model, with_its_envs, with_its_network
from sb3_dtqn.zoo.spec import RunSpec
from sb3_dtqn.zoo.variants import Variant

MAX_FRAME_STACK = 4096
_NEED_AN_ALGORITHM = (LossSwitchCallback, DTQNCallback, EpisodeEpsilonCallback, EvalEpsilonCallback)
# The zoo and SB3 check some input with assert, and meet the rest with whatever Python raises.
_UNUSABLE = (TypeError, AttributeError, ImportError, NameError, SyntaxError, KeyError, AssertionError, RuntimeError)


class _ActionsError(ValueError):
    """No setting is at fault, so none is named."""


def make_spec(
    env: str,
    conf_file: str | None = None,
    algo: str | None = None,
    *,
    seed: int = -1,
    hyperparams: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    n_timesteps: int = -1,
    minutes: float | None = None,
    clock: str | None = None,
    **options: Any,
) -> RunSpec:
    """The checked run of a config and its overrides. A negative seed draws one. ``options`` are the other fields."""
    for package in options.get("gym_packages", ()):
        importlib.import_module(package)
    variant = Variant.parse(conf_file)
    algo, config = choose_config(algo, variant.config)
    check_choice("algo", algo, ALGORITHMS)
    config = config_for_model(config, env, options.get("trained_agent"))
    entry, places = read_located_entry(config, env)
    places.update(dict.fromkeys(hyperparams or {}, "Among the overrides"), **variant.places())
    check_budget(n_timesteps, minutes, clock, options.get("vec_env"))
    options.update(minutes=minutes, clock=clock or "wall")
    settings = variant.apply(
        entry, dict(hyperparams=hyperparams, env_kwargs=env_kwargs, n_timesteps=n_timesteps, minutes=minutes)
    )
    if variant.overrides or variant.label:
        options["variant"] = variant.name(short_name(config) or config.stem)
    for name in ("tensorboard_log", "trained_agent"):  # a resume may start from another directory
        options[name] = str(Path(options[name]).resolve()) if options.get(name) else ""
    check_number("seed", seed, high=2**32 - 1)
    seed = int(np.random.default_rng().integers(2**32 - 1)) if seed < 0 else seed
    spec = RunSpec(env=env, algo=algo, settings=settings, seed=seed, conf_file=str(config), **options)
    return with_its_envs(checked(spec, places), overridden=settings.get("n_envs") != entry.get("n_envs"))


def checked(spec: RunSpec, places: Mapping[str, str] | None = None) -> RunSpec:
    """The run as it will be recorded. Its real classes judge it: one environment and one model are made and dropped.

    :param places: where each setting was written, for the errors
    """
    _check_flags(spec)
    with _naming_places(spec, places or {}):
        _check_entry(spec)
        builder = Builder(replace(spec, vec_env=spec.vec_env.replace("subproc", "dummy")))
        # PPO judges its batch size by the number of environments.
        with closing(builder.make_env(n_envs=None if spec.algo == "ppo" else 1)) as env:
            _check_actions(spec, env)
            _check_frame_skip(spec, env)
            check_not_normalised(env)
            _check_sizes(builder, env)
            try:
                with redirect_stdout(None):  # the real model will say what it chose
                    model = builder.make_model(env, device="cpu", verbose=0)
            except (TypeError, ValueError):
                _check_policy_kwargs(builder)  # which has a clearer message, if the fault is there
                raise
            _check_model(builder, model)
            if spec.trained_agent:
                spec = with_its_network(spec, builder.arguments, model)
            for callback in builder.callbacks:
                if isinstance(callback, _NEED_AN_ALGORITHM) and callback not in _listed(spec.settings.get("callback")):
                    callback.init_callback(model)
    return spec


@contextmanager
def _naming_places(spec: RunSpec, places: Mapping[str, str]) -> Iterator[None]:
    """Puts the file and line of the setting that an error speaks of in front of it."""
    try:
        yield
    except _ActionsError:
        raise
    except (ValueError, MemoryError, gym.error.Error, *_UNUSABLE) as error:
        words = re.findall(r"\w+", str(error))
        holders = ([name for name, value in spec.settings.items() if _holds({name: value}, word)] for word in words)
        key = next((names[0] for names in holders if names), "")
        cause = "" if isinstance(error, ValueError) else "a setting can't be used: "
        raise ValueError(f"{places.get(key, spec.conf_file)}: {cause}{error}") from error


def _holds(value: Any, word: str) -> bool:
    if isinstance(value, dict):
        return any(key == word or _holds(item, word) for key, item in value.items())
    return isinstance(value, list) and any(_holds(item, word) for item in value)


def _check_flags(spec: RunSpec) -> None:
    check_count("seed", spec.seed, minimum=0)
    check_choice("vec_env", spec.vec_env, VEC_ENVS)
    check_count("--n-eval-envs", spec.n_eval_envs)
    check_limit("--n-eval-envs", spec.n_eval_envs, MAX_ENVS, spec.n_eval_envs * 1e6)
    if spec.eval_freq > 0:
        check_count("--eval-episodes", spec.eval_episodes)
    check_device(spec.device)
    if (path := spec.trained_agent) and not (path.lower().endswith((".zip", ".safetensors")) and Path(path).is_file()):
        raise ValueError(f"-i takes the path of a saved model, ending in .zip or .safetensors. There is none at {path}")


def check_device(device: Any) -> None:
    try:
        device == "auto" or th.device(device)
    except RuntimeError as error:
        raise ValueError(f"--device takes auto, cpu, cuda or the like, not {device}") from error


def _check_entry(spec: RunSpec) -> None:
    settings = spec.settings
    _check_keys(settings, setting_names(spec.algo), f"--algo {spec.algo}")
    if missing := {"policy", *([] if spec.minutes else ["n_timesteps"])} - settings.keys():
        raise ValueError(f"the entry for {spec.env} lacks {' and '.join(sorted(missing))}")
    check_number("n_timesteps", settings.get("n_timesteps", 1), 1, 2**63)
    for name, limit, bytes_each in (("n_envs", MAX_ENVS, 1e6), ("frame_stack", MAX_FRAME_STACK, 1e6)):
        check_count(name, settings.get(name, 1))
        check_limit(name, settings.get(name, 1), limit, settings.get(name, 1) * bytes_each)
    if isinstance(normalize := settings.get("normalize"), str) and not normalize.lstrip().startswith(("dict", "{")):
        raise ValueError(f"normalize must be true, false or VecNormalize's arguments, not {normalize!r}")
    _check_booleans(normalize, VecNormalize)
    if settings.get("env_kwargs") and (maker := gym.spec(spec.env).entry_point):
        _check_booleans(settings["env_kwargs"], load_env_creator(maker) if isinstance(maker, str) else maker)
    for name in SCHEDULES:
        _check_schedule(name, settings.get(name, 0))
    check_settings({name: value for name, value in settings.items() if name != "learning_rate"})
    for name in ("env_wrapper", "vec_env_wrapper", "callback"):
        for item in _listed(settings.get(name)):
            _check_part(name, item)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _check_keys(given: Collection[str], known: Collection[str], owner: str) -> None:
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(sorted(known))}"
            raise ValueError(f"{key} is no setting of {owner}. {advice}")


def _check_schedule(name: str, value: Any) -> None:
    """The zoo takes any prefix for ``lin_``, so that ``cos_1e-3`` would silently fall in a straight line."""
    try:
        start = float(value[4:]) if isinstance(value, str) and value.startswith("lin_") else value
        if callable(start) or 0 <= start < inf:
            return
    except (ValueError, TypeError):
        pass
    raise ValueError(f"{name} must be a number such as 1e-4, or lin_1e-4 to fall to zero, not {value!r}")


def _check_part(name: str, item: Any) -> None:
    """A wrapper or callback: its dotted name, or ``{name: arguments}``."""
    if isinstance(item, dict) and (len(item) != 1 or not isinstance(next(iter(item.values())), dict)):
        raise ValueError(f"{name} takes a class's name, with any arguments indented beneath it, not {item}")
    path, arguments = next(iter(item.items())) if isinstance(item, dict) else (item, {})
    if not isinstance(path, str):
        return  # a class or an instance, from Python
    try:
        parameters = signature(get_class_by_name(path)).parameters
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{name} names {path}, which can't be imported as package.Class ({error})") from error
    if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values()):
        _check_keys(arguments, parameters, path)
    _check_booleans(arguments, get_class_by_name(path))


def _check_booleans(arguments: Any, owner: Any) -> None:
    """Other people's classes take any text, ``"false"`` too, for true."""
    for key, value in arguments.items() if isinstance(arguments, dict) else ():
        parameter = signature(owner).parameters.get(key)
        if parameter and isinstance(parameter.default, bool) and isinstance(value, str):
            raise ValueError(f"{key} must be True or False, not {value!r}")


def _check_model(builder: Builder, model: Any) -> None:
    """What would otherwise fail, or go wrong, only once training is under way."""
    switches = any(isinstance(callback, LossSwitchCallback | DTQNCallback) for callback in builder.callbacks)
    our_update = builder.spec.algo == "dtqn" or (builder.spec.algo == "dqn" and switches)
    if getattr(model.action_space, "start", 0) and not (our_update and isinstance(model.policy, QPolicy)):
        raise ValueError(f"{type(model).__name__} plays actions from 0, but these are {model.action_space}: use DTQN")
    if not isinstance(model, OffPolicyAlgorithm):
        return
    if builder.experiment.n_envs > 1 and "episode" in str(builder.arguments.get("train_freq")):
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
    known: set[str] = set()
    for base in policy.__mro__:  # as far as one passes its other arguments on
        if "__init__" in vars(base):
            parameters = signature(base).parameters
            known |= {name for name, each in parameters.items() if each.kind < Parameter.VAR_KEYWORD}
            known -= {name for name, each in parameters.items() if each.kind is Parameter.VAR_POSITIONAL}
            if all(each.kind is not Parameter.VAR_KEYWORD for each in parameters.values()):
                break
    given = builder.arguments.get("policy_kwargs") or {}
    if not isinstance(given, dict):
        raise ValueError(f"policy_kwargs must be the policy's arguments by name, not {given!r}")
    _check_keys(
        given, known - {"observation_space", "action_space", "lr_schedule"}, f"policy_kwargs of {policy.__name__}"
    )


def _check_actions(spec: RunSpec, env: VecEnv) -> None:
    if spec.algo != "ppo" and not isinstance(space := env.action_space, gym.spaces.Discrete):
        continuous = isinstance(space, gym.spaces.Box)
        kind, others = ("continuous", "SAC or PPO") if continuous else ("compound", "PPO")
        raise _ActionsError(
            f"{spec.env} has {kind} actions, {space}, and {spec.algo} can only choose one action from a list. "
            f"Use SB3's {others} with one of our extractors, as in "
            "policy_kwargs=sb3_dtqn.AutoPolicy.choose(env.observation_space), or a config for --algo ppo"
        )


def _check_frame_skip(spec: RunSpec, env: VecEnv) -> None:
    skip = {**gym.spec(spec.env).kwargs, **spec.settings.get("env_kwargs", {})}.get("frameskip", 1)
    own_wrapper = env.has_attr("protocol")  # which takes the skipping over
    if skip != 1 and not own_wrapper and any(env.env_is_wrapped(MaxAndSkipEnv)):
        warnings.warn(
            f"{spec.env} skips frames itself (frameskip={skip}), and the config's wrapper skips again, so a step is "
            "16 frames or so, not 4. Use <Game>NoFrameskip-v4, or pass --env-kwargs frameskip:1",
            stacklevel=2,
        )


def _check_sizes(builder: Builder, env: VecEnv) -> None:
    """Our own buffer checks itself."""
    space, arguments = env.observation_space, builder.arguments
    parts = space.values() if isinstance(space, gym.spaces.Dict) else [space]
    size = sum(prod(part.shape or ()) * np.dtype(part.dtype).itemsize for part in parts)
    check_memory(f"batch_size={arguments.get('batch_size', 32)}", arguments.get("batch_size", 32) * 4 * size)
    check_memory(f"n_envs={builder.experiment.n_envs}", builder.experiment.n_envs * 4 * size)
    buffer = arguments.get("replay_buffer_class")
    compressed = issubclass(buffer, SequentialReplayBuffer) if buffer else builder.spec.algo == "dtqn"
    if issubclass(builder.algorithm, OffPolicyAlgorithm) and not compressed:
        # Only one of SB3's two arrays of observations, since memory that is never written is never taken.
        capacity = arguments.get("buffer_size", signature(builder.algorithm).parameters["buffer_size"].default)
        check_memory(f"buffer_size={capacity}, in SB3's buffer,", capacity * size)
