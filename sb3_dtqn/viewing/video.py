"""``sb3-dtqn enjoy --video``: a recording that needs no screen."""

import argparse
import os
import shutil
import tempfile
from collections.abc import Iterator
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np
import torch as th
from PIL import Image
from rich.progress import track
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.agents.describe import describe, q_network
from sb3_dtqn.checks import check_count
from sb3_dtqn.envs.atari import FRAME_SKIP
from sb3_dtqn.evaluation.play import EPSILON, Strategy, mask_reader, own_play
from sb3_dtqn.files import atomic_write
from sb3_dtqn.nets.player import PlayerDTQNExtractor
from sb3_dtqn.nets.sprites import SpriteDTQNExtractor
from sb3_dtqn.viewing.attention import AttentionMap
from sb3_dtqn.viewing.enjoy import find_model
from sb3_dtqn.viewing.sprites import PlayerAttention, SpriteAttention

_ATARI_FPS = 60 / FRAME_SKIP


def record(args: argparse.Namespace) -> None:
    """Records a video of a trained agent, given the flags of ``sb3-dtqn enjoy``."""
    path = Path(args.video)
    if path.suffix.lower() not in _WRITERS:
        raise ValueError(f"--video takes a file ending in {' or '.join(_WRITERS)}, not {path}")
    if args.n_envs != 1 or args.reward_log:
        raise ValueError("--video records one game and no log: leave out --n-envs and --reward-log")
    check_count("-n", args.n_timesteps)
    if args.num_threads > 0:
        th.set_num_threads(args.num_threads)
    run, model_path = find_model(args)
    model = run.load_model(model_path, args.device)
    vars(model)["exploration_rate"] = EPSILON
    print(f"Network: {describe(model)}")
    extractor = q_network(model).features_extractor
    attention = _view(extractor) if args.attention else None

    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Gymnasium's own tasks draw with pygame
    env = _drawing_env(run, args.env_kwargs or {})
    set_random_seed(args.seed)
    model.action_space.seed(args.seed)
    is_atari = env.has_attr("ale")
    deterministic = not args.stochastic and (args.deterministic or not is_atari)  # as the zoo chooses
    fps: Any = _ATARI_FPS if is_atari else env.metadata.get("render_fps", 30)
    screens = _play(model, env, args.n_timesteps, own_play(model, deterministic, args.seed), attention, args.seed)
    shown = track(screens, "Recording", args.n_timesteps, transient=True, disable=not args.progress)
    with tempfile.TemporaryDirectory() as scratch, atomic_write(path) as file:
        draft = Path(scratch, f"video{path.suffix}")  # ffmpeg would read a user's file name as an option or a URL
        _WRITERS[path.suffix.lower()](draft, iter(shown), fps)
        with open(draft, "rb") as video:
            shutil.copyfileobj(video, file)
    env.close()
    print(f"Saved {args.n_timesteps} steps to {path}")


def _view(extractor: Any) -> SpriteAttention | AttentionMap:
    if isinstance(extractor, PlayerDTQNExtractor):
        return PlayerAttention(extractor)
    return SpriteAttention(extractor) if isinstance(extractor, SpriteDTQNExtractor) else AttentionMap(extractor)


def _drawing_env(run: Any, env_kwargs: dict[str, Any]) -> VecEnv:
    try:
        return run.make_env(**{**env_kwargs, "render_mode": "rgb_array"})
    except TypeError:  # the environment takes no render_mode, but the attention panel may still be recorded
        return run.make_env(**env_kwargs)


def _play(
    model: BaseAlgorithm,
    env: VecEnv,
    steps: int,
    player: Strategy,
    attention: AttentionMap | SpriteAttention | None,
    seed: int,
) -> Iterator[np.ndarray]:
    legal_actions = mask_reader(env, player.masked)
    env.seed(seed)
    observations, infos, dones = env.reset(), None, None
    step = 0  # of the episode
    cropped = env.has_attr("protocol") and env.get_attr("protocol")[0].centre_crop
    for _ in range(steps):
        screen = env.get_images()[0] if env.render_mode else None
        if screen is None and isinstance(attention, AttentionMap) and attention.tokenizer is None:
            screen = np.zeros((0, 0, 3), np.uint8)  # the attention panel is shown alone
        if screen is None:
            raise ValueError("This environment draws no picture, so there is nothing to record")
        if attention:
            model.policy.predict(observations)  # type: ignore[arg-type]  # an exploring step would skip the network
            screen = (
                attention.overlay(screen, cropped) if isinstance(attention, AttentionMap) else attention.overlay(screen)
            )
        yield screen
        observations, _, dones, infos = env.step(
            player.choose(observations, step, legal_actions(observations, infos, dones))
        )
        step = 0 if dones[0] else step + 1


def _write_gif(path: Path, screens: Iterator[np.ndarray], fps: float) -> None:
    def picture(step: int, screen: np.ndarray) -> Image.Image:
        image = Image.fromarray(screen).quantize(64)
        # A GIF times frames in hundredths of a second, so each frame makes up for the rounding of those before it.
        image.info["duration"] = 10 * (round(100 * (step + 1) / fps) - round(100 * step / fps))
        return image

    images = starmap(picture, enumerate(screens))
    next(images).save(path, save_all=True, append_images=images, loop=0)


def _write_mp4(path: Path, screens: Iterator[np.ndarray], fps: float) -> None:
    first = next(screens)
    # The frames are doubled in size, since the codec halves the colour resolution and needs even sides.
    doubling = ["-vf", "scale=2*iw:2*ih:flags=neighbor"]
    writer = imageio_ffmpeg.write_frames(
        str(path), first.shape[1::-1], fps=fps, quality=8, macro_block_size=1, output_params=doubling
    )
    try:
        writer.send(None)
        for screen in chain([first], screens):
            writer.send(np.ascontiguousarray(screen))
    finally:
        writer.close()


_WRITERS = {".mp4": _write_mp4, ".gif": _write_gif}
