"""What only a GPU can show. Run it with ``scripts/test --gpu tests/test_cuda.py``."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN

from sb3_dtqn import (
    DTQN,
    ConvDTQNExtractor,
    DCQNExtractor,
    DTQNCallback,
    DTQNExtractor,
    HistoryWrapper,
    ProjectionDTQNExtractor,
    ResumableCheckpointCallback,
    SequentialReplayBuffer,
    load_checkpoint,
    make_atari,
)
from sb3_dtqn.learning.learner import GPU_READ_INTERVAL
from sb3_dtqn.nets.policies import PlayerPolicy, SpritePolicy
from tests.helpers import BREAKOUT, Toy, images, small, weights

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU, and --gpu")

EXTRACTORS = dict(vit=DTQNExtractor, projection=ProjectionDTQNExtractor, conv=ConvDTQNExtractor, dcqn=DCQNExtractor)
NETWORKS = [*EXTRACTORS, "history", "sprites", "player", "list", "choices"]
OPTIONS = dict(double_q=True, prioritized_replay=True, loss="hl_gauss", value_range=(-10, 10), terminal_value=-3)
FAST = pytest.mark.parametrize("fast", [{}, dict(bf16=True, compile=True)], ids=["plain", "fast"])


@pytest.fixture(autouse=True)
def nothing_compiled():
    th.compiler.reset()


def agent(network, device="cuda", **kwargs):
    kwargs = {**OPTIONS, "device": device, "train_freq": 4, **kwargs}
    if network == "history":
        return small(DTQN, HistoryWrapper(Toy(), 5), "HistoryPolicy", **kwargs)
    if network in ("list", "choices"):
        env = Toy(spaces.Sequence(spaces.Box(-1, 1, (3,)), stack=True))
        env.action_space = spaces.Discrete(5) if network == "list" else spaces.MultiDiscrete([2, 3])
        return small(
            DTQN, env, "AutoPolicy", policy_kwargs=dict(features_extractor_kwargs=dict(position=[0])), **kwargs
        )
    if policy := {"sprites": SpritePolicy, "player": PlayerPolicy}.get(network):
        return small(DTQN, make_atari(BREAKOUT, observation="sprites"), policy, **kwargs)
    policy_kwargs = dict(features_extractor_class=EXTRACTORS[network])
    return small(DTQN, Toy(images(4, 36, 36)), "CnnPolicy", policy_kwargs=policy_kwargs, random_shift=2, **kwargs)


def q_values(model, observations):
    return model.q_net(model.policy.obs_to_tensor(observations)[0]).numpy(force=True)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_carries_on_on_the_other_device(network, first, second):
    model = agent(network, first).learn(40, ResumableCheckpointCallback(40, "run"))
    moved = load_checkpoint("run", DTQN, model.env, device=second)
    assert moved.device.type == second and th.equal(weights(moved).cpu(), weights(model).cpu())
    observations = model.env.reset()
    np.testing.assert_allclose(q_values(moved, observations), q_values(model, observations), atol=0.01)
    assert not th.equal(weights(moved.learn(8, reset_num_timesteps=False)).cpu(), weights(model).cpu())


@FAST
@pytest.mark.parametrize("network", NETWORKS)
def test_an_update_never_waits_for_the_device(network, fast):
    model = agent(network, learning_starts=300, **fast).learn(320)
    model.train(4 * GPU_READ_INTERVAL, model.batch_size)  # each new length of a list is compiled, which does wait
    model.learner.read_results(model)
    before = weights(model)
    th.cuda.set_sync_debug_mode("error")
    try:
        model.train(GPU_READ_INTERVAL - 1, model.batch_size)
    finally:
        th.cuda.set_sync_debug_mode("default")
    assert weights(model).isfinite().all() and not th.equal(weights(model), before)


@pytest.mark.parametrize("network", ["conv", "history"])
def test_errors_that_are_read_late_outlive_the_cuda_graphs_next_replay(network):
    def priorities(**fast):
        model = agent(network, learning_rate=0.0, exploration_final_eps=1.0, learning_starts=300, **fast).learn(300)
        model.train(GPU_READ_INTERVAL, model.batch_size)
        return model.replay_buffer.priorities.values

    expected = priorities()
    assert len(np.unique(expected)) > GPU_READ_INTERVAL
    np.testing.assert_allclose(priorities(compile=True), expected, atol=0.02)


@FAST
def test_a_loss_that_is_not_finite_leaves_the_weights_and_is_reported(fast):
    model = small(DTQN, Toy(reward=np.inf), device="cuda", **fast)
    before = weights(model)
    with pytest.raises(ValueError, match="not finite"):
        model.learn(40)
    assert th.equal(weights(model), before)


def test_stock_dqn_switches_its_loss():
    model = small(DQN, device="cuda", replay_buffer_class=SequentialReplayBuffer)
    model.learn(120, DTQNCallback(window=10, cooldown=0, flat_tolerance=100))
    assert model.loss_switches[0]["loss"] == "mse"
