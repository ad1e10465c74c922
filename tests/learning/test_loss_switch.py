import json
from math import inf, nan

import numpy as np
import pytest

from sb3_dtqn.learning.loss_switch import LossSwitch
from tests.helpers import ROOT


def switches(rule, losses):
    """The number of each update that made it switch, and the new loss."""
    return [(update, rule.loss) for update, loss in enumerate(losses, start=1) if rule.observe(loss)]


def short(loss):
    return LossSwitch(loss, window=20, cooldown=5)


def test_a_flat_loss_switches_after_the_cooldown_and_a_full_window():
    assert switches(short("huber"), [1.0] * 100) == [(25, "mse")]


@pytest.mark.parametrize(("late", "flat"), [(1.04, True), (0.96, True), (1.06, False), (0.94, False)])
def test_the_tolerance_by_hand(late, flat):
    assert bool(switches(short("huber"), [9] * 5 + [1] * 10 + [late] * 10)) == flat


def test_a_steady_sawtooth_is_flat_and_steady_spikes_are_not():
    assert switches(short("huber"), [1.4, 1.4, 1.2, 1.2, 1, 1, 1, 1, 1, 1] * 3) == [(25, "mse")]
    assert switches(short("huber"), [9, 1, 1, 1, 1, 1, 1, 1, 1, 1] * 9) == []


@pytest.mark.parametrize(("spike", "expected"), [(4.9, []), (5.1, [(31, "huber")])])
def test_a_block_three_times_the_median_is_volatile(spike, expected):
    assert switches(short("mse"), [1] * 30 + [spike]) == expected


def test_each_switch_opens_a_fresh_window_after_a_cooldown():
    assert switches(short("mse"), [1] * 30 + [99] * 6 + [1] * 40) == [(31, "huber"), (56, "mse")]


@pytest.mark.parametrize("value", [nan, inf])
def test_a_loss_that_is_not_finite_leaves_mse_at_once(value):
    assert switches(short("mse"), [value, value]) == [(1, "huber")]


@pytest.mark.parametrize(("name", "expected"), [("raw", [(12_000, "mse")]), ("clipped", [])])
def test_the_defaults_neither_flap_nor_sleep_on_real_atari_losses(name, expected):
    """The first loss levels off and then stays noisy but bounded. The second never stops rising."""
    trace = json.loads((ROOT / f"benchmarks/results/loss_trace_{name}.json").read_text())
    assert switches(LossSwitch(), np.repeat(trace["means"], 100).tolist()) == expected


@pytest.mark.parametrize("settings", [dict(loss="l1"), dict(window=5), dict(cooldown=-1), dict(spike_ratio=1)])
def test_bad_input_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        LossSwitch(**settings)
