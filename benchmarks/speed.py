"""Steps a second of the whole training loop, beside stock DQN and the emulator.

Run it on an idle machine. Every agent has the same cores, epsilon 0.01, and one update of 64 for each 16 steps, except
that the row "recipe" keeps the Atari recipe's three. Each agent lives in its own process and takes turns with stock
DQN, so that a ratio compares neighbouring seconds.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from machine import describe_commit, describe_machine
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecFrameStack
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import sb3_dtqn

WARM_UP, STEPS = 2_000, 256
GAMES = ["Asteroids", "Breakout", "SpaceInvaders"]
NETWORKS = dict(conv="Conv", vit="ViT", projection="Projection", dcqn="DCQN")
ROWS: dict[str, dict[str, Any]] = {
    "emulator": {},
    "recipe": dict(gradient_steps=3),
    **{name: dict(config=f"dtqn/{name}") for name in ("sprites", "sprites-no-attention", *NETWORKS)},
    **{
        f"paper-{name}": dict(config="dtqn/conv", policy=f"sb3_dtqn.nets.policies.Paper{policy}Policy")
        for name, policy in NETWORKS.items()
    },
    "conv-float32": dict(config="dtqn/conv", bf16=False),
    "sprites-compiled": dict(compile=True),
    "conv-compiled": dict(config="dtqn/conv", compile=True),
}


def make_model(row: str, env_id: str) -> DQN:
    settings: dict[str, Any] = dict(buffer_size=20_000, learning_starts=WARM_UP, seed=0)
    settings.update(exploration_initial_eps=0.01, exploration_final_eps=0.01)
    if row == "stock":
        return DQN("CnnPolicy", VecFrameStack(make_atari_env(env_id, 16), 4), batch_size=64, train_freq=1, **settings)
    return sb3_dtqn.make_agent(env_id, **{"gradient_steps": 1, **ROWS[row]}, **settings)


def bare_steps(env_id: str) -> Callable[[], None]:
    """Four frames for each of ``STEPS`` random actions, with nothing drawn."""
    ale = gym.make(env_id).get_wrapper_attr("ale")

    def play() -> None:
        for button in np.random.choice(ale.getMinimalActionSet(), STEPS).repeat(4):
            ale.reset_game() if ale.game_over() else ale.act(button)

    return play


def calls_a_second(call: Callable[[], object], seconds: float) -> float:
    calls, start = 0, time.perf_counter()
    while time.perf_counter() < start + seconds:
        call()
        calls += 1
    if th.cuda.is_available():
        th.cuda.synchronize()
    return calls / (time.perf_counter() - start)


def matmul_peak(seconds: float = 0.5) -> dict[str, float]:
    """FLOP/s of each matrix product that torch offers here. On AMD, oneDNN's is far faster than the default."""
    device, side = ("cuda", 8192) if th.cuda.is_available() else ("cpu", 1024)
    peaks = {}
    for dtype in (th.float32, th.bfloat16):
        matrix = th.randn(side, side, device=device, dtype=dtype)
        products: dict[str, Callable[[], th.Tensor]] = {"matmul": partial(th.matmul, matrix, matrix)}
        if device == "cpu" and th.backends.mkldnn.is_available():
            if dtype == th.float32 or th.ops.mkldnn._is_mkldnn_bf16_supported():
                products["oneDNN"] = partial(th.ops.mkldnn._linear_pointwise, matrix, matrix, None, "none", [], "")
            else:
                continue  # emulated, and very slow
        for name, product in products.items():
            # Reading one number keeps a GPU's queue from growing far beyond the time allowed.
            rate = max(calls_a_second(lambda f=product: f()[0, 0].item(), seconds) for _ in range(4))  # type: ignore[misc]
            peaks[f"{str(dtype).removeprefix('torch.')} {name}"] = 2 * side**3 * rate
    return peaks


def flops_of_an_update(model: DQN) -> int:
    """The target's forward pass, and the online network's forward and backward."""
    frames = model.replay_buffer.sample(model.batch_size).observations  # type: ignore[union-attr]
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # the counter knows this kernel
        model.q_net_target(frames)
        model.q_net(frames).sum().backward()
    return counter.get_total_flops()


def serve(row: str, env_id: str, seconds: float) -> None:
    """Takes a turn for each line that it reads, and answers with its figures."""
    warnings.filterwarnings("ignore", "As in the paper")
    if row == "emulator":
        play = bare_steps(env_id)
        for _ in sys.stdin:
            print(json.dumps({"steps": STEPS * calls_a_second(play, seconds)}), flush=True)
        return
    model = make_model(row, env_id)
    model.set_logger(Logger(None, []))  # or each call of learn makes a temporary folder
    model.learn(WARM_UP + 4 * model.n_envs)  # a CUDA graph takes three updates to settle
    flops = flops_of_an_update(model)
    for _ in sys.stdin:
        steps = STEPS * calls_a_second(partial(model.learn, STEPS, reset_num_timesteps=False), seconds)
        updates = calls_a_second(partial(model.train, 1, model.batch_size), seconds / 4)
        print(json.dumps(dict(steps=steps, update_ms=1000 / updates, flops=updates * flops)), flush=True)


@contextmanager
def agent(row: str, game: str, seconds: float) -> Iterator[Callable[[], dict[str, float]]]:
    """Gives a function that lets that row's agent take a turn."""
    command = [sys.executable, __file__, "--serve", row, "--games", game, "--seconds", str(seconds)]
    process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with process:

        def turn() -> dict[str, float]:
            print(file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        turn()  # waits for it to be ready
        yield turn


def summarise(turns: list[tuple[dict[str, float], dict[str, float]]], peak: float) -> str:
    ratios = sorted(own["steps"] / theirs["steps"] for own, theirs in turns)
    own, theirs = ({key: median(turn[key] for turn in side) for key in side[0]} for side in zip(*turns, strict=True))
    update = f"{own['update_ms']:,.1f} | {own['flops'] / peak:.0%}" if "flops" in own else "|"
    ratio = f"{median(ratios):.3g} ({ratios[0]:.3g}-{ratios[-1]:.3g})"
    return f"{own['steps']:,.1f} | {theirs['steps']:.1f} | {ratio} | {update}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", default=["recipe", "sprites", "conv", "emulator"], help=f"of: {', '.join(ROWS)}"
    )
    parser.add_argument("--games", nargs="+", default=GAMES)
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each turn")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve, f"{args.games[0]}NoFrameskip-v4", args.seconds)
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(unknown)}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    os.environ["OMP_NUM_THREADS"] = str(args.cores)
    th.set_num_threads(args.cores)

    peaks = matmul_peak()
    print(f"Commit {describe_commit()} on {describe_machine()}. Cores used: {args.cores}. Matrix products, in GFLOP/s:")
    print(", ".join(f"{name} {peak / 1e9:.0f}" for name, peak in peaks.items()), end="\n\n")
    print(f"| Game | Row | Steps/s | Stock DQN's | Ratio (range) | Update, ms | Share of peak |\n|---|---{'|--:' * 5}|")
    for game in args.games:
        with agent("stock", game, args.seconds) as peer:
            for row in args.rows:
                with agent(row, game, args.seconds) as other:
                    turns = [(other(), peer()) for _ in range(args.rounds)]
                print(f"| {game} | {row} | {summarise(turns, max(peaks.values()))} |", flush=True)


if __name__ == "__main__":
    main()
