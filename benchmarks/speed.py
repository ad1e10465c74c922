"""Steps a second of the whole training loop on Space Invaders, beside the first release and stock DQN.

Run it in a clone, on an idle machine. Every agent has the same cores, epsilon 0.01, and four transitions that get a
loss for each step. Each lives in its own process, and they take turns, so that a ratio compares neighbouring seconds.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch as th
from machine import RESULTS, describe_commit, describe_machine
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import VecFrameStack
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import sb3_dtqn

RELEASE, GAME, WARM_UP = "94120ff", "SpaceInvadersNoFrameskip-v4", 2_000
RECIPE = dict(n_steps=10, gamma=0.98, prioritized_replay=True, random_shift=2, terminal_value=-3, loss="hl_gauss")
RECIPE.update(value_range=(-10, 10), n_bins=61)
NETWORKS = dict(
    conv="ConvDTQNExtractor", vit="DTQNExtractor", projection="ProjectionDTQNExtractor", dcqn="DCQNExtractor"
)
ROWS: dict[str, dict[str, Any]] = {
    "release": dict(n_envs=8, release=True),
    "emulator": dict(network="none"),
    "stock": dict(network="stock"),
    "nature": dict(network="nature", bf16="auto"),
    "conv-float32": dict(),
    **{name: dict(network=name, bf16="auto") for name in NETWORKS},
    **{f"paper-{name}": dict(network=name, size="paper", bf16="auto") for name in NETWORKS},
    "conv-compiled": dict(bf16="auto", compile=True),
}


def make_model(network: str = "conv", n_envs: int = 16, size: str = "small", **options: Any) -> DQN:
    settings: dict[str, Any] = dict(batch_size=4 * n_envs, train_freq=1, buffer_size=20_000, learning_starts=WARM_UP)
    settings.update(exploration_initial_eps=0.01, exploration_final_eps=0.01, seed=0)
    if network == "stock":
        return DQN("CnnPolicy", VecFrameStack(make_atari_env(GAME, n_envs), 4), **settings)
    extractor: dict[str, Any] = dict(features_extractor_class=NatureCNN)
    if network in NETWORKS:
        extractor.update(
            features_extractor_class=getattr(sb3_dtqn, NETWORKS[network]), features_extractor_kwargs=dict(size=size)
        )
    env = sb3_dtqn.make_atari(GAME, n_envs)
    return sb3_dtqn.DTQN("CnnPolicy", env, policy_kwargs=extractor, **{**settings, **RECIPE, **options})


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
    frames = th.zeros(1, 4, 84, 84, dtype=th.uint8, device=model.device)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # the counter knows this kernel
        model.q_net_target(frames)
        model.q_net(frames).sum().backward()
    return model.batch_size * counter.get_total_flops()


def serve(row: dict[str, Any], seconds: float) -> None:
    """Takes a turn for each line that it reads, and answers with its figures."""
    warnings.filterwarnings("ignore", "As in the paper")
    model = make_model(**row)
    model.set_logger(Logger(None, []))  # or each call of learn makes a temporary folder
    model.learn(WARM_UP + 4 * model.n_envs)  # a CUDA graph takes three updates to settle
    env: Any = model.env
    step: Callable[[], object] = partial(model.learn, 64, reset_num_timesteps=False)
    if emulator_alone := row.get("network") == "none":
        step = lambda: env.step(np.random.randint(env.action_space.n, size=env.num_envs))  # noqa: E731
    flops = flops_of_an_update(model)
    for _ in sys.stdin:
        figures = {"steps": (model.n_envs if emulator_alone else 64) * calls_a_second(step, seconds)}
        if not emulator_alone:
            updates = calls_a_second(partial(model.train, 1, model.batch_size), seconds / 4)
            figures.update(update_ms=1000 / updates, flops=updates * flops)
        print(json.dumps(figures), flush=True)


@contextmanager
def agent(name: str, seconds: float) -> Iterator[Callable[[], dict[str, float]]]:
    """Gives a function that lets that row's agent take a turn."""
    with ExitStack() as stack:
        row, variables = dict(ROWS[name]), dict(os.environ)
        if row.pop("release", False):
            variables["PYTHONPATH"] = folder = stack.enter_context(tempfile.TemporaryDirectory())
            code = subprocess.check_output(["git", "archive", RELEASE, "sb3_dtqn"], cwd=RESULTS.parents[1])
            subprocess.run(["tar", "-x", "-C", folder], input=code, check=True)
        command = [sys.executable, __file__, "--serve", json.dumps(row), "--seconds", str(seconds)]
        process: Any = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables)
        )

        def turn() -> dict[str, float]:
            print(file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        turn()  # waits for it to be ready
        yield turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS)[1:9], help=f"of: {', '.join(list(ROWS)[1:])}")
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each turn")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(json.loads(args.serve), args.seconds)
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(unknown)}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    os.environ["OMP_NUM_THREADS"] = str(args.cores)
    th.set_num_threads(args.cores)

    peaks = matmul_peak()
    print(f"Commit {describe_commit()} on {describe_machine()}. Cores used: {args.cores}. Matrix products, in GFLOP/s:")
    print(", ".join(f"{name} {peak / 1e9:.0f}" for name, peak in peaks.items()), end="\n\n")
    print("| Row | Steps/s | The release's | Ratio (range) | Update, ms | Share of peak |\n|---|--:|--:|--:|--:|--:|")
    with agent("release", args.seconds) as release:
        for name in args.rows:
            with agent(name, args.seconds) as other:
                turns = [(other(), release()) for _ in range(args.rounds)]
            ratios = sorted(own["steps"] / theirs["steps"] for own, theirs in turns)
            own, theirs = (
                {key: median(turn[key] for turn in side) for key in side[0]} for side in zip(*turns, strict=True)
            )
            update = f"{own['update_ms']:,.1f} | {own['flops'] / max(peaks.values()):.0%}" if "flops" in own else "|"
            print(
                f"| {name} | {own['steps']:,.1f} | {theirs['steps']:.1f} "
                f"| {median(ratios):.3g} ({ratios[0]:.3g}-{ratios[-1]:.3g}) | {update} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
