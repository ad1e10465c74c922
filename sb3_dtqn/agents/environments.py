"""Builds a run's vector environment from its settings, with the zoo's wrappers in the zoo's order."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from rl_zoo3.utils import get_wrapper_class
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecNormalize

from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.envs.atari import get_protocol
from sb3_dtqn.envs.repeat_penalty import monitored
from sb3_dtqn.envs.threaded import ThreadedAtari
from sb3_dtqn.envs.usable import prepared
from sb3_dtqn.envs.vector import WorkerVecEnv
from sb3_dtqn.sb3 import zoo
from sb3_dtqn.sb3.models import with_channels_first
from sb3_dtqn.sb3.subproc import DetachedVecEnv

_PIXEL_WRAPPER = "sb3_dtqn.AtariPreprocessing"


def make_environments(
    spec: RunSpec,
    maker: Callable[..., gym.Env] | VecEnv,
    n_envs: int,
    folder: Path | None,
    append: bool,
    evaluation: bool,
) -> VecEnv:
    """:param maker: makes one bare environment from the entry's ``env_kwargs``"""
    entry = spec.entry.given
    env_kwargs = {**entry.get("env_kwargs", {}), **(spec.eval_env_kwargs if evaluation else {})}
    monitor_dir = None if folder is None else str(folder)
    monitor_kwargs = _keywords(entry.get("monitor_kwargs"))
    if append:
        monitor_kwargs["override_existing"] = False

    if isinstance(maker, VecEnv):
        if unmet := [name for name in ("env_kwargs", "env_wrapper") if entry.get(name)]:
            raise ValueError(f"{unmet[0]} can't change environments that are already made: give a function for each")
        env = monitored(maker)
    elif spec.vec_env == "ale":
        env = _threaded(spec, n_envs, env_kwargs, monitor_dir, monitor_kwargs)
    else:
        env = make_vec_env(
            maker,
            n_envs,
            spec.seed,
            monitor_dir=monitor_dir,
            wrapper_class=partial(_made_usable, get_wrapper_class(entry)),
            env_kwargs=env_kwargs,
            vec_env_cls=_vector_class(spec, maker, evaluation),
            monitor_kwargs=monitor_kwargs,
        )
    if wrap := get_wrapper_class(entry, "vec_env_wrapper"):
        env = wrap(env)  # type: ignore[arg-type, assignment]
    env = _normalized(env, spec, evaluation)
    if "frame_stack" in entry:
        env = VecFrameStack(env, entry["frame_stack"])
    return with_channels_first(env)


def _vector_class(spec: RunSpec, maker: Any, evaluation: bool) -> Any:
    if spec.vec_env == "subproc":
        return DetachedVecEnv
    if spec.vec_env == "dummy" or spec.algo != "dtqn" or evaluation:
        return DummyVecEnv
    function = gym.spec(spec.env).entry_point if spec.env in gym.registry else maker.__wrapped__
    return partial(WorkerVecEnv, sources=[function, *_leaves([spec.entry.env_kwargs, spec.entry.env_wrapper])])


def _leaves(value: Any) -> list[Any]:
    """Flattens a setting's nested dicts and lists into their keys and values.

    The containers are left out because they are the run's own copies, which the user's program doesn't share.
    """
    if isinstance(value, dict):
        value = [*value.keys(), *value.values()]
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list) else [value]


def _keywords(setting: Any) -> dict[str, Any]:
    """Returns keyword arguments that a config gives as a mapping or as Python code. True and None mean no arguments."""
    if isinstance(setting, str):
        setting = zoo.evaluate(setting)
    return dict(setting) if isinstance(setting, dict) else {}


def _made_usable(own_wrapper: Any, env: gym.Env) -> gym.Env:
    """Applies the config's wrappers before ours, since they may need or encode observations that ours would drop."""
    return prepared(own_wrapper(env) if own_wrapper else env)


def _normalized(env: VecEnv, spec: RunSpec, evaluation: bool) -> VecEnv:
    entry = spec.entry.given
    # A run that starts from a .zip model continues with its VecNormalize statistics. They are a pickle, so they are
    # never loaded for a .safetensors file.
    statistics = Path(spec.trained_agent).parent / spec.env_name / "vecnormalize.pkl"
    if spec.trained_agent.lower().endswith(".zip") and statistics.exists():
        print("Loading saved VecNormalize stats")
        normalize = VecNormalize.load(str(statistics), env)
    elif entry.get("normalize") or entry.get("normalize") == {}:
        discount = {"gamma": entry["gamma"]} if "gamma" in entry else {}
        normalize = VecNormalize(env, **{**_keywords(entry["normalize"]), **discount})
    else:
        return env
    if evaluation:
        normalize.training = normalize.norm_reward = False
    return normalize


def _threaded(
    spec: RunSpec, n_envs: int, env_kwargs: dict[str, Any], monitor_dir: str | None, monitor_kwargs: dict[str, Any]
) -> VecEnv:
    """``--vec-env ale``: ale-py's threaded emulators, which do the preprocessing themselves."""
    wrappers = spec.entry.env_wrapper
    wrapper = wrappers[0] if isinstance(wrappers, list) and len(wrappers) == 1 else wrappers
    if wrapper != _PIXEL_WRAPPER and not (isinstance(wrapper, dict) and list(wrapper) == [_PIXEL_WRAPPER]):
        raise ValueError(
            f"--vec-env ale runs no Python wrappers, so env_wrapper must be just {_PIXEL_WRAPPER}, not {wrappers}. "
            "Leave the flag out, or train on pixels with --conf-file dtqn/conv"
        )
    protocol = get_protocol(**(wrapper[_PIXEL_WRAPPER] if isinstance(wrapper, dict) else {}))
    threads = spec.num_threads if spec.num_threads > 0 else None
    env = ThreadedAtari(spec.env, n_envs, protocol, env_kwargs, monitor_dir, num_threads=threads, **monitor_kwargs)
    env.seed(spec.seed)
    return env
