"""Environments as people write them must give the same stored steps as a tidy one, or be refused with the cause."""

from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_dtqn import DTQN, make_agent
from tests.helpers import SPACES, Toy, cli, small


class Written(gym.Wrapper):
    """Passes what ``step`` returns through a function, which may keep things in ``self``."""

    def __init__(self, env, habit):
        super().__init__(env)
        self.habit, self.info, self.array = habit, {}, None

    def reset(self, **kwargs):
        return self.habit(self, *self.env.reset(**kwargs)[:1], 0.0, False, False, {})[0], {}

    def step(self, action):
        return self.habit(self, *self.env.step(action))


def refilled(self, observation, *rest):
    if isinstance(observation, dict):
        self.array = self.array or {}
        self.array.update(observation)
    elif isinstance(observation, np.ndarray):
        self.array = np.empty_like(observation) if self.array is None else self.array
        self.array[...] = observation
    else:
        self.array = observation
    return self.array, *rest


HABITS = {
    "one info": lambda self, *step: (*step[:4], self.info),
    "its own episode key": lambda self, *step: (*step[:4], {"episode": 7}),
    "one array": refilled,
    "numpy everywhere": lambda self, seen, reward, *ends: (seen, np.array([reward]), *map(np.int64, ends[:2]), {}),
}


def stored(model):
    model.learn(48)
    assert {(episode["l"], episode["r"]) for episode in model.ep_info_buffer} == {(5, 5)}
    buffer = model.replay_buffer
    return [buffer.observations, buffer.next_observations, buffer.rewards, buffer.dones]


def agent(env):
    return make_agent(env, seed=0, buffer_size=48, device="cpu")


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("space", ["box", "discrete", "tuple", "colour", "dict"])
def test_training_stores_the_same_steps(space, habit):
    def tidy():
        return Toy(deepcopy(SPACES[space]))

    np.testing.assert_equal(stored(agent(lambda: Written(tidy(), HABITS[habit]))), stored(agent(tidy)))


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("vectorise", [lambda make: make(), lambda make: make_vec_env(make, 2)], ids=["one", "vector"])
def test_so_does_the_algorithm_by_itself(vectorise, habit):
    written, tidy = (small(DTQN, vectorise(make)) for make in (lambda: Written(Toy(), HABITS[habit]), Toy))
    np.testing.assert_equal(stored(written), stored(tidy))


@pytest.mark.parametrize(
    ("space", "habit", "cause"),
    [
        (spaces.Box(0, 9, (2,), np.uint8), lambda _, seen, *rest: (seen / 2 + 0.25, *rest), "dtype uint8"),
        (spaces.Box(0, 255, (2,), np.uint8), lambda _, seen, *rest: (seen.astype(int) + 256, *rest), "dtype uint8"),
        (spaces.Discrete(3), lambda _, seen, *rest: (seen + 3, *rest), "outside Discrete"),
        (SPACES["box"], lambda _, seen, *rest: (seen[0], *rest), r"shape \(2, 3\)"),
        (SPACES["dict"], lambda _, seen, *rest: ({"speed": seen["speed"]}, *rest), "lacks 'camera'"),
        (None, lambda _, *step: (*step[:3], {}), "terminated, truncated, info"),
        (None, lambda _, seen, reward, *rest: (seen, None, *rest), "The reward"),
        (None, lambda _, seen, reward, *rest: (seen, [1, 2], *rest), "The reward"),
    ],
)
def test_what_would_be_misread_is_named(space, habit, cause):
    with pytest.raises(ValueError, match=cause):
        agent(lambda: Written(Toy(space), habit)).learn(8)


def test_numbers_past_their_bounds_are_named_and_kept():
    with pytest.warns(UserWarning, match="widen the bounds"):
        model = agent(lambda: Written(Toy(), lambda _, seen, *rest: (seen + 5, *rest))).learn(48)
    assert model.replay_buffer.observations.min() >= 4


def test_make_agent_trains_in_one_given_environment():
    env = Toy()
    env.close = lambda: pytest.fail("it was closed")
    model = agent(env).learn(12)
    assert (model.n_envs, env.steps) == (1, 2)
    with pytest.raises(ValueError, match="n_envs"):
        make_agent(env, n_envs=2)


def test_one_given_environment_keeps_its_id_and_is_not_evaluated_in():
    env = gym.make("CartPole-v1")
    with pytest.raises(ValueError, match="spoil its episodes"):
        make_agent(env, callback="sb3_dtqn.EpisodeEvalCallback")
    assert env.unwrapped.spec.id == "CartPole-v1"


def test_a_vector_environment_still_reaches_the_users_attributes():
    env = Toy()
    env.action_masks = lambda: [True, True]
    model = small(DTQN, DummyVecEnv([lambda: env]))
    model.env.set_attr("length", 9)
    assert env.length == model.env.envs[0].length == 9


def test_an_id_may_name_its_module_and_an_environment_need_not_draw(monkeypatch, capsys):
    Path("my_toys.py").write_text("import gymnasium\ngymnasium.register('MyToy-v0', 'tests.helpers:Toy')")
    monkeypatch.syspath_prepend(".")
    assert make_agent("my_toys:MyToy-v0").n_envs == 8
    cli("train", "--env", "my_toys:MyToy-v0", "-n", 8, "--eval-freq", -1)
    cli("enjoy", "--env", "my_toys:MyToy-v0", "-n", 12)
    assert "can't draw itself" in (output := capsys.readouterr().out) and "Mean reward: 5.00" in output
