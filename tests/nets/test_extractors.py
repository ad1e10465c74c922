import re

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.preprocessing import preprocess_obs

from sb3_dtqn import DTQN, ConvDTQNExtractor, DCQNExtractor, DTQNExtractor, HistoryWrapper, ProjectionDTQNExtractor
from sb3_dtqn.nets.convolutions import make_conv
from sb3_dtqn.viewing.attention import AttentionMap
from tests.helpers import Toy, images, small, weights

TRANSFORMERS = [DTQNExtractor, ProjectionDTQNExtractor, ConvDTQNExtractor]
EXTRACTORS = [*TRANSFORMERS, DCQNExtractor]
ATARI = images(4, 84, 84)
pytestmark = pytest.mark.filterwarnings("ignore:As in the paper")


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def backward(extractor, frames):
    features = extractor(frames)
    (features * th.randn_like(features)).sum().backward()


def check_network(extractor):
    frames = th.rand(3, 4, 84, 84)
    backward(extractor, frames)
    assert [name for name, p in extractor.named_parameters() if p.grad is None or not p.grad.any()] == []
    with th.no_grad():
        features = extractor.eval()(frames)
        assert features.shape == (3, extractor.features_dim)
        th.testing.assert_close(extractor(frames[1:2]), features[1:2], atol=1e-4, rtol=1e-4)
        assert (extractor(frames.flip(1)) - features).abs().max() > 1e-6


@pytest.mark.parametrize(("cls", "millions"), list(zip(EXTRACTORS, [39.1, 38.3, 38.5, 35.9], strict=True)))
@pytest.mark.slow
def test_paper_size(cls, millions):
    extractor = cls(ATARI, size="paper")
    assert count(extractor) / 1e6 == pytest.approx(millions, abs=0.06)
    check_network(extractor)


@pytest.mark.parametrize("cls", EXTRACTORS)
def test_small_size_is_the_default_and_keeps_samples_apart_in_training(cls):
    extractor, frames = cls(ATARI).train(), th.rand(3, 4, 84, 84)
    assert count(extractor) < 1_000_000
    th.testing.assert_close(extractor(frames)[:1], extractor(frames[:1]), atol=1e-4, rtol=1e-4)
    check_network(extractor)


@pytest.mark.parametrize("cls", TRANSFORMERS)
@pytest.mark.parametrize(("gate", "readout"), [("gru", "mean"), ("residual", "attention"), ("sigmoid", "flatten")])
def test_overrides(cls, gate, readout):
    extractor = cls(ATARI, width=24, depth=3, heads=3, gate=gate, readout=readout, dropout=0.2)
    assert (extractor.positions.shape[1], len(extractor.blocks), extractor.blocks[0].attention.heads) == (24, 3, 3)
    frames = th.rand(1, 4, 84, 84)
    assert not th.equal(extractor(frames), extractor(frames))
    check_network(extractor)


@pytest.mark.parametrize("cls", TRANSFORMERS)
def test_depth_0_is_the_same_network_without_its_blocks(cls):
    plain, whole = cls(ATARI, depth=0), cls(ATARI)
    assert list(plain.state_dict()) == [name for name in whole.state_dict() if not name.startswith("blocks.")]
    check_network(plain)


def test_depth_0_has_no_attention_to_show():
    with pytest.raises(ValueError, match="depth=0, so it has no attention"):
        AttentionMap(ConvDTQNExtractor(ATARI, depth=0))


def test_a_history_without_blocks_trains():
    settings = dict(policy_kwargs=dict(features_extractor_kwargs=dict(depth=0)))
    model = small(DTQN, HistoryWrapper(Toy(), 3), "HistoryPolicy", **settings)
    before = weights(model)
    assert not model.q_net.features_extractor.blocks and not th.equal(weights(model.learn(28)), before)


def test_token_counts():
    assert len(DTQNExtractor(ATARI, patch_size=6).positions) == 14 * 14
    assert len(DTQNExtractor(ATARI, patch_size=16, per_frame=True).positions) == 4 * 6 * 6
    assert len(ConvDTQNExtractor(ATARI).positions) == 25


@pytest.mark.parametrize("cls", EXTRACTORS)
@pytest.mark.parametrize("shape", [(4, 84, 84), (1, 16, 16), (3, 37, 50), (12, 65, 23), (2, 5, 5), (30, 41)])
def test_every_pixel_is_seen(cls, shape):
    frames = th.rand(4, *shape, requires_grad=True)
    backward(cls(images(*shape, dtype=np.float32, high=1)), frames)
    assert frames.grad.abs().sum(0).all()


def test_the_papers_patches_miss_four_pixels_and_say_so():
    settings = dict(size="paper", width=16, depth=1)
    with pytest.warns(UserWarning, match="last 4 of 84 pixels unseen"):
        cropping = DTQNExtractor(ATARI, **settings)
    for extractor, rows_seen in ((cropping, 80), (DTQNExtractor(ATARI, pad=True, **settings), 84)):
        frames = th.rand(1, 4, 84, 84, requires_grad=True)
        backward(extractor, frames)
        assert frames.grad.abs().sum((0, 1, 3)).count_nonzero() == rows_seen


LAYOUTS = {
    "channels last": (lambda x: x.permute(0, 2, 3, 1), np.uint8, 255),
    "stack of grey": (lambda x: x[..., None], np.uint8, 255),
    "stack of colour": (lambda x: x.unflatten(1, (2, 3)), np.uint8, 255),
    "stack of colour, channels last": (lambda x: x.unflatten(1, (2, 3)).movedim(2, -1), np.uint8, 255),
    "float to 255": (lambda x: x.float(), np.float32, 255),
    "float to 1": (lambda x: x / 255, np.float32, 1),
}


@pytest.mark.parametrize("cls", EXTRACTORS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_features(cls, layout):
    arrange, dtype, high = LAYOUTS[layout]
    pixels = th.randint(256, (2, 6, 20, 24), dtype=th.uint8)
    space = images(*arrange(pixels).shape[1:], dtype=dtype, high=high)
    clean, other = cls(images(6, 20, 24)), cls(space)
    other.load_state_dict(clean.state_dict())
    th.testing.assert_close(other(preprocess_obs(arrange(pixels), space)), clean(pixels / 255), atol=1e-4, rtol=1e-4)


def test_motion_gain_scales_the_difference_from_the_mean_frame():
    conv, _ = make_conv((4, 8, 8), (3, 4, 4), motion_gain=8)
    frames = th.rand(2, 4, 8, 8)
    still = frames.mean(1, keepdim=True)
    th.testing.assert_close(conv(frames), th.conv2d(still + 8 * (frames - still), conv.weight, conv.bias, 4))
    with th.autocast("cpu", th.bfloat16):
        exact = conv(frames)
    assert th.equal(exact, conv(frames))


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (spaces.Dict(screen=ATARI), {}, "MultiInputPolicy"),
        (spaces.Box(0, 1, (8,)), {}, "MlpPolicy"),
        (spaces.Discrete(3), {}, "takes images"),
        (ATARI, dict(size="large"), "'small', 'paper'"),
        (ATARI, dict(widht=8), "no setting widht"),
        (ATARI, dict(width=10, heads=4), "multiple of heads"),
        (ATARI, dict(gate="lstm"), "'gru'"),
        (ATARI, dict(readout="cls"), "'flatten'"),
        (ATARI, dict(depth=-1), "depth must be a whole number of at least 0"),
        (ATARI, dict(patch_size=2.5), "patch_size"),
        (ATARI, dict(dropout=2), "dropout"),
        (ATARI, dict(dense=256), "list of layer widths"),
        (ATARI, dict(stem=[(8, 2, 3)]), "stride <= kernel"),
    ],
)
def test_bad_input_is_named(space, settings, message):
    with pytest.raises(ValueError, match=message):
        DTQNExtractor(space, **settings)


@pytest.mark.parametrize("cls", EXTRACTORS)
@pytest.mark.parametrize("algorithm", [DQN, QRDQN, PPO])
def test_trains_and_reloads_under_other_algorithms(cls, algorithm, tmp_path):
    env, policy_kwargs = Toy(images(24, 24, 3)), dict(features_extractor_class=cls)
    if algorithm is PPO:
        model = PPO("CnnPolicy", env, n_steps=16, batch_size=16, n_epochs=1, policy_kwargs=policy_kwargs)
    else:
        model = small(algorithm, env, "CnnPolicy", policy_kwargs=policy_kwargs)
    before = model.policy.parameters_to_vector()
    model.learn(32).save(tmp_path / "model")
    assert not np.array_equal(model.policy.parameters_to_vector(), before)
    assert np.array_equal(
        algorithm.load(tmp_path / "model").policy.parameters_to_vector(), model.policy.parameters_to_vector()
    )


@pytest.mark.parametrize("cls", EXTRACTORS)
@pytest.mark.parametrize(
    ("built", "given"),
    [
        ((4, 84, 84), (2, 84, 84, 4)),
        ((84, 84, 4), (2, 4, 84, 84)),
        ((4, 20, 24, 1), (2, 4, 20, 24)),
        ((4, 20, 24), (2, 4, 24, 20)),
        ((4, 20, 24), (2, 8, 20, 24)),
        ((4, 20, 24), (2, 2, 20, 24)),
        ((20, 24, 4), (2, 1920)),
    ],
)
def test_another_shape_is_refused_with_both(cls, built, given):
    with pytest.raises(ValueError, match=re.escape(f"shape {built}, but got a batch of shape {given}")):
        cls(images(*built))(th.zeros(given))


def test_forward_bytes_checks_the_shape_too():
    with pytest.raises(ValueError, match=re.escape("(4, 84, 84), but got a batch of shape (2, 84, 84, 4)")):
        th.autocast("cpu")(ConvDTQNExtractor(ATARI))(th.zeros((2, 84, 84, 4), dtype=th.uint8))


@pytest.mark.parametrize("shape", [(4, 20, 24), (4, 20, 24, 1), (20, 24)])
def test_no_batch_axis_or_two_still_work_and_the_check_compiles_as_one_graph(shape):
    extractor, frames = DTQNExtractor(images(*shape)), th.rand(6, *shape)
    features = extractor(frames)
    th.testing.assert_close(extractor(frames[0]), features[:1], atol=1e-4, rtol=1e-4)
    th.testing.assert_close(extractor(frames.unflatten(0, (2, 3))), features)
    th.testing.assert_close(th.compile(extractor, backend="eager", fullgraph=True, dynamic=True)(frames), features)


@pytest.mark.parametrize("cls", EXTRACTORS)
def test_features_dim_is_the_width_of_the_output(cls):
    extractor = cls(ATARI, features_dim=32)
    assert extractor.features_dim == 32 and extractor(th.rand(2, 4, 84, 84)).shape == (2, 32)
    assert extractor.config.dense == (*cls(ATARI).config.dense[:-1], 32)


@pytest.mark.parametrize(("dense", "widths"), [([], (32,)), ([64], (64, 32)), ([64, 32], (64, 32))])
def test_features_dim_follows_the_users_own_layers(dense, widths):
    assert DTQNExtractor(ATARI, dense=dense, features_dim=32).config.dense == widths
