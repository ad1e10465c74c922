"""Tries settings on the ten games of Atari-100k that the recipe may be tuned on. It adds to results/atari_tuning.csv.

Each run has 100,000 steps and one thread. Its final model plays ten games at epsilon 0.01, each cut at 6,000 steps.
Give overrides as in `--configs dtqn,gradient_steps=4`, and turn on sticky actions with `--sticky 0.25`.
"""

import argparse
import itertools
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch as th
from machine import RESULTS, describe_commit, describe_machine
from stable_baselines3.common.env_util import make_vec_env

from sb3_dtqn import AtariSprites, make_agent

GAMES = "Pong Breakout BankHeist Frostbite Kangaroo Hero Assault Qbert Seaquest Krull".split()  # noqa: SIM905
STEPS, N_GAMES, LONGEST_GAME, EVALUATION_SEED = 100_000, 10, 6_000, 1000


def score(model: Any, env_id: str, env_kwargs: dict[str, float]) -> float:
    wrapper = partial(AtariSprites, terminal_on_life_loss=True, clip_reward=False)
    env = make_vec_env(env_id, N_GAMES, EVALUATION_SEED, wrapper_class=wrapper, env_kwargs=env_kwargs)
    model.exploration_rate = 0.01
    observations, totals, playing = env.reset(), np.zeros(N_GAMES), np.ones(N_GAMES, bool)
    for _ in range(LONGEST_GAME):
        observations, rewards, _, infos = env.step(model.predict(observations)[0])
        totals += rewards * playing
        playing &= ["episode" not in info for info in infos]
        if not playing.any():
            break
    return float(totals.mean())


def run(game: str, config: str, sticky: float, seed: int) -> dict[str, float]:
    env_id, start = f"{game}NoFrameskip-v4", time.process_time()
    env_kwargs = {"repeat_action_probability": sticky}
    model = make_agent(env_id, config, seed, device="cpu", vec_env="dummy", env_kwargs=env_kwargs).learn(STEPS)
    minutes = (time.process_time() - start) / 60
    return {"score": round(score(model, env_id, env_kwargs), 2), "cpu_minutes": round(minutes, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=GAMES, choices=GAMES)
    parser.add_argument("--configs", nargs="+", default=["dtqn"])
    parser.add_argument("--sticky", type=float, default=0.0, help="the chance that a frame repeats the last action")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101])
    parser.add_argument("--table", type=Path, default=RESULTS / "atari_tuning.csv")
    args = parser.parse_args()
    th.set_num_threads(1)
    commit, machine = describe_commit(), describe_machine()
    for seed, config, game in itertools.product(args.seeds, args.configs, args.games):
        key = dict(game=game, config=config, sticky=args.sticky, seed=seed, commit=commit)
        if args.table.exists() and tuple(key.values()) in pd.read_csv(args.table, index_col=list(key)).index:
            continue
        with redirect_stdout(None):
            row = {**key, **run(game, config, args.sticky, seed), "machine": machine}
        pd.DataFrame([row]).to_csv(args.table, mode="a", header=not args.table.exists(), index=False)
    print(pd.read_csv(args.table).pivot_table("score", ["commit", "config", "sticky"], "game").round().to_string())


if __name__ == "__main__":
    main()
