import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from sb3_dtqn.learning.td import LOSSES, hl_gauss, td_targets
from sb3_dtqn.learning.update import td_update
from sb3_dtqn.nets.policies import QPolicy


def constant_policy(online, target, **kwargs):
    """Its networks give these outputs for a zero observation."""
    policy = QPolicy(spaces.Box(-1, 1, (1,)), spaces.Discrete(2), lambda _: 1.0, net_arch=[], **kwargs)
    policy.q_net.q_net[0].bias.data, policy.q_net_target.q_net[0].bias.data = th.tensor(online), th.tensor(target)
    return policy


def batch(*rewards, action=0, done=0.0, discount=None):
    zeros = th.zeros(len(rewards), 1)
    discounts = None if discount is None else zeros + discount
    return ReplayBufferSamples(zeros, zeros + action, zeros, zeros + done, th.tensor(rewards)[:, None], discounts)


def update(policy, samples, **kwargs):
    return td_update(policy, samples, **{"gamma": 1.0, "loss": "huber", "max_grad_norm": 100, **kwargs})


def test_losses():
    errors = th.tensor([3.0, -3.0, 0.5])
    assert LOSSES["huber"](errors).tolist() == [2.5, 2.5, 0.125]
    assert LOSSES["mse"](errors).tolist() == [9, 9, 0.25]


def test_targets():
    rewards, dones, next_q = th.tensor([[1.0], [2.0]]), th.tensor([[0.0], [1.0]]), th.tensor([[4.0, -9.0], [7.0, 7.0]])
    assert td_targets(rewards, dones, 0.5, next_q).tolist() == [[3], [2]]


@pytest.mark.parametrize(("double_q", "discount", "bootstrap"), [(False, None, 5), (True, None, 3), (False, 0.5, 2.5)])
def test_bootstrap(double_q, discount, bootstrap):
    _, errors = update(constant_policy([1.0, 2.0], [5.0, 3.0]), batch(0.0, discount=discount), double_q=double_q)
    assert errors.item() == bootstrap - 1


@pytest.mark.parametrize(("done", "target"), [(1.0, 1 + 0.5 * -3), (0.0, 1 + 0.5 * 5)])
def test_only_a_terminal_state_has_the_terminal_value(done, target):
    policy = constant_policy([-2.0, 2.0], [5.0, 3.0])
    _, errors = update(policy, batch(1.0, done=done, discount=0.5), terminal_value=-3)
    assert errors.item() == target + 2


def test_importance_weights_scale_the_loss_and_the_step():
    policy = constant_policy([0.0, 0.0], [0.0, 0.0], optimizer_class=th.optim.SGD)
    loss, errors = update(policy, batch(1.0, 3.0), loss="mse", weights=th.tensor([1.0, 0.5]))
    assert (loss.item(), errors.tolist()) == (2.75, [1, 3])
    assert policy.q_net.q_net[0].bias.tolist() == [2.5, 0]


def test_hl_gauss_by_hand():
    # Two bins of width 1 and sigma 0.75. A target at the top puts (0.4962 - 0.4088) / 0.4962 in the lower one.
    logits, edges = th.tensor([[0.25, 0.75]] * 3).log(), th.tensor([0.0, 1.0, 2.0])
    losses = hl_gauss(logits, th.tensor([[1.0], [2.0], [50.0]]), edges)
    at_top = 0.1761 * 1.3863 + 0.8239 * 0.2877
    assert losses.tolist() == pytest.approx([(1.3863 + 0.2877) / 2, at_top, at_top], abs=1e-3)


def test_hl_gauss_learns_the_value_of_the_action_taken():
    policy = constant_policy([0.0] * 40, [0.0] * 40, histogram=(-5, 5, 20), optimizer_kwargs=dict(weight_decay=0))
    for _ in range(100):
        update(policy, batch(1.3, action=1, done=1.0), loss="hl_gauss")
    assert policy.q_net(th.zeros(1, 1))[0].tolist() == pytest.approx([0, 1.3], abs=0.02)


@pytest.mark.parametrize("fused", [True, False])
def test_gradients_are_clipped(fused):
    policy = constant_policy([0.0, 0.0], [0.0, 0.0], optimizer_kwargs=dict(fused=fused))
    update(policy, batch(50.0), loss="mse", max_grad_norm=2)
    assert policy.optimizer.state[policy.q_net.q_net[0].bias]["exp_avg"].tolist() == pytest.approx([-0.2, 0])


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("reward", "loss"), [(th.nan, "huber"), (th.inf, "huber"), (1e30, "mse")])
def test_a_step_that_isnt_finite_changes_nothing(fused, reward, loss):
    policy, twin = (constant_policy([1.0, 2.0], [0.0, 0.0], optimizer_kwargs=dict(fused=fused)) for _ in range(2))
    assert update(policy, batch(reward), loss=loss)[0].isnan()
    update(policy, batch(4.0)), update(twin, batch(4.0))
    assert th.equal(policy.q_net.q_net[0].bias, twin.q_net.q_net[0].bias)
