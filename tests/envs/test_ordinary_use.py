"""Environments, masks and observations in the forms that people give them."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_dtqn import DTQN, HistoryWrapper, load_agent, make_agent, save_agent, usable_observations
from sb3_dtqn.actions import Choices
from sb3_dtqn.envs.masks import as_masks
from tests.helpers import Counter, Toy, small, weights
from tests.learning.test_masks import Elsewhere, Strict

QUICK = dict(seed=0, device="cpu", learning_starts=16, batch_size=8, buffer_size=1000, exploration_fraction=1)
NUMBERS = spaces.Box(-1, 1, (2,))


class Fixed(Toy):
    """Always shows one value, with one info."""

    def __init__(self, space=NUMBERS, value=None, actions=None, info=None):
        super().__init__(space)
        self.value, self.info = space.sample() if value is None else value, info or {}
        self.action_space, self.got = actions or self.action_space, []

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.value, self.info

    def step(self, action):
        assert self.action_space.contains(action)
        self.got.append(action)
        return self.value, *super().step(action)[1:4], self.info


def agent(env, **settings):
    return make_agent(env, **{**QUICK, **settings})


@pytest.mark.parametrize(
    ("item", "value"),
    [
        (spaces.Discrete(3), -1),
        (spaces.Discrete(3, start=1), 0),
        (spaces.MultiDiscrete([2, 2]), [2, 0]),
        (spaces.Dict(kind=spaces.Discrete(3)), dict(kind=-1)),
    ],
)
def test_a_category_outside_its_space_is_refused_in_a_list_too(item, value):
    env = Fixed(spaces.Sequence(item), (value,))
    with pytest.raises(ValueError, match="lies outside"):
        agent(env).learn(1)
    with pytest.raises(ValueError, match="must hold items of"):
        agent(Toy(spaces.Sequence(item))).predict((value,))


def test_an_item_outside_its_bounds_is_pointed_out():
    with pytest.warns(UserWarning, match="in its list, is .* outside"):
        agent(Fixed(spaces.Sequence(NUMBERS), (np.float32([0, 50]),))).learn(24)


@pytest.mark.parametrize(
    ("own", "other", "message"),
    [
        (dict(actions=spaces.MultiDiscrete([2, 3])), dict(actions=spaces.MultiDiscrete([3, 2])), r"sizes \(2, 3\)"),
        (dict(actions=spaces.Discrete(3)), dict(actions=spaces.Discrete(3, start=1)), r"start at \(0,\)"),
        (dict(actions=spaces.Discrete(4)), dict(actions=spaces.MultiBinary(2)), r"sizes \(4,\)"),
        (dict(space=spaces.MultiDiscrete([2, 3])), dict(space=spaces.MultiDiscrete([3, 2])), r"sizes \[2, 3\]"),
        (dict(space=spaces.Box(0, 1, (1, 3))), dict(space=spaces.Box(0, 1, (3, 1))), r"shape \(1, 3\)"),
    ],
)
def test_an_agent_is_refused_spaces_that_fit_its_weights_by_chance(own, other, message):
    save_agent(agent(Fixed(**own)), "agent.safetensors")
    assert load_agent("agent.safetensors", env=Fixed(**own)).action_space == Fixed(**own).action_space
    with pytest.raises(ValueError, match=message):
        load_agent("agent.safetensors", env=Fixed(**other))


@pytest.mark.parametrize("space", [NUMBERS, spaces.Sequence(NUMBERS), spaces.Dict(x=NUMBERS)], ids=str)
def test_predict_refuses_nan(space):
    value = np.float32([0, np.nan])
    with pytest.raises(ValueError, match="NaN"):
        agent(Toy(space)).predict({spaces.Box: value, spaces.Sequence: [value], spaces.Dict: {"x": value}}[type(space)])


@pytest.mark.parametrize("n_envs", [1, 8])
def test_masks_that_a_reset_lacks_are_refused(n_envs):
    with pytest.raises(ValueError, match="info of reset and of every step"):
        agent(partial(Elsewhere, "info of steps"), n_envs=n_envs).learn(40)


def test_gymnasiums_mask_for_bits_is_kept_to():
    env = Fixed(actions=spaces.MultiBinary(3), info={"action_mask": np.int8([0, 1, 2])})
    agent(env).learn(60)
    assert {tuple(action) for action in env.got} == {(0, 1, 0), (0, 1, 1)}


@pytest.mark.parametrize("mask", [np.array([True, False, True]), np.ones(5, bool)])
def test_a_mask_whose_meaning_is_unclear_is_refused(mask):
    with pytest.raises(ValueError, match="each of the 6 options"):
        agent(Fixed(actions=spaces.MultiBinary(3), info={"action_mask": mask})).learn(8)


@pytest.mark.parametrize(
    ("space", "mask", "only"),
    [
        (spaces.MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 0, 0])), [1, 0]),
        (spaces.MultiDiscrete([2, 2]), [[False, True], [True, False]], [1, 0]),
        (spaces.Discrete(6), np.arange(6).reshape(2, 3) == 4, [4]),
        (spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(1)]), (np.int8([1, 0]), np.int8([1])), [0, 1]),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2)), dict(b=[0, 1], a=[1, 0]), [0, 1]),
    ],
)
def test_predict_takes_each_mask_that_learn_takes(space, mask, only):
    env, choices = Fixed(actions=space), Choices(space)
    env.action_masks = lambda: mask
    model = agent(env).learn(24)
    one = model.predict(env.value, action_masks=mask)[0]
    batches = [model.predict([env.value] * n, action_masks=[mask] * n)[0] for n in (1, 2)]
    assert np.concatenate([choices.as_rows(each) for each in (env.got, one, *batches)]).tolist() == [only] * 28


def test_one_mask_does_not_pass_for_those_of_a_batch():
    with pytest.raises(ValueError, match="each of the 3 observations"):
        as_masks([True, False], 3, Choices(spaces.Discrete(2)))


@pytest.mark.parametrize(
    "build",
    [
        lambda make: agent(make, n_envs=2),
        lambda make: agent(make, n_envs=2, vec_env="subproc"),
        lambda make: DTQN("AutoPolicy", make()),
        lambda make: DTQN("AutoPolicy", make_vec_env(make, wrapper_class=usable_observations)),
    ],
)
@pytest.mark.slow
def test_set_attr_reaches_the_environment(build):
    class Levels(Toy):
        level = 0

        def own(self):
            return self.level, self.bonus

    env = build(lambda: Levels(spaces.Sequence(NUMBERS))).get_env()
    env.set_attr("level", 3)
    env.set_attr("bonus", 4)
    assert env.env_method("own")[0] == (3, 4)
    env.close()


class Pair(gym.Env):
    """Pays for naming the two cards that it shows, each in its own part of the action."""

    observation_space = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])

    def __init__(self, actions, read):
        self.action_space, self.read = actions, read

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cards = self.np_random.integers([2, 3]).tolist()
        return self.cards, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.cards, float(np.equal(self.read(action), self.cards).sum()), True, False, {}


@pytest.mark.parametrize(
    ("actions", "read"),
    [
        (Pair.observation_space, list),
        (spaces.Dict(b=spaces.Discrete(3), a=spaces.Discrete(2)), lambda action: [action["a"], action["b"]]),
        (spaces.Box(np.array([-1, -1]), np.array([0, 1]), dtype=np.int32), lambda action: action + 1),
        (spaces.MultiDiscrete([2, 3], np.int32), list),
    ],
)
@pytest.mark.slow
def test_any_form_of_action_is_learned_from_a_tuple_that_comes_as_a_list(actions, read):
    model = make_agent(lambda: Pair(actions, read), seed=0, device="cpu").learn(800)
    hands = [[0, 2], [1, 0], [1, 1]]
    assert [list(read(model.predict(hand, deterministic=True)[0])) for hand in hands] == hands
    assert [list(read(action)) for action in model.predict(hands[:2], deterministic=True)[0]] == hands[:2]


def test_logged_actions_are_given_in_their_own_form():
    buffer = agent(Pair(Pair.observation_space, list)).replay_buffer
    buffer.add([0, 1], [0, 1], (1, 2), 0.0, True, [{}])
    assert buffer.actions[0].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("actions", "settings", "message"),
    [
        (spaces.Tuple([spaces.Discrete(2), NUMBERS]), {}, "continuous"),
        (spaces.Box(0, 2**31 - 1, (1,), np.int32), {}, "number of options"),
        (Pair.observation_space, dict(replay_buffer_class=ReplayBuffer), "leave replay_buffer_class out"),
    ],
)
def test_actions_that_cannot_be_learned_are_named(actions, settings, message):
    with pytest.raises(ValueError, match=message):
        DTQN("AutoPolicy", Fixed(actions=actions), **settings)


@pytest.mark.parametrize("lengths", [(2, 3), (2, 2), (1, 1), (0, 0)])
@pytest.mark.parametrize("nested", [False, True])
def test_predict_takes_a_batch_of_lists(lengths, nested):
    space = spaces.Sequence(NUMBERS)
    model = agent(Toy(spaces.Dict(things=space) if nested else space))
    lists = [list(np.random.default_rng(i).random((n, 2), np.float32)) for i, n in enumerate(lengths)]
    batch = [dict(things=each) for each in lists] if nested else lists
    one_by_one = th.cat([model.q_net(model.policy.obs_to_tensor(each)[0]) for each in batch])
    th.testing.assert_close(model.q_net(model.policy.obs_to_tensor(batch)[0]), one_by_one)
    assert model.predict(batch)[0].shape == (2,)


def counters(mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([partial(Counter, 2), partial(Counter, 3, True)], autoreset_mode=mode)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_gymnasiums_vector_environment_trains_as_sb3s_does(mode):
    theirs = agent(counters(mode)).learn(60)
    ours = agent(DummyVecEnv([partial(Counter, 2), partial(Counter, 3, True)])).learn(60)
    for name in ("observations", "next_observations", "rewards", "dones", "timeouts"):
        assert np.array_equal(getattr(theirs.replay_buffer, name), getattr(ours.replay_buffer, name))
    assert theirs._n_updates and th.equal(weights(theirs), weights(ours))
    assert [episode["l"] for episode in theirs.ep_info_buffer] == [episode["l"] for episode in ours.ep_info_buffer]


@pytest.mark.parametrize(
    "make",
    [
        partial(gym.make_vec, "CartPole-v1", 3),
        partial(gym.make_vec, "Blackjack-v1", 3),
        partial(gym.make_vec, "Taxi-v4", 3, "async"),
        partial(make_vec_env, "Blackjack-v1", 3),
        partial(SyncVectorEnv, [Strict] * 3),
        partial(SyncVectorEnv, [partial(Toy, spaces.Sequence(NUMBERS))] * 3),
        partial(SyncVectorEnv, [partial(Pair, Pair.observation_space, list)] * 3),
    ],
)
@pytest.mark.slow
def test_ready_vector_environments_train(make):
    model = agent(make()).learn(150)
    assert model.n_envs == 3 and model._n_updates
    model.get_env().close()


def test_what_cannot_be_done_to_a_ready_vector_environment_is_refused():
    for settings in dict(n_envs=4), dict(env_kwargs=dict(length=3)):
        with pytest.raises(ValueError, match="already made"):
            agent(counters(), **settings)
    with pytest.raises(ValueError, match="vectorization_mode='sync'"):
        agent(gym.wrappers.vector.ClipReward(gym.make_vec("CartPole-v1", 2), 0, 1))


class EndsInNan(Toy):
    def step(self, action):
        observation, reward, terminated, *rest = super().step(action)
        return observation * (np.nan if terminated else 1), reward, terminated, *rest


@pytest.mark.parametrize("settings", [{}, dict(double_q=True), dict(replay_buffer_class=ReplayBuffer, n_steps=1)])
def test_nan_in_the_last_observation_of_an_episode_does_no_harm(settings):
    assert weights(DTQN("AutoPolicy", EndsInNan(), **QUICK, **settings).learn(60)).isfinite().all()


def test_nor_does_it_in_a_history():
    assert weights(small(DTQN, HistoryWrapper(EndsInNan(), 3), "HistoryPolicy").learn(60)).isfinite().all()


def test_one_logged_step_for_several_environments_names_n_envs():
    with pytest.raises(ValueError, match="n_envs=1"):
        agent(Toy).replay_buffer.add(np.zeros(3), np.zeros(3), 0, 1.0, False, [{}])


@pytest.mark.parametrize(("name", "space"), [("observation_space", NUMBERS), ("action_space", spaces.Discrete(5))])
def test_a_space_that_changes_at_a_reset_is_named(name, space):
    class Configured(Toy):
        def reset(self, seed=None, options=None):
            setattr(self, name, space)
            return super().reset(seed=seed)

    with pytest.raises(ValueError, match=f"{name} was .* reset it once"):
        agent(Configured).learn(8)
    env = Configured()
    env.reset()
    assert agent(Monitor(env)).learn(24)._n_updates


def test_a_pettingzoo_environment_is_told_what_to_do():
    class Game:
        possible_agents = ("white", "black")

        def observation_space(self, agent):
            return NUMBERS

    for give in partial(agent, Game()), partial(agent, Game), partial(DTQN, "AutoPolicy", Game()):
        with pytest.raises(ValueError, match=r"PettingZoo.*one player"):
            give()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Toy(spaces.Text(5)), "^A network reads numbers"),
        (Fixed(actions=NUMBERS), "^function/env has continuous actions.* only make discrete choices"),
        (Fixed(spaces.Sequence(NUMBERS), np.zeros((5000, 2), np.float32)), "^This list has 5,000 .* show only those"),
    ],
)
def test_a_refusal_blames_the_environment_and_not_our_config(env, message):
    with pytest.raises(ValueError, match=message):
        agent(env).learn(8)
