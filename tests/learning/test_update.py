from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_dtqn import DTQN, DTQNCallback, Objective
from sb3_dtqn.learning.metrics import Metrics
from sb3_dtqn.learning.objectives import MSE, HLGauss, Huber, SquashedHLGauss, WideHLGauss
from tests.helpers import Toy, small, update, weights

SGD = dict(optimizer_class=th.optim.SGD)


def constant(online, target, *rewards, action=0, done=False, optimizer=None, **settings):
    """A model whose networks give these outputs, and whose buffer holds one step for each reward."""
    settings = {"gamma": 1.0, "n_steps": 1, "dueling": False, "learning_rate": 1.0, "max_grad_norm": 100, **settings}
    model = small(DTQN, Toy(spaces.Box(-1, 1, (1,))), policy_kwargs=dict(net_arch=[], **(optimizer or {})), **settings)
    model.q_net.q_net[0].bias.data, model.q_net_target.q_net[0].bias.data = th.tensor(online), th.tensor(target)
    for reward in rewards:
        model.replay_buffer.add(*np.zeros((2, 1, 1)), np.array([action]), np.array([reward]), np.array([done]), [{}])
    return model


def outputs(model):
    return model.q_net.q_net[0].bias


def test_losses():
    values, targets = th.tensor([[3.0], [-3.0], [1.5]]), th.tensor([0.0, 0.0, 1.0])
    assert Huber().losses(values, targets).tolist() == [2.5, 2.5, 0.125]
    assert MSE().losses(values, targets).tolist() == [9, 9, 0.25]


@pytest.mark.parametrize(("double_q", "gamma", "bootstrap"), [(False, 1, 5), (True, 1, 3), (False, 0.5, 2.5)])
def test_bootstrap(double_q, gamma, bootstrap):
    assert update(constant([1.0, 2.0], [5.0, 3.0], 0, gamma=gamma, double_q=double_q))["td_error"] == bootstrap - 1


@pytest.mark.parametrize(("done", "target"), [(True, 1 + 0.5 * -3), (False, 1 + 0.5 * 5)])
def test_only_a_terminal_state_has_the_terminal_value(done, target):
    model = constant([-2.0, 2.0], [5.0, 3.0], 1, done=done, gamma=0.5, terminal_value=-3)
    assert update(model)["td_error"] == target + 2


@pytest.mark.parametrize(("action", "target"), [(0, 1 + 5), (1, 1 + 5 - 0.5 * (5 - 3))])
def test_an_action_that_trails_the_best_has_a_lower_target(action, target):
    assert update(constant([0.0, 0.0], [5.0, 3.0], 1, action=action, gap_weight=0.5))["td_error"] == target


@pytest.mark.parametrize(("action", "error"), [(0, 1 + 5 - 0.5 * (2 - 1) - 1), (1, 1 + 5 - 2)])
def test_the_gap_may_be_the_online_networks(action, error):
    model = constant([1.0, 2.0], [5.0, 3.0], 1, action=action, gap_weight=0.5, online_gap=True)
    assert update(model)["td_error"] == error


def test_the_warm_up_waits_for_rewards_but_only_half_of_the_run():
    settings = dict(warm_up_rewards=10, learning_starts=0, train_freq=1)
    assert small(DTQN, Toy(), **settings).learn(40)._n_updates == 40 - 9
    greedy = dict(exploration_initial_eps=0, exploration_final_eps=0, learning_rate=0)
    with pytest.warns(UserWarning, match="found 0 rewards in 20 steps"):
        model = small(DTQN, Toy(spaces.Box(1, 1, (1,)), reward=0.0), **settings, **greedy).learn(40)
    actions = model.replay_buffer.actions[:40].ravel()
    assert model._n_updates == 21 and len(set(actions[:20])) == 2 and len(set(actions[20:])) == 1


def test_a_run_that_stops_while_it_waits_for_rewards_says_so():
    model = small(DTQN, Toy(reward=0.0), warm_up_rewards=1, learning_starts=0)
    with pytest.warns(UserWarning, match="found 0 rewards in 10 steps"):
        model.learn(1000, lambda *_: model.num_timesteps < 10)


def test_the_suggested_range_holds_the_widened_gaps():
    metrics, one = Metrics(), np.ones(1)
    with pytest.warns(UserWarning, match=r"Try value_range=\(-1.2, 1\)"):  # 0 - 1, less a tenth of the new width
        while not metrics.warned:
            metrics.watch_clipping(1, SimpleNamespace(rewards=one, discounts=one, dones=one), HLGauss(0, 1, 2), 0, 0.5)


def test_importance_weights_scale_the_loss_and_the_gradient():
    model = constant(
        [0.0, 0.0], [0.0, 0.0], 1, 3, loss="mse", prioritized_replay=True, priority_beta=0.5, optimizer=SGD
    )
    model.replay_buffer.set_priorities(np.arange(2), np.array([2.0, 8.0]))
    model.replay_buffer.priorities.draw = lambda _: (np.array([0, 1]), np.array([0.2, 0.8]))
    # The weights are 1 and (1 / 4) ** 0.5. Without them, the loss would be 5 and the step 4.
    assert update(model, 2)["loss"] == (1 * 1**2 + 0.5 * 3**2) / 2
    assert outputs(model).tolist() == [(1 * 2 * 1 + 0.5 * 2 * 3) / 2, 0]
    assert model.replay_buffer.priorities.values.flatten()[:2] == pytest.approx([1, 3**0.5])


def test_hl_gauss_by_hand():
    # Two bins of width 1 and sigma 0.75. A target at the top puts (0.4962 - 0.4088) / 0.4962 in the lower one.
    objective, logits = HLGauss(0, 2, 2), th.tensor([[0.25, 0.75]] * 3).log()
    at_top = 0.1761 * 1.3863 + 0.8239 * 0.2877
    losses = objective.losses(logits, th.tensor([1.0, 2.0, 50.0]))
    assert losses.tolist() == pytest.approx([(1.3863 + 0.2877) / 2, at_top, at_top], abs=1e-3)
    assert objective.values(logits).tolist() == pytest.approx([0.25 * 0.5 + 0.75 * 1.5] * 3)


def test_hl_gauss_learns_the_value_of_the_action_taken():
    settings = dict(
        loss="hl_gauss", value_range=(-5, 5), n_bins=20, optimizer=dict(optimizer_kwargs=dict(weight_decay=0))
    )
    model = constant([0.0] * 52, [0.0] * 52, 1.3, action=1, done=True, **settings)
    for _ in range(100):
        update(model)
    assert model.q_net(th.zeros(1, 1))[0].tolist() == pytest.approx([0, 1.3], abs=0.02)


class Quantiles(Objective):
    n_outputs = 2

    def values(self, outputs):
        return outputs.mean(dim=-1)

    def losses(self, outputs, targets):
        errors = targets[..., None] - outputs
        return (errors * (th.tensor([0.25, 0.75]) - (errors < 0).float())).sum(dim=-1)


def test_a_new_objective_is_one_class():
    model = constant([0.0] * 4, [0.0] * 4, 8, done=True, loss=Quantiles(), optimizer=SGD)
    assert update(model)["loss"] == 8 and outputs(model).tolist() == [0.25, 0.75, 0, 0]
    model.save("model")
    loaded = DTQN.load("model", model.env, device="cpu")
    assert loaded.q_net(th.zeros(1, 1)).tolist() == [[0.5, 0]]
    assert not th.equal(weights(loaded.learn(24)), weights(model))
    with pytest.raises(ValueError, match="leave it out"):
        loaded.learn(4, DTQNCallback())


@pytest.mark.parametrize("fused", [True, False])
def test_gradients_are_clipped(fused):
    model = constant(
        [0.0, 0.0], [0.0, 0.0], 50, loss="mse", max_grad_norm=2, optimizer=dict(optimizer_kwargs=dict(fused=fused))
    )
    assert update(model)["grad_norm"] == 100
    assert model.policy.optimizer.state[outputs(model)]["exp_avg"].tolist() == pytest.approx([-0.2, 0])


@pytest.mark.parametrize(("reward", "loss"), [(th.nan, "huber"), (th.inf, "huber"), (1e30, "mse")])
def test_a_step_that_isnt_finite_changes_nothing(reward, loss):
    model = constant([1.0, 2.0], [0.0, 0.0], reward, loss=loss)
    with pytest.raises(ValueError, match="not finite"):
        update(model)
    assert outputs(model).tolist() == [1, 2] and not model.policy.optimizer.state


@pytest.mark.parametrize(("info", "target"), [({"lost_life": True}, 1 + 0.5 * -3), ({}, 1 + 0.5 * 2)])
def test_only_a_lost_life_has_its_value(info, target):
    model = constant([-2.0, 2.0], [5.0, 3.0], gamma=0.5, terminal_value=2, lost_life_value=-3)
    model.replay_buffer.add(*np.zeros((2, 1, 1)), np.array([0]), np.array([1]), np.array([True]), [info])
    assert update(model)["td_error"] == target + 2


def test_squashed_bins_by_hand():
    # The bins' centres are -1.5 and 1.5, and 3 sinh(0.75 / 3) = 0.7578.
    objective, logits = SquashedHLGauss(-3, 3, 2), th.tensor([[0.25, 0.75]]).log()
    assert objective.values(logits).item() == pytest.approx(0.7578, abs=1e-4)
    plain = HLGauss(-3, 3, 2).losses(logits, th.tensor([0.75]))
    assert objective.losses(logits, th.tensor([0.7578])).item() == pytest.approx(plain.item(), abs=1e-4)
    assert objective.bounds == pytest.approx((-3.5256, 3.5256), abs=1e-4)


AUTO = dict(loss="hl_gauss", value_range="auto")


def test_an_automatic_range_learns_the_same_from_rewards_of_any_size():
    tiny, huge = (small(DTQN, Toy(reward=size), **AUTO).learn(100) for size in (2**-10, 2**10))
    assert (tiny.reward_scale, huge.reward_scale) == (2**-10, 2**10) and th.equal(weights(tiny), weights(huge))
    huge.save("model")
    assert DTQN.load("model").reward_scale == 2**10


def test_the_scale_is_the_mean_size_of_the_rewards_even_if_they_come_after_the_warm_up():
    model = small(DTQN, env := Toy(reward=0.0), **AUTO).learn(40)
    assert model.reward_scale == 1
    for env.reward in (-100.0, 0.0, 300.0):
        model.learn(8, reset_num_timesteps=False)
    assert model.reward_scale == 200


def test_a_rare_prize_among_tiny_costs_fits_the_automatic_range_once_it_recurs():
    model = small(DTQN, env := Toy(reward=-(2**-10)), **AUTO, learning_starts=10**6, train_freq=1).learn(1_000)
    env.reward = 500.0
    assert model.learn(3, reset_num_timesteps=False).reward_scale == 2**-10
    assert model.learn(1, reset_num_timesteps=False).reward_scale == 5


@pytest.mark.parametrize("n_bins", [21, 51, 101])
@pytest.mark.parametrize("rare", [-100.0, 100.0, 0.3])
def test_the_best_histogram_of_the_automatic_range_has_the_mean_of_its_targets(rare, n_bins):
    objective, targets = WideHLGauss(-18, 18, n_bins), th.tensor([1.0] * 49 + [rare])
    logits = th.zeros(n_bins, requires_grad=True)
    optimizer = th.optim.Adam([logits], 0.5, betas=(0.5, 0.9), eps=1e-12)
    for _ in range(400):
        optimizer.zero_grad()
        objective.losses(logits, targets).mean().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.985
    assert objective.values(logits).item() == pytest.approx(targets.mean().item(), abs=0.02)


def test_a_saved_automatic_range_refuses_another():
    small(DTQN, Toy(), **AUTO).save("model")
    with pytest.raises(ValueError, match="ask for the head"):
        DTQN.load("model", value_range=(0, 1000))


def test_returns_beyond_the_automatic_range_give_a_warning():
    model = constant([0.0] * 102, [0.0] * 102, 1e4, done=True, **AUTO)
    model.progress.rewards_seen = 1  # or this reward would set the unit
    with pytest.warns(UserWarning, match="605 times the mean reward"):
        for _ in range(20):
            update(model)
