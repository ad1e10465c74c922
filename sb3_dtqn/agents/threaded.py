"""``--vec-env ale``: threaded emulators in place of the zoo's wrapped environments."""

from collections.abc import Callable
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.envs.atari import get_protocol
from sb3_dtqn.envs.threaded import ThreadedAtari

_WRAPPER = "sb3_dtqn.AtariPreprocessing"


def threaded_factory(env_id: str, env_wrapper: Any, num_threads: int | None) -> Callable[..., VecEnv]:
    """A stand-in for ``make_vec_env``, given the ``env_wrapper`` setting of a config."""
    wrapper = env_wrapper[0] if isinstance(env_wrapper, list) and len(env_wrapper) == 1 else env_wrapper
    if wrapper != _WRAPPER and not (isinstance(wrapper, dict) and list(wrapper) == [_WRAPPER]):
        raise ValueError(
            f"--vec-env ale runs no Python wrappers, so env_wrapper must be just {_WRAPPER}, not {env_wrapper}. "
            "Leave the flag out, or train on pixels with --conf-file dtqn/conv"
        )
    protocol = get_protocol(**(wrapper[_WRAPPER] if isinstance(wrapper, dict) else {}))

    def make(
        _: object,
        n_envs: int,
        seed: int,
        env_kwargs: dict,
        monitor_dir: str | None,
        monitor_kwargs: dict,
        **unused: Any,
    ) -> VecEnv:
        env = ThreadedAtari(
            env_id, n_envs, protocol, env_kwargs, monitor_dir, num_threads=num_threads, **monitor_kwargs
        )
        env.seed(seed)
        return env

    return make
