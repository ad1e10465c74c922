"""One call from a game's id to a ready vector environment."""

from functools import partial
from typing import Any

import ale_py
import cv2
import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecTransposeImage

from sb3_dtqn.checks import check_choice, check_count, check_limit, check_memory
from sb3_dtqn.envs.atari import AtariPreprocessing, get_protocol
from sb3_dtqn.envs.sprites import AtariSprites, sprite_settings
from sb3_dtqn.envs.threaded import ThreadedAtari
from sb3_dtqn.sb3.subproc import DetachedVecEnv
from sb3_dtqn.sb3.wrappers import stack_depth

VEC_ENVS = ("dummy", "subproc", "ale")
MAX_ENVS = 4_096
_GAME_BYTES = {"dummy": 1e6, "subproc": 1e8, "ale": 5e5}  # lower bounds; a subprocess imports PyTorch
_FOR_A_WINDOW = "For a window, use make_atari(..., render_mode='human') with the default vec_env"

gym.register_envs(ale_py)


class _AtariStack(VecFrameStack):
    """Stacks channels-first, since whole frames are quicker to stack and store than channels."""

    def __init__(self, venv: VecEnv, n_stack: int) -> None:
        super().__init__(VecTransposeImage(venv), n_stack, channels_order="first")

    def render(self, mode: str | None = None) -> np.ndarray | None:
        if mode == "human" and isinstance(self.unwrapped, ThreadedAtari):
            raise ValueError(f"vec_env='ale' draws no pictures. {_FOR_A_WINDOW}")
        try:
            return super().render(mode)
        except cv2.error as error:
            raise ValueError(f"This build of OpenCV can't show pictures. {_FOR_A_WINDOW}") from error


def _make_game(env_id: str, render_mode: str) -> gym.Env:
    # To unpickle this function, a subprocess imports this module, which registers the games in that process too.
    return gym.make(env_id, render_mode=render_mode)


def make_atari(
    env_id: str,
    n_envs: int = 1,
    seed: int | None = None,
    preprocessing: str = "standard",
    *,
    observation: str = "pixels",
    vec_env: str = "dummy",
    render_mode: str = "rgb_array",
    **overrides: Any,
) -> VecEnv:
    """A preprocessed Atari game whose observations are stacks of shape (4, 84, 84) as uint8, or lists of sprites.

    :param env_id: ``<Game>NoFrameskip-v4`` or ``ALE/<Game>-v5``
    :param n_envs: how many games run side by side
    :param seed: seeds the first game of each environment
    :param preprocessing: ``"standard"`` (the RL Zoo's) or ``"paper"``
    :param observation: ``"pixels"``, or ``"sprites"`` for those of :class:`AtariSprites`
    :param vec_env: ``"dummy"`` (one process), ``"subproc"`` (a process each) or ``"ale"`` (ale-py's threads)
    :param render_mode: ``"human"`` plays each game in the emulator's own window, at its true speed
    :param overrides: as for :class:`AtariPreprocessing` or :class:`AtariSprites`
    """
    check_count("n_envs", n_envs)
    check_choice("vec_env", vec_env, VEC_ENVS)
    check_limit("n_envs", n_envs, MAX_ENVS, n_envs * _GAME_BYTES[vec_env])
    check_memory(f"n_envs={n_envs} with vec_env={vec_env!r}", n_envs * _GAME_BYTES[vec_env])
    if seed is not None:
        check_count("seed", seed, minimum=0)
        seed = int(seed)  # Gymnasium refuses NumPy's integers
    check_choice("render_mode", render_mode, ["rgb_array", "human"])
    if render_mode == "human" and vec_env == "ale":
        raise ValueError(f"vec_env='ale' draws no pictures. {_FOR_A_WINDOW}")
    check_choice("observation", observation, ["pixels", "sprites"])
    if observation == "sprites" and (vec_env == "ale" or preprocessing != "standard"):
        raise ValueError(
            "Sprites need preprocessing='standard', and vec_env='dummy' or 'subproc': ale-py's threads give no colours"
        )
    if observation == "pixels" and "max_sprites" in overrides:
        raise ValueError("max_sprites needs observation='sprites'")
    if "AtariEnv" not in str(gym.spec(env_id).entry_point):
        raise ValueError(
            f"make_atari needs an Atari id, such as BreakoutNoFrameskip-v4 or ALE/Breakout-v5, not {env_id}"
        )

    make = partial(
        make_vec_env,
        partial(_make_game, env_id, render_mode),
        n_envs,
        seed,
        vec_env_cls=DetachedVecEnv if vec_env == "subproc" else DummyVecEnv,
    )
    if observation == "sprites":
        return make(wrapper_class=AtariSprites, wrapper_kwargs=sprite_settings(**overrides))
    protocol = get_protocol(preprocessing, **overrides)
    if vec_env != "ale":
        return _AtariStack(make(wrapper_class=AtariPreprocessing, wrapper_kwargs=vars(protocol)), 4)
    env = ThreadedAtari(env_id, n_envs, protocol)
    env.seed(seed)
    return _AtariStack(env, 4)


def make_twin(env: VecEnv) -> VecEnv:
    """A separate, single copy of a preprocessed Atari environment."""
    if not env.has_attr("game_spec"):
        raise ValueError(
            "Only games under AtariPreprocessing or AtariSprites can be copied for evaluation: pass an eval_env"
        )
    spec, protocol = env.get_attr("game_spec", 0)[0], env.get_attr("protocol", 0)[0]
    make = partial(spec.make, render_mode="rgb_array")  # so that the copy opens no second window
    if env.has_attr("sprite_settings"):
        return make_vec_env(make, wrapper_class=AtariSprites, wrapper_kwargs=env.get_attr("sprite_settings", 0)[0])
    twin = make_vec_env(make, wrapper_class=AtariPreprocessing, wrapper_kwargs=vars(protocol))
    return _AtariStack(twin, stack_depth(env))
