"""Environments that move to worker processes, and those that must not."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch as th

from sb3_dtqn import make_agent
from sb3_dtqn.envs.vector import count_workers
from tests.helpers import BREAKOUT, ROOT, weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked")
LEVEL = 1.0
SEEN = []
WINS = 0
OPPONENT = None


def pay(action):
    return action


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr("sb3_dtqn.learning.environments.allowed_cores", lambda: 3)


class Slow(gym.Env):
    """Waits at each step, bans one action at a time, and tells which process it is in."""

    action_space = gym.spaces.Discrete(3)
    bonus = 0.0

    def __init__(self, fails_at=None):
        self.observation_space = gym.spaces.Dict(x=gym.spaces.Box(-1, 1, (2,)), n=gym.spaces.Discrete(9))
        self.steps, self.fails_at, self.local = 0, fails_at, lambda: "can't be pickled"

    def observe(self):
        return dict(x=self.np_random.uniform(-1, 1, 2).astype("float32"), n=self.steps % 9)

    def action_masks(self):
        return np.arange(3) != self.steps % 3

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        time.sleep(0.001)
        self.steps += 1
        if self.steps == self.fails_at:
            raise KeyError("no such level")
        reward = LEVEL * pay(action) + self.bonus
        return self.observe(), reward, self.np_random.random() < 0.1, self.steps % 7 == 0, {"pid": os.getpid()}


def agent(env=Slow, **settings):
    settings = dict(n_envs=4, learning_starts=40, batch_size=8, policy="MultiInputPolicy") | settings
    return make_agent(env, seed=0, device="cpu", **settings)


def processes(model, steps=120):
    """Those that took the last step."""
    last = []
    model.learn(steps, lambda names, _: last.append(names["infos"]) or True, reset_num_timesteps=False)
    return {info["pid"] for info in last[-1]}


@pytest.mark.parametrize("settings", [{}, dict(normalize=dict(norm_obs_keys=["x"]))], ids=str)
def test_a_seed_learns_the_same_in_workers_and_without(settings):
    assert os.getpid() not in processes(moved := agent(**settings), 240) and len(moved.env.unwrapped.workers) > 1
    assert processes(alone := agent(**settings, vec_env="dummy"), 240) == {os.getpid()}
    assert th.equal(weights(moved), weights(alone))


@pytest.mark.parametrize("config", ["dtqn", "dtqn/conv"])
@pytest.mark.slow
def test_atari_learns_the_same_on_any_number_of_cores(config, monkeypatch):
    monkeypatch.setattr("sb3_dtqn.envs.vector.LEAST_WORK", 1e-5)

    def trained(vec_env, threads):
        th.set_num_threads(threads)
        try:
            model = make_agent(BREAKOUT, config, 0, vec_env=vec_env, n_envs=3, learning_starts=90, device="cpu")
            return model.learn(120)
        finally:
            th.set_num_threads(1)

    moved = trained("auto", 2)
    assert moved.env.unwrapped.workers and th.equal(weights(moved), weights(trained("dummy", 1)))


def test_a_user_who_sets_one_core_gets_one(monkeypatch):
    monkeypatch.undo()
    assert th.get_num_threads() == 1 and processes(agent()) == {os.getpid()}


class Noting(Slow):
    def step(self, action):
        SEEN.append(action)
        return super().step(action)


class Counting(Slow):
    total = 0

    def step(self, action):
        Counting.total += 1
        return super().step(action)


class Drawing(Slow):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def reset(self, seed=None, options=None):
        {"numpy": np.random.rand, "python": random.random, "space": self.action_space.sample}[self.draw]()
        return super().reset(seed=seed)


class Threaded(Slow):
    def __init__(self):
        super().__init__()
        threading.Timer(1, int).start()


class Telling(Slow):
    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "how": self.local}


class Winning(Slow):
    def step(self, action):
        global WINS
        if self.steps == 1000:
            WINS += 1
        return super().step(action)


class Tallying(Slow):
    wins = 0

    def step(self, action):
        if self.steps == 1000:
            Tallying.wins += 1
        return super().step(action)


class Gambling(Slow):
    def step(self, action):
        return super().step(np.random.randint(3) if self.steps == 1000 else action)


class Opposed(Slow):
    def step(self, action):
        return super().step(OPPONENT(action) if OPPONENT else action)


class Writing(Slow):
    def __init__(self):
        super().__init__()
        self.log = open("steps.txt", "a")  # noqa: SIM115


class Printing(Slow):
    def step(self, action):
        self.SEEN = action  # which isn't the global of that name
        print("stepped")
        return super().step(action)


def keeping():
    made = []
    return lambda: made.append(Slow()) or made[-1]


SHARERS = {
    "a global list": Noting,
    "a class's counter": Counting,
    "a global that it seldom sets": Winning,
    "a class's counter that it seldom sets": Tallying,
    "a generator that it seldom draws from": Gambling,
    "an opponent that is yet to come": Opposed,
    "an open file": Writing,
    "a thread": Threaded,
    "an info that can't be sent": Telling,
    "a function that keeps what it makes": keeping(),
    "an argument that may change": partial(Slow, []),
    **{f"{name}'s generator": partial(Drawing, name) for name in ("numpy", "python", "space")},
}


@pytest.mark.parametrize("name", SHARERS)
@pytest.mark.slow
def test_an_environment_that_shares_anything_stays_in_this_process(name):
    assert processes(agent(SHARERS[name])) == {os.getpid()}


def test_an_environment_that_the_user_holds_stays_in_this_process():
    assert processes(agent(env := Slow(), n_envs=1), 30) == {os.getpid()} and env.steps == 30
    for take in (lambda env: env.envs, lambda env: env.get_attr("local"), lambda env: env.set_attr("rival", [])):
        take((model := agent()).get_env())
        assert processes(model) == {os.getpid()}


def test_workers_follow_a_global_and_a_class_attribute(monkeypatch):
    model = agent()
    assert os.getpid() not in processes(model)
    monkeypatch.setitem(globals(), "LEVEL", 0.0)
    monkeypatch.setattr(Slow, "bonus", 7.0)
    processes(model, 4)
    assert model.replay_buffer.rewards[model.replay_buffer.pos - 1].tolist() == [7] * 4


def test_workers_follow_a_new_function_and_refuse_a_value_that_may_change(monkeypatch):
    model = agent()
    assert os.getpid() not in processes(model)
    monkeypatch.setitem(globals(), "pay", lambda _: 5)
    processes(model, 4)
    assert model.replay_buffer.rewards[model.replay_buffer.pos - 1].tolist() == [5] * 4
    monkeypatch.setitem(globals(), "LEVEL", np.ones(()))
    with pytest.raises(RuntimeError, match="new value of LEVEL"):
        processes(model, 4)


def test_all_that_workers_print_arrives():
    with open("output.txt", "w") as file, redirect_stdout(file):
        assert os.getpid() not in processes(agent(Printing), 120)
    assert Path("output.txt").read_text().count("stepped") == 120


def test_attributes_and_methods_reach_the_right_workers():
    model = agent()
    assert os.getpid() not in processes(model)
    env = model.get_env()
    env.env_method("set_wrapper_attr", "steps", 100, indices=[3, 1])
    assert env.get_attr("steps", [3, 0, -3]) == [100, 30, 100]
    assert env.has_attr("local") and not env.has_attr("other")
    with pytest.raises(AttributeError, match="moved to worker processes"):
        _ = env.envs


def test_a_workers_error_comes_with_its_traceback_and_training_can_go_on():
    model = agent(partial(Slow, 25))
    with pytest.raises(KeyError, match="no such level") as caught:
        processes(model)
    assert 'raise KeyError("no such level")' in caught.value.__notes__[0]
    assert os.getpid() not in processes(model, 8)


def test_a_worker_that_dies_is_named_and_closing_ends_the_others():
    first, *others = processes(model := agent())
    os.kill(first, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="exit code -9"):
        processes(model, 8)
    model.get_env().close()
    assert others and not any(map(psutil.pid_exists, others))


@pytest.mark.slow
def test_no_worker_outlives_a_killed_run():
    code = """
import sb3_dtqn.learning.environments, time
from tests.envs.test_workers import agent, processes
sb3_dtqn.learning.environments.allowed_cores = lambda: 3
print(*processes(model := agent()), flush=True)
time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, text=True) as run:
        workers = [int(pid) for pid in run.stdout.readline().split()]
        run.kill()
        assert run.stdout.read() == ""  # which ends only when every worker has closed the pipe
    assert len(workers) > 1 and run.pid not in workers


@pytest.mark.parametrize(
    ("wall", "cpu", "cores", "workers"),
    [(4e-4, 4e-4, 8, 0), (8e-3, 8e-3, 1, 0), (8e-3, 8e-3, 2, 1), (0.1, 0.1, 2, 2), (0.016, 1e-3, 2, 8)],
)
def test_how_many_workers_pay(wall, cpu, cores, workers):
    assert count_workers(wall, cpu, cores, n_envs=8) == workers
