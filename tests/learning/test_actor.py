import numpy as np
import pytest
from gymnasium import spaces
from sb3_dtqn.learning.explorer import Explorer

from sb3_dtqn.actions import Choices
from sb3_dtqn.learning.reward_scale import RewardScale
from sb3_dtqn.learning.settings import DTQNSettings


def explorer(n_actions=1000, **settings):
    return Explorer(DTQNSettings(**settings), Choices(spaces.Discrete(n_actions, seed=0)))


def actions(each, epsilon, steps, masks=None, done=False):
    values, played = np.eye(1, each.choices.n_columns).repeat(50, axis=0), []
    for step in range(steps):
        played.append(each.act(values, np.ones(values.shape, bool) if masks is None else masks(step), epsilon))
        each.observe(np.zeros(50), np.full(50, done), 1.0)
    return np.array(played)


@pytest.mark.parametrize("longest_hold", [1, 30])
def test_epsilon_is_the_share_of_random_steps_however_long_they_are_held(longest_hold):
    assert (actions(explorer(longest_hold=longest_hold), 0.2, 400) != 0).mean() == pytest.approx(0.2, abs=0.025)


@pytest.mark.parametrize(("done", "repeated"), [(False, 1 / 6), (True, 0)])
def test_holds_of_one_and_two_steps_come_four_to_one_and_end_with_the_episode(done, repeated):
    played = actions(explorer(longest_hold=2), 1.0, 200, done=done)
    assert (played[1:] == played[:-1]).mean() == pytest.approx(repeated, abs=0.015)


def test_a_held_action_is_dropped_when_it_turns_illegal():
    played = actions(explorer(4, longest_hold=30), 1.0, 40, lambda step: np.tile(np.arange(4) != step % 4, (50, 1)))
    assert (played != np.arange(40)[:, None] % 4).all()


def test_the_wait_for_rewards_ends_with_them_or_at_half_of_the_run_and_epsilon_falls_from_there():
    each = explorer(warm_up_rewards=2, learning_starts=10)
    assert each.is_warming_up(20, left=0.8) and not each.is_warming_up(50, left=0.5) and each.decay_left(20, 0.8) == 1
    each.rewards_seen = 2
    assert each.is_warming_up(9, 0.9) and not each.is_warming_up(21, 0.79) and each.decay_left(60, 0.4) == 0.5


def test_a_parts_state_carries_over_to_a_fresh_one():
    old, new, scale, fresh = explorer(), explorer(), RewardScale(), RewardScale()
    old.rewards_seen, old.waited = 3, 0.25
    scale.observe(np.array([0.0, -2, 2]))
    new.set_state(old.get_state())
    fresh.set_state(scale.get_state())
    assert (new.rewards_seen, new.waited, fresh.unit) == (3, 0.25, 2)
