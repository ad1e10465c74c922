import warnings
from copy import deepcopy
from inspect import signature

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn import (
    DTQN,
    ConvDTQNExtractor,
    DCQNExtractor,
    DTQNCallback,
    DTQNExtractor,
    HistoryWrapper,
    ProjectionDTQNExtractor,
    SequentialReplayBuffer,
)
from sb3_dtqn.learning.batch import shift_images
from tests.helpers import Counter, Toy, images, small, update, weights
from tests.learning.naive import OPTIONS, PLAIN, assert_update_is_the_naive_one, trained
from tests.released.write_94120ff import Ball

OFF = dict(n_steps=1, dueling=False)
ALL = dict(double_q=True, prioritized_replay=True, random_shift=2, n_steps=3, terminal_value=-3)
HL_GAUSS = dict(loss="hl_gauss", value_range=(-10, 10))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU"))]


def on_images(algorithm=DTQN, **kwargs):
    return small(algorithm, Toy(images(4, 36, 36)), "CnnPolicy", **kwargs)


def test_with_every_option_off_it_updates_as_stock_dqn_does_and_as_often():
    common = dict(learning_rate=1e-3, max_grad_norm=0.5, replay_buffer_class=ReplayBuffer)
    adam = dict(eps=1e-4, weight_decay=0)
    ours = on_images(**OFF, **common, policy_kwargs=dict(features_extractor_class=NatureCNN, optimizer_kwargs=adam))
    stock = on_images(DQN, **common, policy_kwargs=dict(optimizer_kwargs=adam))
    assert ours.learn(120)._n_updates == stock.learn(120)._n_updates == 25
    # Ours acts before the update that is due, so the two have played differently.
    ours.set_parameters(deepcopy(stock.get_parameters()))
    ours.replay_buffer, ours.target_update_interval, before = stock.replay_buffer, 10**6, weights(stock)
    for model in (ours, stock):
        np.random.seed(1)
        model.train(10, 8)
    assert (weights(stock) - before).abs().max() > 1e-3
    th.testing.assert_close(weights(ours), weights(stock), atol=1e-5, rtol=0)


@pytest.mark.parametrize("option", [{}, *OPTIONS, dict(random_shift=2)], ids=str)
def test_each_option_reaches_the_update(option):
    assert_update_is_the_naive_one(trained(small(DTQN, Ball("screen"), "CnnPolicy", **{**PLAIN, **option})))


class Catch(gym.Env):
    """A dot shows on the left, in the middle or on the right, and the action of that number is paid."""

    observation_space, action_space = images(4, 36, 36), spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side, row, column = self.np_random.integers([3, 32, 4])
        screen = np.full((4, 36, 36), 40, np.uint8)
        screen[-1, row : row + 4, 12 * self.side + column + 2 :][:, :4] = 255
        return screen, {}

    def step(self, action):
        return np.zeros((4, 36, 36), np.uint8), float(action == self.side), True, False, {}


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.slow
def test_learns_a_pixel_task(bf16):
    env = make_vec_env(Catch, 8)
    settings = dict(learning_rate=1e-3, batch_size=16, train_freq=1, exploration_final_eps=1.0, bf16=bf16)
    model = small(DTQN, env, "CnnPolicy", **settings, **HL_GAUSS, prioritized_replay=True, random_shift=1)
    assert evaluate_policy(model, env, 100)[0] < 0.6
    assert evaluate_policy(model.learn(1600), env, 100)[0] > 0.9


@pytest.mark.parametrize("loaded", [False, True])
def test_n_steps_and_gamma_can_change_at_every_update(loaded):
    model = small(DTQN, Toy(length=10**6), learning_rate=0.0, n_steps=2, buffer_size=5000, learning_starts=5000)
    model.learn(3000)
    if loaded:
        model.save("model"), model.save_replay_buffer("buffer")
        model = DTQN.load("model", model.env, device="cpu")
        model.load_replay_buffer("buffer")
    for parameter in model.policy.parameters():
        parameter.data.zero_()
    model.replay_buffer.gaps[:] = 0  # as this network would measure them
    for model.n_steps, model.gamma, total in [(3, 0.5, 1.75), (1, 0.5, 1), (3, 1.0, 3), (2, 0.25, 1.25)]:
        assert update(model, 2)["td_error"] == total
        assert model.replay_buffer.sample(2).rewards.tolist() == [[total]] * 2
    for name, value in dict(n_steps=0, gamma=2).items():
        with pytest.raises(ValueError, match=name):
            setattr(model, name, value)


def test_the_horizon_is_given_to_the_model_and_an_assignment_is_saved():
    with pytest.raises(ValueError, match="Give gamma and n_steps to DTQN itself"):
        small(DTQN, n_steps=1, replay_buffer_kwargs=dict(n_steps=3, gamma=0.5))
    model = small(DTQN, n_steps=3)
    model.n_steps = 4
    model.save("model")
    assert DTQN.load("model").replay_buffer.n_steps == 4


def test_it_neither_warns_of_n_steps_nor_inspects_the_stack(monkeypatch):
    monkeypatch.setattr("sb3_dtqn.sb3.buffers.inspect", None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = small(DTQN, n_steps=5, exploration_fraction=1, device="cpu").learn(24)
        model.save_replay_buffer("buffer")
        model.load_replay_buffer("buffer")
    assert model.replay_buffer.n_steps == 5


def test_a_buffers_subclass_still_does_the_sampling():
    class Doubling(SequentialReplayBuffer):
        def sample(self, *args, **kwargs):
            samples = super().sample(*args, **kwargs)
            return samples._replace(rewards=2 * samples.rewards)

    model = small(DTQN, Counter(1), replay_buffer_class=Doubling, buffer_size=1, learning_starts=99).learn(4)
    for parameter in model.policy.parameters():
        parameter.data.zero_()
    assert update(model)["td_error"] == 2 * 80


@pytest.mark.parametrize("native", [False, True])
def test_auto_bf16_needs_the_hardware_and_a_network_large_enough(native, monkeypatch):
    monkeypatch.setattr("sb3_dtqn.learning.learner.has_native_bf16", lambda _: native)
    full_size = small(DTQN, Toy(images(4, 84, 84)), "CnnPolicy", bf16="auto")
    for model, large in (full_size, True), (on_images(bf16="auto"), False), (small(DTQN, bf16="auto"), False):
        seen = set()
        model.q_net.q_net[-1].register_forward_hook(lambda _, inputs, outputs, seen=seen: seen.add(outputs.dtype))
        model.learn(24)
        assert (th.bfloat16 in seen) == (native and large)
        seen.clear()
        model.predict(model.env.reset(), deterministic=True)
        assert seen == {th.float32}


@pytest.mark.parametrize("extractor", [DTQNExtractor, ProjectionDTQNExtractor, ConvDTQNExtractor, DCQNExtractor])
@pytest.mark.parametrize("loss", [dict(loss="auto"), HL_GAUSS], ids=["auto", "hl_gauss"])
def test_saves_loads_and_trains_on(extractor, loss, tmp_path):
    policy_kwargs = dict(features_extractor_class=extractor)
    model = on_images(**ALL, **loss, policy_kwargs=policy_kwargs).learn(32)
    assert policy_kwargs == dict(features_extractor_class=extractor)
    model.save(tmp_path / "model")
    loaded = DTQN.load(tmp_path / "model", env=model.env, device="cpu")
    assert th.equal(weights(loaded), weights(model))
    assert (loaded.loss, loaded.learner.switch, loaded.replay_buffer.n_steps) == (model.loss, model.learner.switch, 3)
    assert not th.equal(weights(loaded.learn(24, reset_num_timesteps=False)), weights(model))


def test_learns_the_value_of_a_toy_game():
    env = Toy(spaces.Dict(card=spaces.Discrete(2)), length=1, reward=3.0)
    model = small(DTQN, env, "MultiInputPolicy", learning_rate=0.01, train_freq=1, exploration_final_eps=1.0).learn(200)
    assert model.q_net({"card": th.tensor([[0]])})[0].tolist() == pytest.approx([3, 3], abs=0.2)


def test_priorities_follow_the_errors():
    model = small(DTQN, Toy(length=1, reward=9.0), prioritized_replay=True, learning_rate=0.0, batch_size=256, **OFF)
    model.q_net.q_net[-1].weight.data.zero_()
    model.q_net.q_net[-1].bias.data.zero_()
    assert model.learn(24).replay_buffer.priorities.values.flatten()[:24] == pytest.approx(3)


def test_auto_loss_and_the_callback_both_switch():
    assert small(DTQN, loss="auto").learn(40).learner.switch.updates == 5
    model = small(DTQN).learn(80, DTQNCallback(window=10, cooldown=0, flat_tolerance=100))
    assert (type(model), model.learner.loss) == (DTQN, "mse")


def test_each_environment_explores_on_its_own():
    model = small(DTQN, make_vec_env("CartPole-v1", 8))
    model.exploration_rate, observations = 0.5, np.zeros((8, 4), np.float32)
    greedy = model.predict(observations, deterministic=True)[0]
    differs = np.array([model.predict(observations)[0] != greedy for _ in range(400)])
    assert differs.mean() == pytest.approx(0.25, abs=0.03)
    assert (~differs.any(axis=1)).mean() == pytest.approx(0.75**8, abs=0.05)  # one shared coin gives over a half
    assert model.predict(observations[0])[0].shape == ()


def test_shift_by_hand():
    image = np.arange(9, dtype=np.uint8).reshape(1, 1, 3, 3).repeat(3, axis=0)
    shifted = shift_images(image, np.array([[1, 0], [0, -2], [-5, 5]]))[..., 0].tolist()
    assert shifted == [[[0, 1, 2], [0, 1, 2], [3, 4, 5]], [[2, 2, 2], [5, 5, 5], [8, 8, 8]], [[6] * 3] * 3]


@pytest.mark.parametrize("channels", [1, 3, 4, 12, 128])
def test_any_number_of_channels_shifts_alike(channels):
    frames = np.random.randint(256, size=(2, channels, 9, 7), dtype=np.uint8)
    expected = np.pad(frames, [(0, 0), (0, 0), (2, 0), (0, 1)], "edge")[:, :, :9, 1:]
    assert np.array_equal(shift_images(frames, np.array([[2, -1]] * 2)), expected.transpose(0, 2, 3, 1))


def test_more_channels_than_opencv_takes_train_too():
    assert (
        small(DTQN, Toy(images(129, 130, 130)), "CnnPolicy", batch_size=1, learning_starts=0, bf16=True)
        .learn(1)
        ._n_updates
        == 1
    )


@pytest.mark.parametrize("history", [False, True])
@pytest.mark.slow
def test_the_targets_and_the_outputs_compile_to_one_graph_each(history, monkeypatch):
    """Pieces would each need their own CUDA graph."""
    graphs = []

    def count(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr("sb3_dtqn.learning.learner._compiled", lambda function, _: th.compile(function, backend=count))
    th.compiler.reset()
    options = dict(compile=True, bf16=True, double_q=True, **HL_GAUSS)
    model = small(DTQN, HistoryWrapper(Toy(), 4), "HistoryPolicy", **options) if history else on_images(**options)
    model.learn(32)
    assert len(graphs) == 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("option", "tolerance"), [("bf16", 0.05), ("compile", 0.005)])
@pytest.mark.slow
def test_fast_paths_agree_with_the_plain_one(device, option, tolerance, tmp_path):
    def step_taken(**fast):
        # A large eps makes the step proportional to the gradient, so that rounding stays small.
        policy_kwargs = dict(optimizer_kwargs=dict(eps=1.0, weight_decay=0))
        model = on_images(
            device=device,
            learning_rate=0.01,
            exploration_final_eps=1.0,
            policy_kwargs=policy_kwargs,
            **HL_GAUSS,
            **fast,
        )
        before = weights(model)
        return model.learn(32), weights(model) - before

    (plain, expected), (fast, actual) = step_taken(), step_taken(**{option: True})
    assert 0 < (actual - expected).norm() < tolerance * expected.norm()
    fast.save(tmp_path / "model")
    loaded = DTQN.load(tmp_path / "model", device=device)
    assert loaded.policy.state_dict().keys() == plain.policy.state_dict().keys()
    assert th.equal(weights(loaded), weights(fast)) and not getattr(loaded, option)


NUMBERS = [name for name, own in signature(DTQN).parameters.items() if isinstance(own.default, int | float)]


@pytest.mark.parametrize("name", [name for name in NUMBERS if name not in ("verbose", "_init_setup_model")])
@pytest.mark.parametrize("value", ["false", "10", float("nan"), [[1]]], ids=str)
def test_every_boolean_and_number_is_checked(name, value):
    with pytest.raises(ValueError, match=name):
        small(DTQN, **{name: value})
    with pytest.raises(ValueError, match=name):
        DTQN.load("unread.zip", **{name: value})


def test_a_falling_rate_stops_at_zero():
    assert small(DTQN, learning_rate=lambda left: left).learn(41).policy.optimizer.param_groups[0]["lr"] == 0


def test_a_newer_format_is_refused(tmp_path):
    model = small(DTQN)
    model.format_version = 99
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="upgrade"):
        DTQN.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(loss="l1"), "'huber', 'mse', 'auto'"),
        (dict(loss="hl_gauss"), "needs value_range"),
        (dict(value_range=(0, 1)), "only loss='hl_gauss'"),
        (dict(random_shift=2), "needs uint8 images"),
        (dict(policy=DQNPolicy), "one of DTQN's policies"),
        (dict(policy_kwargs=dict(dueling=False)), "ask for the head"),
        (dict(replay_buffer_class=ReplayBuffer), "need SequentialReplayBuffer"),
        (dict(bf16="false"), "bf16"),
        (dict(double_q="false"), "double_q must be True or False"),
        (dict(loss="hl_gauss", value_range="(0, 10)"), "needs value_range"),
        (dict(loss="hl_gauss", value_range=(0, float("nan"))), "needs value_range"),
        (dict(priority_alpha=2), "priority_alpha"),
        (dict(terminal_value=float("nan")), "terminal_value must be a number"),
        (dict(**HL_GAUSS, terminal_value=-11), "outside value_range"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        small(DTQN, **settings)


def test_an_assigned_loss_takes_over_unless_it_needs_another_head():
    model = small(DTQN, Toy(length=1, reward=3.0), learning_rate=0.0, train_freq=small(DTQN).train_freq).learn(24)
    for parameter in model.policy.parameters():
        parameter.data.zero_()
    for model.loss, expected in [("mse", 9), ("huber", 2.5)]:
        assert update(model)["loss"] == expected
    with pytest.raises(ValueError, match="loss can't change"):
        model.loss = "hl_gauss"
