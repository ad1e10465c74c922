import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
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
)
from sb3_dtqn.learning.batches import prepare_images, shift_images
from sb3_dtqn.learning.update import td_losses
from tests.helpers import Toy, images, small, weights

OFF = dict(n_steps=1, dueling=False)
ALL = dict(double_q=True, prioritized_replay=True, random_shift=2, n_steps=3, terminal_value=-3)
HL_GAUSS = dict(loss="hl_gauss", value_range=(-10, 10))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU"))]


def on_images(algorithm=DTQN, **kwargs):
    return small(algorithm, Toy(images(4, 36, 36)), "CnnPolicy", **kwargs)


def test_with_every_option_off_it_is_stock_dqn():
    common = dict(learning_rate=1e-3, exploration_fraction=0.5, exploration_final_eps=0.1, max_grad_norm=0.5)
    adam = dict(eps=1e-4, weight_decay=0)
    ours = on_images(**OFF, **common, policy_kwargs=dict(features_extractor_class=NatureCNN, optimizer_kwargs=adam))
    before = weights(ours)
    ours.learn(120)
    stock = on_images(DQN, **common, policy_kwargs=dict(optimizer_kwargs=adam)).learn(120)
    assert (weights(stock) - before).abs().max() > 1e-3
    th.testing.assert_close(weights(ours), weights(stock), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "option",
    [
        dict(double_q=True),
        dict(n_steps=3),
        dict(prioritized_replay=True),
        dict(random_shift=1),
        dict(loss="mse"),
        dict(terminal_value=-3),
    ],
    ids=str,
)
def test_each_option_reaches_the_update(option):
    assert not th.equal(weights(on_images(**{**OFF, **option}).learn(40)), weights(on_images(**OFF).learn(40)))


@pytest.mark.parametrize("extractor", [DTQNExtractor, ProjectionDTQNExtractor, ConvDTQNExtractor, DCQNExtractor])
@pytest.mark.parametrize("loss", [dict(loss="auto"), HL_GAUSS], ids=["auto", "hl_gauss"])
def test_saves_loads_and_trains_on(extractor, loss, tmp_path):
    policy_kwargs = dict(features_extractor_class=extractor)
    model = on_images(**ALL, **loss, policy_kwargs=policy_kwargs).learn(32)
    assert policy_kwargs == dict(features_extractor_class=extractor)
    model.save(tmp_path / "model")
    loaded = DTQN.load(tmp_path / "model", env=model.env, device="cpu")
    assert th.equal(weights(loaded), weights(model))
    assert (loaded.loss, loaded.loss_switch, loaded.replay_buffer.n_steps) == (model.loss, model.loss_switch, 3)
    assert not th.equal(weights(loaded.learn(8, reset_num_timesteps=False)), weights(model))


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
    assert small(DTQN, loss="auto").learn(40).loss_switch.updates == 5
    model = small(DTQN).learn(80, DTQNCallback(window=10, cooldown=0, flat_tolerance=100))
    assert (type(model), model.loss_in_use) == (DTQN, "mse")


def test_each_environment_explores_on_its_own():
    model = small(DTQN, make_vec_env("CartPole-v1", 8))
    model.exploration_rate, observations = 0.5, np.zeros((8, 4), np.float32)
    greedy = model.predict(observations, deterministic=True)[0]
    differs = np.array([model.predict(observations)[0] != greedy for _ in range(400)])
    assert differs.mean() == pytest.approx(0.25, abs=0.03)
    assert (~differs.any(axis=1)).mean() == pytest.approx(0.75**8, abs=0.05)  # one shared coin gives over a half
    assert model.predict(observations[0])[0].shape == ()


def test_shift_by_hand():
    image = np.arange(9, dtype=np.uint8).reshape(1, 3, 3, 1).repeat(2, axis=0)
    shifted = shift_images(image, np.array([[1, 0], [0, -2]]), limit=2)[..., 0].tolist()
    assert shifted == [[[0, 1, 2], [0, 1, 2], [3, 4, 5]], [[2, 2, 2], [5, 5, 5], [8, 8, 8]]]


def test_all_frames_of_a_stack_move_together_by_every_offset():
    dot = th.zeros(200, 6, 9, 9, dtype=th.uint8)
    dot[:, :, 4, 4] = 1
    shifted = prepare_images(dot, 1, th.device("cpu"))
    assert (shifted == shifted[:, :1]).all()
    assert {tuple(place) for place in shifted.nonzero()[:, 2:].tolist()} == {
        (y, x) for y in (3, 4, 5) for x in (3, 4, 5)
    }


@pytest.mark.parametrize("history", [False, True])
def test_the_losses_compile_to_one_graph(history, monkeypatch):
    """Pieces would each need their own CUDA graph."""
    graphs = []

    def count(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr("sb3_dtqn.learning.dtqn._compiled_td_losses", lambda _: th.compile(td_losses, backend=count))
    th.compiler.reset()
    options = dict(compile=True, bf16=True, double_q=True, **HL_GAUSS)
    model = small(DTQN, HistoryWrapper(Toy(), 4), "HistoryPolicy", **options) if history else on_images(**options)
    model.learn(32)
    assert len(graphs) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("option", "tolerance"), [("bf16", 0.05), ("compile", 0.005)])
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
        (dict(priority_alpha=2), "priority_alpha"),
        (dict(terminal_value=float("nan")), "terminal_value must be a finite number"),
        (dict(**HL_GAUSS, terminal_value=-11), "outside value_range"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        small(DTQN, **settings)
