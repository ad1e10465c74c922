import re
import warnings

import pytest
import torch as th
from stable_baselines3 import DQN
from torch import nn

from sb3_dtqn import DTQN, LossSwitchCallback
from sb3_dtqn.learning.metrics import dormant_share
from tests.helpers import Toy, small, update
from tests.learning.test_update import constant

SIGNS = {"q_mean", "td_error", "grad_norm", "clipped_targets", "dormant_units"}


def test_signs_by_hand():
    signs = update(constant([1.0, 2.0], [5.0, 3.0], 0, loss="mse"))
    assert [signs[name] for name in ("q_mean", "td_error", "grad_norm", "clipped_targets")] == [1, 4, 8, 0]


def test_the_share_of_clipped_targets():
    logits = [0.0] * 2 * (3 + 2 + 3)
    model = constant(logits, logits, -11, 0, 10, 50, done=True, loss="hl_gauss", value_range=(-10, 10), n_bins=2)
    assert update(model, 4000)["clipped_targets"] == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("algorithm", [DTQN, DQN])
def test_every_sign_is_logged(algorithm):
    logged = small(algorithm).learn(24, LossSwitchCallback(), log_interval=None).logger.name_to_value
    assert {f"train/{name}" for name in SIGNS} <= logged.keys()


def test_dormant_units_by_hand():
    network = nn.Sequential(nn.Conv2d(1, 4, 1), nn.ReLU(), nn.Flatten(), nn.Dropout(), nn.Linear(24, 1), nn.ReLU())
    network[0].weight.data = th.tensor([1.0, -1.0, 0.001, 2.0]).view(4, 1, 1, 1)
    network[0].bias.data.zero_(), network[4].bias.data.fill_(99)
    random = th.get_rng_state()
    assert dormant_share(network, th.ones(5, 1, 2, 3)) == pytest.approx(2 / 5)
    assert network[3].training and th.equal(th.get_rng_state(), random) and not network[1]._forward_hooks


@pytest.mark.parametrize(("reward", "length", "largest"), [(50, 1, 50), (-50, 1, -50), (5, 999, 50)])
@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.slow
def test_clipped_targets_warn_once_with_a_range_that_fits(reward, length, largest, n_steps):
    def warned(value_range):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            settings = dict(loss="hl_gauss", value_range=value_range, gamma=0.9, train_freq=1, learning_rate=0.01)
            small(DTQN, Toy(length=length, reward=reward), n_steps=n_steps, **settings).learn(100).learn(100)
        return [str(warning.message) for warning in caught if "value_range" in str(warning.message)]

    (message,) = warned((-10, 10))
    own, advised = (tuple(map(float, pair)) for pair in re.findall(r"value_range=\((\S+), (\S+)\)", message))
    assert own == (-10, 10) and advised[0] < largest < advised[1]
    assert advised[1] < advised[0] + 80 or n_steps > 1  # a longer return gets gaps back, which are noise here
    assert not warned(advised)
