import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_dtqn import DTQN
from sb3_dtqn.learning.progress import Progress
from sb3_dtqn.learning.reward_scale import RewardScale
from sb3_dtqn.learning.settings import DTQNSettings
from tests.helpers import Toy, small

N_ENVS = 50


def actor(n_actions=1000, **settings):
    """Its network values action 0 at 1, and the others at 0."""
    env = Toy()
    env.action_space = spaces.Discrete(n_actions)
    model = small(DTQN, env, dueling=False, policy_kwargs=dict(net_arch=[]), **settings)
    model.q_net.q_net[0].bias.data = th.eye(1, n_actions)[0]
    model.actor.start(N_ENVS)
    return model.actor


def actions(each, epsilon, steps, masks=lambda _: None, done=False):
    played = []
    for step in range(steps):
        played.append(each.act(np.zeros((N_ENVS, 3), np.float32), masks(step), epsilon, warming_up=False)[:, 0])
        each.observe(np.zeros(N_ENVS), np.full(N_ENVS, done), 1.0)
    return np.array(played)


@pytest.mark.parametrize("longest_hold", [1, 30])
def test_epsilon_is_the_share_of_random_steps_however_long_they_are_held(longest_hold):
    assert (actions(actor(longest_hold=longest_hold), 0.2, 400) != 0).mean() == pytest.approx(0.2, abs=0.025)


@pytest.mark.parametrize(("done", "repeated"), [(False, 1 / 6), (True, 0)])
def test_holds_of_one_and_two_steps_come_four_to_one_and_end_with_the_episode(done, repeated):
    played = actions(actor(longest_hold=2), 1.0, 200, done=done)
    assert (played[1:] == played[:-1]).mean() == pytest.approx(repeated, abs=0.015)


def test_a_held_action_is_dropped_when_it_turns_illegal():
    played = actions(actor(4, longest_hold=30), 1.0, 40, lambda step: np.tile(np.arange(4) != step % 4, (N_ENVS, 1)))
    assert (played != np.arange(40)[:, None] % 4).all()


def test_each_action_comes_with_how_far_it_trails_the_best():
    each = actor(2)
    (taken,) = actions(each, 1.0, 1)
    assert 0 < taken.sum() < N_ENVS and each.gaps.tolist() == taken.tolist()


def test_the_wait_for_rewards_ends_with_them_or_at_half_of_the_run_and_epsilon_falls_from_there():
    def at(step, progress):
        progress.advance(step, remaining=1 - step / 100)
        return progress

    paid, unpaid = (Progress(DTQNSettings(warm_up_rewards=2, learning_starts=10)) for _ in range(2))
    assert at(49, unpaid).is_warming_up and not at(50, unpaid).is_warming_up
    assert at(20, paid).is_warming_up and paid.exploration_remaining == 1
    paid.rewards_seen = 2
    assert at(9, paid).is_warming_up and not at(21, paid).is_warming_up
    assert at(60, paid).exploration_remaining == pytest.approx(0.5)


def test_a_parts_state_carries_over_to_a_fresh_one():
    old, new, scale, fresh = Progress(DTQNSettings()), Progress(DTQNSettings()), RewardScale(), RewardScale()
    old.rewards_seen, old.waited_steps = 3, 25
    scale.observe(np.array([0.0, -2, 2]))
    new.set_state(old.get_state())
    fresh.set_state(scale.get_state())
    assert (new.rewards_seen, new.waited_steps, fresh.unit) == (3, 25, 2)
