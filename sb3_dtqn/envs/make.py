"""One call from a game's id to a ready vector environment."""

from functools import partial

import ale_py
import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecTransposeImage,
    unwrap_vec_wrapper,
)

from sb3_dtqn.checks import check_choice, check_count
from sb3_dtqn.envs.atari import AtariPreprocessing, get_protocol
from sb3_dtqn.envs.threaded import ThreadedAtari

VEC_ENVS = ("dummy", "subproc", "ale")

gym.register_envs(ale_py)


def _make_game(env_id: str) -> gym.Env:
    # A subprocess imports this module to find this function, which registers the games there too.
    return gym.make(env_id, render_mode="rgb_array")


def make_atari(
    env_id: str,
    n_envs: int = 1,
    seed: int | None = None,
    preprocessing: str = "standard",
    *,
    vec_env: str = "dummy",
    **overrides: bool,
) -> VecEnv:
    """A preprocessed Atari game whose observations are stacks of shape (4, 84, 84), as uint8.

    :param env_id: ``<Game>NoFrameskip-v4`` or ``ALE/<Game>-v5``
    :param n_envs: how many games run side by side
    :param seed: seeds the first game of each environment
    :param preprocessing: ``"standard"`` (the RL Zoo's) or ``"paper"``
    :param vec_env: ``"dummy"`` (one process), ``"subproc"`` (a process each) or ``"ale"`` (ale-py's threads)
    :param overrides: as for :class:`AtariPreprocessing`
    """
    check_count("n_envs", n_envs)
    check_choice("vec_env", vec_env, VEC_ENVS)
    protocol = get_protocol(preprocessing, **overrides)
    if "AtariEnv" not in str(gym.spec(env_id).entry_point):
        raise ValueError(
            f"make_atari needs an Atari id, such as BreakoutNoFrameskip-v4 or ALE/Breakout-v5, not {env_id}"
        )

    env: VecEnv
    if vec_env == "ale":
        env = ThreadedAtari(env_id, n_envs, protocol)
        env.seed(seed)
    else:
        env = make_vec_env(
            partial(_make_game, env_id),
            n_envs,
            seed,
            wrapper_class=AtariPreprocessing,
            wrapper_kwargs=vars(protocol),
            vec_env_cls=SubprocVecEnv if vec_env == "subproc" else DummyVecEnv,
        )
    return VecFrameStack(VecTransposeImage(env), 4)  # whole frames are quicker to stack and store than channels


def make_twin(env: VecEnv) -> VecEnv:
    """A separate, single copy of a preprocessed Atari environment."""
    if not env.has_attr("game_spec"):
        raise ValueError("Only games under AtariPreprocessing can be copied for evaluation: pass an eval_env")
    spec, protocol = env.get_attr("game_spec", 0)[0], env.get_attr("protocol", 0)[0]
    twin = make_vec_env(spec.make, wrapper_class=AtariPreprocessing, wrapper_kwargs=vars(protocol))
    if isinstance(stack := unwrap_vec_wrapper(env, VecFrameStack), VecFrameStack):
        twin = VecFrameStack(twin, stack.stacked_obs.n_stack)
    return VecTransposeImage(twin)
