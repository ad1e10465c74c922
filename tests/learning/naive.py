"""DTQN's loss, one sample at a time and straight from the stored steps: the twin that the real update must match."""

import numpy as np
import pytest
import torch as th
from scipy.stats import norm

from tests.helpers import update

PLAIN = dict(n_steps=1, dueling=False, learning_rate=0.01, gamma=0.9, max_grad_norm=1e9, target_update_interval=999)
OPTIONS = [
    dict(double_q=True),
    dict(n_steps=3),
    dict(prioritized_replay=True),
    dict(loss="mse"),
    dict(terminal_value=-3),
    dict(dueling=True),
    dict(loss="hl_gauss", value_range=(-2, 9), n_bins=11),
]


def trained(model):
    """With an online network that differs from its target, and priorities that differ from each other."""
    model.learning_starts = 260  # by when a history's inputs are scaled for good
    model.learn(320)
    gaps = model.replay_buffer.gaps  # some stop a return, and some are paid back
    gaps[:] = np.random.uniform(0, 1.5 * model.learner.usual_error, gaps.shape)
    return model


def assert_update_is_the_naive_one(model, every_step=False, tolerance=1e-4, batch_size=12):
    np.random.seed(1)
    expected = _loss(model, every_step, batch_size)
    gradients = th.autograd.grad(expected, list(model.q_net.parameters()))
    np.random.seed(1)
    assert update(model, batch_size)["loss"] == pytest.approx(expected.item(), rel=tolerance)
    theirs, ours = (
        th.cat([g.flatten() for g in side]) for side in (gradients, [p.grad for p in model.q_net.parameters()])
    )
    assert (ours - theirs).norm() < 3 * tolerance * theirs.norm()


def _loss(model, every_step, batch_size):
    buffer, store = model.replay_buffer, model.replay_buffer.store
    if model.prioritized_replay:
        steps, probabilities = buffer.priorities.draw(batch_size)
        weights = (probabilities.min() / probabilities) ** model.priority_beta
    else:
        steps, weights = buffer._draw(batch_size)[0], np.ones(batch_size)
    limit = model.random_shift
    shifts = [np.random.randint(-limit, limit + 1, (batch_size, 2)) for _ in range(2)]

    def outputs(network, step, side, sample):
        (stored,) = store.observations(np.array([step]), np.array([step]), np.array([0]))[side : side + 1]
        if every_step:
            return network.outputs({key: th.tensor(rows) for key, rows in stored.items()})[0]
        top, left = limit - shifts[side][sample]
        padded = np.pad(stored[""], [(0, 0), (0, 0), (limit, limit), (limit, limit)], "edge")
        return network.outputs(th.tensor(padded[..., top : top + 18, left : left + 20]))

    def get(column, step):
        return store.columns[column][step, 0].item()

    def goes_on(step):
        """Whether a return takes in the next step too."""
        return not get("done", step) and step + 1 < store.end and buffer.gaps[step + 1, 0] <= model.learner.usual_error

    total = 0
    for sample, (drawn, weight) in enumerate(zip(steps, weights, strict=True)):
        last = first = drawn
        while last - drawn + 1 < model.n_steps and goes_on(last):
            last += 1
        while every_step and drawn - first < 3 and first and not get("done", first - 1):
            first -= 1
        losses = []
        for step in range(first, drawn + 1):
            end = step + 1  # the step whose observation is the successor
            while end < min(step + model.n_steps, last + 1) and goes_on(end - 1):
                end += 1
            where, row = ((drawn, 0), end - drawn - 1) if end <= drawn else ((last, 1), end - last - 2)
            online, target = (
                net.values(outputs(net, *where, sample)[row]) for net in (model.q_net, model.q_net_target)
            )
            value = target[(online if model.double_q else target).argmax()].item()
            value = model.terminal_value if get("terminal", end - 1) else value
            for earlier in reversed(range(step, end)):
                refund = buffer.gaps[earlier, 0].item() if earlier > step else 0
                value = get("reward", earlier) + refund + model.gamma * value
            losses.append(
                _one_loss(model, outputs(model.q_net, drawn, 0, sample)[step - drawn - 1, get("action", step)], value)
            )
        total += weight * sum(losses) / len(losses) / batch_size
    return total


def _one_loss(model, outputs, target):
    if model.loss == "hl_gauss":
        mass = np.diff(norm.cdf(np.arange(-2 - 3, 10 + 3), np.clip(target, -2, 9), 0.75))
        return -(th.tensor(mass / mass.sum()) * outputs.log_softmax(0)).sum()
    error = (outputs[0] - target).abs()
    return error**2 if model.loss == "mse" else error**2 / 2 if error < 1 else error - 0.5
