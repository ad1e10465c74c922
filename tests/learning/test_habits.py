import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_dtqn import DTQN, HistoryWrapper
from sb3_dtqn.learning.habits import Habits
from tests.helpers import Toy, small, update
from tests.learning.test_update import constant


def test_one_step_by_hand():
    habits = Habits(np.array([[0, 0], [1, 0], [1, 1]]), noise=0.5)
    habits.start(1)
    habits.draws[0], habits.unit = [2, -1], 2
    # The spread of these values is 2 as well, so the unit stays.
    values = np.array([[-(6**0.5), 0, 6**0.5]])
    assert habits.perturb(values) - values == pytest.approx(np.array([[0, 2, 1]]))
    habits.recent.extend([0, 2] * 10 + [0])
    habits.observe(np.array([2.0]), np.array([True]), pace=0.5)  # one deviation above the mean of 1
    assert habits.mean == pytest.approx([0.025, -0.0125]) and habits.bias == pytest.approx([0, 0.05, 0.025])
    assert habits.noise == pytest.approx(0.5 * np.exp(0.005 * 1.5)) and not habits.returns.any()


class PaysForOnes(Toy):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action), *rest


def test_a_habit_is_learned_where_the_q_values_learn_nothing_and_is_saved():
    env = make_vec_env(PaysForOnes, 8, seed=0)
    model = small(DTQN, env, habit_noise=1, learning_rate=0, train_freq=50, exploration_fraction=0.01).learn(10_000)
    observations = np.random.uniform(-1, 1, (200, 3))
    actions, _ = model.predict(observations, deterministic=True)
    assert actions.mean() > 0.9 and model.actor.habits.mean[1] - model.actor.habits.mean[0] > 1.5
    model.save("model")
    loaded = DTQN.load("model", make_vec_env(PaysForOnes, 2), device="cpu")
    assert np.array_equal(loaded.predict(observations, deterministic=True)[0], actions)
    assert np.array_equal(loaded.actor.habits.mean, model.actor.habits.mean) and loaded.learn(
        200
    ).actor.habits.draws.shape == (2, 2)


def test_a_habit_changes_the_choice_but_no_value_in_the_update():
    model = constant([1.0, 2.0], [5.0, 3.0], 0, habit_noise=1)
    for network in (model.q_net, model.q_net_target):
        network.habit.copy_(th.tensor([100.0, 0]))
    assert model.predict(np.zeros(1), deterministic=True)[0] == 0
    assert update(model)["td_error"] == 5 - 1


def test_an_agent_with_memory_learns_a_habit_too():
    env = make_vec_env(lambda: HistoryWrapper(PaysForOnes(), 2), 8, seed=0)
    settings = dict(habit_noise=1, learning_rate=0, train_freq=50, exploration_fraction=0.01)
    model = small(DTQN, env, "HistoryPolicy", **settings).learn(4_000)
    window = model.policy.obs_to_tensor(env.reset())[0]
    added = model.q_net(window) - model.q_net.outputs(window)[:, -1, :, 0]
    assert model.actor.habits.bias[1] > 0 > model.actor.habits.bias[0]
    assert added.detach().numpy() == pytest.approx(np.tile(model.actor.habits.bias, (8, 1)), abs=1e-7)
