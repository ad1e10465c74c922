"""The agent with no settings beside the rule of thumb, the optimum, MaskablePPO and its own network without attention.

Needs `pip install ortools jumanji dm-tree`. It runs whatever benchmarks/results/rules.csv lacks, one thread a run, and
prints the table. All learners get the same CPU time, and all players the same seeded episodes.
"""

import argparse
import io
import itertools
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
import torch as th
from gymnasium import spaces
from machine import RESULTS, describe_commit, describe_machine
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from structures import DominatingSet, IndependentSet, JobShop, Scheduling, Units, WeightedCut, l2d_instances

from sb3_dtqn import DTQN, PadLists, StopTrainingOnMinutes, make_agent
from sb3_dtqn.actions import Choices

EVALUATION_SEED, FOR_EVER = 1000, 10**12
LEARNERS, YARDSTICKS = ("DTQN", "No attention", "MaskablePPO"), ("Random", "Rule", "Optimum")

Player = Callable[[list[Any], list[Any]], Any]  # from environments and their observations to actions


class Problem(NamedTuple):
    make: Callable[[], Any]
    minutes: float
    episodes: int
    tuned_on: bool
    doubled: Callable[[], Any] | None = None
    instances: Callable[[], list[Any]] | None = None  # in place of seeds


def puzzle(name: str) -> Callable[[], Any]:
    """Only these need JAX."""
    return lambda: getattr(import_module("puzzles"), name)()


PROBLEMS = {
    "Scheduling": Problem(Scheduling, 4, 300, True, partial(Scheduling, 24, 6)),
    "Units": Problem(Units, 2, 200, True, partial(Units, 8, 12)),
    "Independent set": Problem(IndependentSet, 1, 1000, True, partial(IndependentSet, 40)),
    "Tour": Problem(puzzle("Salesman"), 1.5, 300, True),
    "Job shop": Problem(JobShop, 2, 100, False, instances=l2d_instances),
    "Deliveries": Problem(puzzle("Deliveries"), 1, 300, False),
    "Weighted cut": Problem(WeightedCut, 1, 300, False),
    "Dominating set": Problem(DominatingSet, 1, 500, False),
}


def masks_of(env: Any) -> np.ndarray:
    return env.action_masks() if hasattr(env, "action_masks") else np.ones(Choices(env.action_space).n_columns, bool)


def start(problem: Problem, make: Callable[[], Any]) -> tuple[list[Any], list[Any]]:
    envs = [make() for _ in range(problem.episodes)]
    instances = problem.instances() if problem.instances else [None] * len(envs)
    return envs, [env.reset(seed=EVALUATION_SEED + i, options=instances[i])[0] for i, env in enumerate(envs)]


def mean_return(problem: Problem, make: Callable[[], Any], player: Player) -> float:
    """All episodes are played side by side."""
    (envs, observations), total = start(problem, make), 0.0
    while envs:
        steps = [env.step(action) for env, action in zip(envs, player(envs, observations), strict=True)]
        total += sum(step[1] for step in steps)
        going = [i for i, (_, _, terminated, truncated, _) in enumerate(steps) if not (terminated or truncated)]
        envs, observations = [envs[i] for i in going], [steps[i][0] for i in going]
    return total / problem.episodes


def yardstick(problem: Problem, make: Callable[[], Any], name: str) -> float:
    if name == "Optimum":
        has_one = make is problem.make and hasattr(make(), "optimum")
        return float(np.mean([env.optimum() for env in start(problem, make)[0]])) if has_one else np.nan
    if name == "Random":
        choices, random = Choices(make().action_space), np.random.default_rng(0)
        return mean_return(problem, make, lambda envs, _: choices.draw(np.array([masks_of(e) for e in envs]), random))
    if make is JobShop:  # the best of the usual dispatch rules
        return max(mean_return(problem, make, partial(_dispatch, rule)) for rule in JobShop.RULES)
    return mean_return(problem, make, lambda envs, _: [env.rule() for env in envs])


def _dispatch(rule: str, envs: list[Any], _: Any) -> list[Any]:
    return [env.rule(rule) for env in envs]


def ours(problem: Problem, seed: int, attention: bool) -> dict[str, float]:
    settings: dict[str, Any] = (
        {} if attention else dict(policy_kwargs={"features_extractor_kwargs": {"attention": False}})
    )
    model = make_agent(problem.make, seed=seed, device="cpu", vec_env="dummy", **settings)
    model.learn(FOR_EVER, StopTrainingOnMinutes(problem.minutes, "cpu"))

    def play(agent: Any, envs: list[Any], observations: list[Any]) -> Any:
        masks = np.array([masks_of(env) for env in envs])
        return agent.predict(observations, deterministic=True, action_masks=masks)[0]

    result = dict(steps=model.num_timesteps, score=mean_return(problem, problem.make, partial(play, model)))
    if problem.doubled:
        model.save(saved := io.BytesIO())
        larger = DTQN.load(saved, problem.doubled(), device="cpu")
        result["doubled"] = mean_return(problem, problem.doubled, partial(play, larger))
    return result


class Flat(gym.ObservationWrapper):
    """One vector, for a plain network. Lists are padded to the longest, and a graph is its nodes and its matrix."""

    def __init__(self, env: Any) -> None:
        self.is_graph = isinstance(env.observation_space, spaces.Graph)
        self.size = max(getattr(env, "sizes", Choices(env.action_space).sizes))
        has_lists = any(
            isinstance(part, spaces.Sequence) for part in getattr(env.observation_space, "spaces", {}).values()
        )
        super().__init__(PadLists(env, int(self.size)) if has_lists else env)
        self.observation_space = spaces.Box(-np.inf, np.inf, self.observation(self.env.reset()[0]).shape)

    def observation(self, observation: Any) -> np.ndarray:
        if not self.is_graph:
            return np.asarray(spaces.flatten(self.env.observation_space, observation), np.float32)
        nodes, edges, ends = observation
        nodes = np.c_[nodes, np.ones(len(nodes))]
        matrix = np.zeros((self.size, self.size))
        matrix[tuple(ends.T)] = matrix[tuple(ends.T[::-1])] = 1 if edges is None else edges[:, 0]
        return np.c_[matrix, np.pad(nodes, [(0, self.size - len(nodes)), (0, 0)])].ravel().astype(np.float32)

    def action_masks(self) -> np.ndarray:
        return masks_of(self.unwrapped)


def ppo(problem: Problem, seed: int) -> dict[str, float]:
    """The zoo has no settings for such problems, so these are its own for Acrobot, with wider layers."""

    def make() -> Flat:
        return Flat(problem.make())

    env = VecNormalize(make_vec_env(make, 16, seed))
    settings: dict[str, Any] = dict(n_steps=256, n_epochs=4, gae_lambda=0.94, policy_kwargs=dict(net_arch=[128, 128]))
    model = MaskablePPO("MlpPolicy", env, seed=seed, device="cpu", **settings)
    model.learn(FOR_EVER, StopTrainingOnMinutes(problem.minutes, "cpu"))

    def play(greedy: bool, envs: list[Any], observations: list[Any]) -> Any:
        masks = np.array([each.action_masks() for each in envs])
        return model.predict(env.normalize_obs(np.array(observations)), deterministic=greedy, action_masks=masks)[0]

    # Its policy is a distribution, so it gets the better of its two ways to act.
    return dict(
        steps=model.num_timesteps, score=max(mean_return(problem, make, partial(play, each)) for each in (True, False))
    )


def run(problem: Problem, agent: str, seed: int) -> dict[str, float]:
    if agent in LEARNERS:
        result = ppo(problem, seed) if agent == "MaskablePPO" else ours(problem, seed, attention=agent == "DTQN")
        return {"minutes": problem.minutes, **result}
    doubled = yardstick(problem, problem.doubled, agent) if problem.doubled else np.nan
    return dict(score=yardstick(problem, problem.make, agent), doubled=doubled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--agents", nargs="+", choices=YARDSTICKS + LEARNERS, default=YARDSTICKS + LEARNERS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    parser.add_argument("--table", type=Path, default=RESULTS / "rules.csv")
    args = parser.parse_args()
    th.set_num_threads(1)
    made_by = dict(commit=describe_commit(), machine=describe_machine())
    for name, agent, seed in itertools.product(args.problems, args.agents, args.seeds):
        key = dict(problem=name, agent=agent, seed=seed if agent in LEARNERS else 0)
        if args.table.exists() and tuple(key.values()) in pd.read_csv(args.table, index_col=list(key)).index:
            continue
        with redirect_stdout(sys.stderr):
            row = {**key, **run(PROBLEMS[name], agent, seed), **made_by}
        columns = [*key, "minutes", "steps", "score", "doubled", *made_by]
        pd.DataFrame([row], columns=columns).round(4).to_csv(
            args.table, mode="a", header=not args.table.exists(), index=False
        )
    runs = pd.read_csv(args.table)
    runs["tuned_on"] = [PROBLEMS[name].tuned_on for name in runs["problem"]]
    by_agent = runs.groupby(["tuned_on", "problem", "agent"])
    print(by_agent[["score", "doubled"]].agg(["mean", "min", "max"]).round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
