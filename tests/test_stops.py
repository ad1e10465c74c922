"""Learn, stop, save, load and resume in seeded random orders, against a log of what the environments really did."""

import itertools
import signal
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_dtqn import (
    DTQN,
    DTQNCallback,
    HistoryWrapper,
    ResumableCheckpointCallback,
    SequentialReplayBuffer,
    load_checkpoint,
)
from tests.helpers import Toy, images, small

pytestmark = pytest.mark.filterwarnings("ignore:`n_steps=", "ignore:The last trajectory")

GAMMA, SAVE_FREQ, ROWS = 0.5, 8, 40
VECTOR = spaces.Box(-1, 1, (3,))
GOALS = spaces.Dict(observation=VECTOR, achieved_goal=VECTOR, desired_goal=VECTOR)
DICT = spaces.Dict(vector=VECTOR, card=spaces.Discrete(3), long=spaces.Box(-1, 1, (200,)))


class Game(Toy):
    """No two observations are alike, and episodes end or are cut at random."""

    def __init__(self, space, random):
        super().__init__(space)
        self.random = random

    def observe(self):
        self.observation_space.seed(int(self.random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        terminated, truncated = self.random.random() < 0.15, self.steps == 7
        return self.observe(), float(self.random.integers(9) + action), terminated, truncated, {}

    def compute_reward(self, achieved, desired, info):
        return np.full(len(achieved), -1.0)


class Step(NamedTuple):
    before: bytes
    action: int
    reward: float
    after: bytes
    done: bool
    terminal: bool
    achieved: bytes | None


def key(observation, index=()):
    if isinstance(observation, dict):
        return b"".join(key(observation[name], index) for name in sorted(observation) if "goal" not in name)
    return np.asarray(observation[index], np.float32).tobytes()


class Witness(VecEnvWrapper):
    """Logs a list of `Step`s for each step."""

    fails = False

    def __init__(self, env, log):
        super().__init__(env)
        self.log = log

    def reset(self):
        observations = self.venv.reset()
        self.seen = [key(observations, i) for i in range(self.num_envs)]
        return observations

    def step_async(self, actions):
        self.actions = actions
        super().step_async(actions)

    def step_wait(self):
        observations, rewards, dones, infos = result = self.venv.step_wait()
        before, self.seen = self.seen, [key(observations, i) for i in range(self.num_envs)]
        if self.fails:
            self.fails = False
            raise ZeroDivisionError
        self.log.append([])
        for i, info in enumerate(infos):
            after = (info["terminal_observation"], ...) if dones[i] else (observations, i)
            goal = key(after[0]["achieved_goal"], after[1]) if self.observation_space == GOALS else None
            terminal = dones[i] and not info["TimeLimit.truncated"]
            self.log[-1].append(Step(before[i], self.actions[i], rewards[i], key(*after), dones[i], terminal, goal))
        return result


class Stop(BaseCallback):
    def __init__(self, after, act):
        super().__init__()
        self.after, self.act = after, act

    def _on_step(self):
        return self.n_calls != self.after or self.act()


def normalized_then_stacked(env):
    return VecFrameStack(VecNormalize(env, norm_reward=False), 3)


def transposed(env):
    return VecTransposeImage(VecFrameStack(VecNormalize(env, norm_obs=False, norm_reward=False), 2))


OURS = dict(replay_buffer_class=SequentialReplayBuffer, n_steps=3)
HER = dict(replay_buffer_class=HerReplayBuffer, n_steps=1, learning_starts=10**6)
N_STEP = dict(replay_buffer_class=NStepReplayBuffer, replay_buffer_kwargs=dict(n_steps=3, gamma=GAMMA), n_steps=1)
LEAN = dict(optimize_memory_usage=True, replay_buffer_kwargs=dict(handle_timeout_termination=False), n_steps=1)
CASES = {  # the algorithm, policy, space, wrapper and settings
    "dtqn": (DTQN, "MlpPolicy", VECTOR, None, dict(prioritized_replay=True, optimize_memory_usage=True)),
    "dtqn, frames": (DTQN, "CnnPolicy", images(16, 16, 3), transposed, {}),
    "dtqn, dict": (DTQN, "MultiInputPolicy", DICT, None, {}),
    "dtqn, history": (DTQN, "HistoryPolicy", VECTOR, HistoryWrapper, {}),
    "dtqn, stack": (DTQN, "MlpPolicy", VECTOR, normalized_then_stacked, {}),
    "dtqn, sb3's": (DTQN, "MlpPolicy", VECTOR, None, dict(replay_buffer_class=ReplayBuffer, **LEAN)),
    "dtqn, n-step": (DTQN, "MlpPolicy", VECTOR, None, N_STEP),
    "dtqn, her": (DTQN, "MultiInputPolicy", GOALS, None, HER),
    "dqn": (DQN, "MlpPolicy", VECTOR, None, {}),
    "dqn, ours": (DQN, "MlpPolicy", VECTOR, None, dict(**OURS, optimize_memory_usage=True)),
    "dqn, ours, stack": (DQN, "MlpPolicy", VECTOR, normalized_then_stacked, OURS),
    "dqn, ours, history": (DQN, "MultiInputPolicy", VECTOR, HistoryWrapper, OURS),
    "dqn, dict": (DQN, "MultiInputPolicy", DICT, None, {}),
    "dqn, lean": (DQN, "MlpPolicy", VECTOR, None, LEAN),
    "dqn, n-step": (DQN, "MlpPolicy", VECTOR, None, dict(n_steps=3)),
    "dqn, her": (DQN, "MultiInputPolicy", GOALS, None, HER),
    "qrdqn, ours, frames": (QRDQN, "MlpPolicy", images(16, 16, 3), transposed, OURS),
}


def assert_replay_matches(buffer, log):
    assert (buffer.pos, buffer.full) == (len(log) % ROWS, len(log) >= ROWS), "A step was lost, or stored twice"
    steps = {step.before: step for row in log[-ROWS:] for step in row}
    lean = type(buffer) is ReplayBuffer and buffer.optimize_memory_usage
    if isinstance(buffer, HerReplayBuffer) and not buffer.ep_length.any():
        return
    drawn = buffer.sample(200)
    for i in range(200):
        run = [steps[key(drawn.observations, i)]]
        while not run[-1].done and run[-1].after in steps:
            run.append(steps[run[-1].after])
        assert drawn.actions[i] == run[0].action
        if lean:  # it has no place for an episode's last observation, so every end is terminal
            assert len(run) == 1 if drawn.dones[i] else key(drawn.next_observations, i) == run[0].after
            continue
        taken = run[: getattr(buffer, "n_steps", 1)]
        assert (key(drawn.next_observations, i), drawn.dones[i]) == (taken[-1].after, taken[-1].terminal)
        if drawn.rewards[i] == -1:  # HER chose another goal
            assert key(drawn.observations["desired_goal"], i) in [step.achieved for step in run]
        else:
            assert drawn.rewards[i] == sum(GAMMA**k * step.reward for k, step in enumerate(taken))
        assert drawn.discounts is None or drawn.discounts[i] == GAMMA ** len(taken)


@pytest.fixture
def ctrl_c():
    theirs = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT) or True
    signal.signal(signal.SIGINT, theirs)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("seed", range(1))  # widen this to search further
@pytest.mark.slow
def test_no_step_is_lost_and_no_sample_is_wrong(case, seed, ctrl_c):
    algorithm, policy, space, wrapper, settings = CASES[case]
    random, log, n_envs = np.random.default_rng([seed, *case.encode()]), [], (seed + len(case)) % 2 + 1

    def make_env():
        if wrapper is HistoryWrapper:
            return Witness(make_vec_env(lambda: HistoryWrapper(Game(space, random), 3), n_envs), log)
        env = make_vec_env(lambda: Game(space, random), n_envs)
        return Witness(wrapper(env) if wrapper else env, log)

    settings = {"policy_kwargs": dict(net_arch=[4]), "train_freq": 3, "gamma": GAMMA, **settings}
    model = small(algorithm, make_env(), policy, buffer_size=ROWS * n_envs, **settings)
    ends = {
        "budget": lambda: True,
        "callback": lambda: False,
        "signal": ctrl_c,
        "callback fails": lambda: 1 / 0,
        "environment fails": lambda: setattr(model.env, "fails", True) or True,
    }
    # With a buffer that reads across steps, stock DQN is sound after a reset only by way of our checkpoints.
    may_reset = algorithm is DTQN or not case.endswith(("lean", "n-step", "her"))
    ways_on = ["learn", "resume", *(["restart", "load"] if may_reset else [])]
    folders, way = (f"run{number}" for number in itertools.count()), "restart"
    for end in ["budget", *random.permutation(2 * list(ends))]:
        if way in ("restart", "load"):
            folder, earlier = next(folders), len(log) - (way == "load") * model.num_timesteps // n_envs
        rules = [DTQNCallback(window=10, cooldown=0)] if algorithm is not QRDQN and random.random() < 0.5 else []
        callbacks = [*rules, ResumableCheckpointCallback(SAVE_FREQ, folder), Stop(random.integers(11, 20), ends[end])]
        with suppress(KeyboardInterrupt, ZeroDivisionError):
            model.learn(21 * n_envs, callbacks[:: random.choice([1, -1])], reset_num_timesteps=way == "restart")
        assert model.num_timesteps == (len(log) - earlier) * n_envs

        failed, way = "fails" in end, random.choice(ways_on)
        if failed and algorithm is not DTQN:
            way = "resume"
        if way == "resume":
            reached, model = model.num_timesteps, load_checkpoint(folder, algorithm, make_env(), device="cpu")
            assert 0 <= reached - model.num_timesteps <= failed * (SAVE_FREQ + 3 * n_envs)
            del log[earlier + model.num_timesteps // n_envs :]
        elif way == "load":
            model.save("model"), model.save_replay_buffer("buffer")
            model = algorithm.load("model", make_env(), device="cpu")
            model.load_replay_buffer("buffer")
        assert_replay_matches(model.replay_buffer, log)
