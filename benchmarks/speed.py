"""Whole-loop steps a second beside stock DQN, on Space Invaders. Run it on an idle machine.

Every agent has batches of 32, one update for every 4 steps, epsilon 0.01 and no double Q-learning. They take turns
with stock DQN, so that each ratio compares neighbouring seconds.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch as th
from machine import describe_machine
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import VecFrameStack
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from sb3_dtqn import DTQN, ConvDTQNExtractor, DCQNExtractor, DTQNExtractor, ProjectionDTQNExtractor, make_atari

GAME, BATCH, WARM_UP = "SpaceInvadersNoFrameskip-v4", 32, 1_000
EXTRACTORS = {
    "conv": ConvDTQNExtractor,
    "ViT": DTQNExtractor,
    "projection": ProjectionDTQNExtractor,
    "DCQN": DCQNExtractor,
}


def settings(n_envs: int) -> dict[str, Any]:
    rate = dict(train_freq=max(4 // n_envs, 1), gradient_steps=max(n_envs // 4, 1))
    epsilon = dict(exploration_initial_eps=0.01, exploration_final_eps=0.01)
    return dict(batch_size=BATCH, buffer_size=20_000, learning_starts=WARM_UP, seed=0, **rate, **epsilon)


def stock(n_envs: int = 1) -> DQN:
    return DQN("CnnPolicy", VecFrameStack(make_atari_env(GAME, n_envs), 4), **settings(n_envs))


def ours(extractor: type, n_envs: int = 8, fast: dict[str, Any] | None = None, **size: str) -> DQN:
    network = dict(features_extractor_class=extractor, features_extractor_kwargs=size)
    env = make_atari(GAME, n_envs, vec_env="ale" if n_envs > 1 else "dummy")
    return DTQN("CnnPolicy", env, policy_kwargs=network, **settings(n_envs), **(fast or {}))


def calls_a_second(call: Callable[[], object], seconds: float) -> float:
    calls, start = 0, time.perf_counter()
    while time.perf_counter() < start + seconds:
        call()
        calls += 1
    if th.cuda.is_available():
        th.cuda.synchronize()
    return calls / (time.perf_counter() - start)


def steps_a_second(model: DQN, seconds: float) -> float:
    model.set_logger(Logger(None, []))  # or each call of learn makes a temporary folder
    first, start = model.num_timesteps, time.perf_counter()
    calls_a_second(partial(model.learn, 8, reset_num_timesteps=False), seconds)
    return (model.num_timesteps - first) / (time.perf_counter() - start)


def matmul_peak(device: th.device, dtype: th.dtype) -> float:
    side = 8192 if device.type == "cuda" else 2048
    matrix = th.randn(side, side, device=device, dtype=dtype)
    # Reading one number keeps a GPU's queue from growing far beyond the time allowed.
    return 2 * side**3 * max(calls_a_second(lambda: (matrix @ matrix)[0, 0].item(), 0.5) for _ in range(4))


def flops_of_an_update(model: DQN) -> int:
    """The target's forward pass, and the online network's forward and backward."""
    frames = th.zeros(1, 4, 84, 84, dtype=th.uint8, device=model.device)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # the counter knows this kernel
        model.q_net_target(frames)
        model.q_net(frames).sum().backward()
    return BATCH * counter.get_total_flops()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["small", "paper"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each turn")
    parser.add_argument("--fast", nargs="+", default=[], choices=["bf16", "compile"], help="DTQN options to turn on")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "As in the paper")
    dtqn = partial(ours, fast=dict.fromkeys(args.fast, True))

    agents: dict[str, Callable[[], DQN]] = {}
    if "small" in args.sizes:
        agents["stock DQN, NatureCNN | 8"] = partial(stock, 8)
        agents["NatureCNN | 1"], agents["NatureCNN | 8"] = partial(dtqn, NatureCNN, 1), partial(dtqn, NatureCNN)
        agents["small conv | 1"] = partial(dtqn, ConvDTQNExtractor, 1)
    for size in args.sizes:
        agents.update({f"{size} {name} | 8": partial(dtqn, net, size=size) for name, net in EXTRACTORS.items()})

    reference = stock().learn(WARM_UP + 8)
    peak = matmul_peak(reference.device, th.float32)
    print(f"{describe_machine()}, {th.get_num_threads()} threads, float32 matmul peak {peak / 1e9:.0f} GFLOP/s")
    own_peak = peak
    if "bf16" in args.fast:
        own_peak = matmul_peak(reference.device, th.bfloat16)
        print(f"DTQN's shares are of the bf16 matmul peak, {own_peak / 1e9:.0f} GFLOP/s")
    print("| Network | Environments | Steps/s | Stock's | Ratio (range) | Update, ms | Share of peak |")
    for name, make in agents.items():
        th.compiler.reset()  # it stops compiling a function after eight versions
        model = make().learn(WARM_UP + (16 if args.fast else 1))  # a CUDA graph takes three updates to settle
        turns = [[steps_a_second(agent, args.seconds) for agent in (model, reference)] for _ in range(args.rounds)]
        ratios = sorted(own / theirs for own, theirs in turns)
        own, theirs = map(median, zip(*turns, strict=True))
        updates = calls_a_second(partial(model.train, 1, BATCH), args.seconds)
        share = updates * flops_of_an_update(model) / (own_peak if isinstance(model, DTQN) else peak)
        print(
            f"| {name} | {own:.3g} | {theirs:.3g} | {median(ratios):.3g} ({ratios[0]:.3g}-{ratios[-1]:.3g}) "
            f"| {1000 / updates:,.1f} | {share:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
