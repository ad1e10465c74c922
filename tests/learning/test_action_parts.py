import pytest
import torch as th
from gymnasium import spaces

from sb3_dtqn import DTQN, make_atari
from tests.helpers import BREAKOUT, Toy, small, weights

PARTS = [[0, 0], [1, 0], [0, 1], [1, 1]]


def four_actions(**settings):
    env = Toy()
    env.action_space = spaces.Discrete(4)
    return small(DTQN, env, policy_kwargs=dict(net_arch=[]), **settings)


def test_an_actions_value_is_the_states_plus_its_parts_centred_advantages():
    model = four_actions(action_parts=PARTS)
    model.q_net.q_net[0].bias.data = th.tensor([10.0, 2, 6])
    assert model.q_net(th.zeros(1, 3)).tolist() == [[10 - 1 - 3, 10 + 1 - 3, 10 - 1 + 3, 10 + 1 + 3]]


@pytest.mark.parametrize("vec_env", ["dummy", "ale"])
def test_a_joystick_has_the_switches_that_the_game_uses_and_loads_without_it(vec_env):
    model = small(DTQN, make_atari(BREAKOUT, vec_env=vec_env), "CnnPolicy", action_parts="joystick").learn(24)
    # NOOP, FIRE, RIGHT and LEFT, by LEFT, RIGHT and FIRE
    assert model.q_net.action_parts == [[0, 0, 0], [0, 0, 1], [0, 1, 0], [1, 0, 0]]
    model.save("model")
    assert th.equal(weights(DTQN.load("model", device="cpu")), weights(model))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(action_parts="joystick"), "needs an Atari game"),
        (dict(action_parts="joystik"), "joystick"),
        (dict(action_parts=PARTS[:3]), "each of the 4 actions"),
        (dict(action_parts=[[0], [1], [0, 1], [2]]), "each of the 4 actions"),
        (dict(action_parts=True), "each of the 4 actions"),
        (dict(action_parts=[[0], [1], [0], [1]]), "same row"),
    ],
)
def test_parts_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        four_actions(**settings)


def test_without_dueling_they_have_no_effect_and_say_so():
    with pytest.warns(UserWarning, match="no effect without dueling=True"):
        assert four_actions(action_parts=PARTS, dueling=False).q_net.q_net[0].out_features == 4
