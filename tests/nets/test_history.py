import pytest
import torch as th
from stable_baselines3.common.utils import obs_as_tensor

from sb3_dtqn import HistoryWrapper
from sb3_dtqn.nets.history import HistoryExtractor
from sb3_dtqn.nets.policies import HistoryPolicy
from tests.helpers import SPACES, Toy


def setting(steps, space=SPACES["dict"]):
    """A network with no weight left at zero, and the window of six after that many steps."""
    env = HistoryWrapper(Toy(space, length=99), 6)
    window = env.reset(seed=0)[0]
    for step in range(steps):
        window = env.step(step % 2)[0]
    network = HistoryPolicy(env.observation_space, env.action_space, lambda _: 0.0).q_net
    for parameter in network.parameters():
        parameter.data += 0.05 * th.randn_like(parameter)
    return network, obs_as_tensor({key: rows[None] for key, rows in window.items()}, "cpu")


def scrambled(window, rows, keys=None):
    window = {key: values.float().clone() for key, values in window.items()}
    for key in keys or set(window) - {"history_mask"}:
        window[key][:, rows] = 200 * th.rand_like(window[key][:, rows])
    return window


def test_padding_changes_no_value():
    network, window = setting(steps=2)
    assert th.equal(network.outputs(scrambled(window, slice(0, 3)))[:, 3:], network.outputs(window)[:, 3:])


def test_later_steps_change_no_value():
    network, window = setting(steps=9)
    before, after = network.outputs(window), network.outputs(scrambled(window, slice(4, 6)))
    assert th.equal(before[:, :4], after[:, :4]) and not th.equal(before[:, 4], after[:, 4])


@pytest.mark.parametrize("key", ["vector", "image_0", "previous_action", "previous_reward"])
def test_every_part_of_the_oldest_step_reaches_the_newest_value(key):
    network, window = setting(steps=9)
    assert not th.equal(network(window), network(scrambled(window, slice(0, 1), [key])))


def test_a_step_in_training_has_the_value_that_it_had_when_acting():
    network, window = setting(steps=4)
    trained = network.values(network.outputs(window))
    for steps in range(5):
        th.testing.assert_close(trained[:, 1 + steps], network(setting(steps)[1]))


def test_every_parameter_gets_a_gradient():
    network, window = setting(steps=3)
    network(window).square().sum().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in network.parameters())


def test_features_dim_and_a_window_of_another_length():
    extractor = HistoryExtractor(HistoryWrapper(Toy(), 4).observation_space, features_dim=32)
    right, wrong = (
        {key: th.from_numpy(rows)[None] for key, rows in HistoryWrapper(Toy(), length).reset()[0].items()}
        for length in (4, 1)
    )
    assert extractor(right).shape == (1, 4, 32)
    with pytest.raises(ValueError, match=r"shape \(batch, 4\), but got \(1, 1\)"):
        extractor(wrong)
