"""What a second core adds to one run, beside what it adds as a second, separate run. Run it on an idle Linux machine.

Each agent lives in its own process, and they take turns, so that a ratio compares neighbouring seconds.
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import gymnasium as gym
import torch as th
from machine import describe_commit, describe_machine
from speed import GAMES, STEPS, calls_a_second, make_model
from stable_baselines3.common.logger import Logger

from sb3_dtqn import make_agent

WAITING = "CartPole, waiting 2 ms"


class Waiting(gym.Wrapper):
    """Like an environment that asks a simulator or a device."""

    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(0.002)
        return self.env.step(action)


def serve(task: str, cores: list[int], seconds: float, connection: Connection) -> None:
    """Trains for a turn whenever it is asked, and answers with its steps a second."""
    os.sched_setaffinity(0, cores)
    th.set_num_threads(len(cores))
    with redirect_stdout(None):
        model = make_agent(Waiting, seed=0) if task == WAITING else make_model("sprites", f"{task}NoFrameskip-v4")
    model.set_logger(Logger(None, []))
    model.learn(model.learning_starts + 4 * STEPS)
    while connection.recv():
        connection.send(STEPS * calls_a_second(partial(model.learn, STEPS, reset_num_timesteps=False), seconds))


@contextmanager
def agent(task: str, cores: list[int], seconds: float) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(task, cores, seconds, theirs))
    process.start()
    theirs.close()
    try:
        turn(ours)  # waits for it to be ready
        yield ours
    finally:
        process.kill()


def turn(*agents: Connection) -> float:
    """The steps a second that these agents make together."""
    for each in agents:
        each.send(True)
    return sum(each.recv() for each in agents)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[*GAMES, WAITING])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=1, help="of each turn")
    args = parser.parse_args()
    first, second = sorted(os.sched_getaffinity(0))[:2]
    print(f"Commit {describe_commit()} on {describe_machine()}.\n")
    print(f"| Task | Steps/s on one core | One run on two cores, ratio | Two runs, ratio |\n|---{'|--:' * 3}|")
    for task in args.tasks:
        with ExitStack() as stack:
            alone, other, both = (
                stack.enter_context(agent(task, cores, args.seconds)) for cores in ([first], [second], [first, second])
            )
            rounds = [(turn(alone), turn(both), turn(alone, other)) for _ in range(args.rounds)]
        rate = median(one for one, _, _ in rounds)
        with_workers = median(two_cores / one for one, two_cores, _ in rounds)
        two_runs = median(separate / one for one, _, separate in rounds)
        print(f"| {task} | {rate:,.0f} | {with_workers:.2f} | {two_runs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
