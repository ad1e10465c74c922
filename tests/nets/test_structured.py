import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import nn

from sb3_dtqn import DTQN, DictDTQNExtractor, GridDTQNExtractor, RowDTQNExtractor, VectorExtractor
from sb3_dtqn.nets.scaling import Standardised, needs_standardising
from sb3_dtqn.viewing.attention import AttentionMap
from tests.helpers import Toy, images, small

pytestmark = pytest.mark.filterwarnings("ignore:Guessing that")


def table(rows=5, features=3):
    return spaces.Box(-np.inf, np.inf, (rows, features))


def board(*shape):
    return spaces.Box(0, 1, shape, bool)


MIXED = spaces.Dict(
    camera=images(20, 33, 3),
    board=images(7, 7, 3),
    cars=table(),
    speed=spaces.Box(0, 300, (1,)),
    gear=spaces.Discrete(4),
    dials=spaces.MultiDiscrete([2, 3]),
    lamps=spaces.MultiBinary(3),
)
CASES = {
    "grid": (GridDTQNExtractor, board(10, 10, 4), {}),
    "codes": (GridDTQNExtractor, images(7, 7, 3), {}),
    "rows": (RowDTQNExtractor, table(), dict(ordered=False)),
    "dict": (DictDTQNExtractor, MIXED, dict(keys={"cars": dict(ordered=False)})),
}


def batch(space, n=3):
    if isinstance(space, spaces.Dict):
        return {key: batch(part, n) for key, part in space.items()}
    space.seed(0)
    return preprocess_obs(th.as_tensor(np.stack([space.sample() for _ in range(n)])), space)


def differ(first, second):
    return (first - second).abs().max() > 1e-4


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("algorithm", ["dtqn", "bf16", "dqn", "ppo"])
def test_every_weight_trains_and_the_model_reloads(case, algorithm):
    cls, space, settings = CASES[case]
    policy = "MultiInputPolicy" if case == "dict" else "MlpPolicy"
    network = dict(policy_kwargs=dict(features_extractor_class=cls, features_extractor_kwargs=settings))
    if algorithm == "ppo":
        model = PPO(policy, Toy(space), n_steps=16, batch_size=16, n_epochs=1, **network)
    else:
        precision = {"bf16": True} if algorithm == "bf16" else {}
        model = small(DQN if algorithm == "dqn" else DTQN, Toy(space), policy, **network, **precision)
    model.learn(28).save("model")
    extractor = (model.policy if algorithm == "ppo" else model.q_net).features_extractor
    assert [name for name, p in extractor.named_parameters() if p.grad is None or not p.grad.any()] == []
    assert all(count > 0 for name, count in extractor.named_buffers() if name.endswith("running_count"))
    th.testing.assert_close(type(model).load("model").policy.state_dict(), model.policy.state_dict(), atol=0, rtol=0)


def test_continuous_actions_under_sac():
    env = Toy(table())
    env.action_space = spaces.Box(-1, 1, (1,))
    model = SAC("MlpPolicy", env, learning_starts=8, policy_kwargs=dict(features_extractor_class=RowDTQNExtractor))
    assert model.learn(10).actor.features_extractor.tokenizers[0].embed.running_count > 0


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("depth", [0, 2])
def test_samples_stay_apart_and_a_pass_changes_nothing(case, depth):
    cls, space, settings = CASES[case]
    extractor, observations = cls(space, depth=depth, **settings).train(), batch(space)
    first = {key: part[:1] for key, part in observations.items()} if case == "dict" else observations[:1]
    assert len(extractor.blocks) == depth
    th.testing.assert_close(extractor(observations)[:1], extractor(first), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("readout", [None, "attention", "mean"])
def test_a_set_ignores_the_order_of_its_rows_and_any_padding(readout):
    short, long = (RowDTQNExtractor(table(n), ordered=False, readout=readout, depth=2) for n in (3, 6))
    long.load_state_dict(short.state_dict())
    rows = th.randn(4, 3, 3)
    padded = th.cat([rows, th.zeros(4, 3, 3)], dim=1)[:, [4, 2, 5, 0, 3, 1]]
    th.testing.assert_close(long(padded), short(rows), atol=1e-5, rtol=1e-5)
    th.testing.assert_close(long(th.zeros(1, 6, 3)), short(th.zeros(1, 3, 3)))
    assert differ(short(rows), short(rows * th.tensor([1, 1, 2])[:, None]))


def test_ordered_rows_keep_their_order_and_ignore_padding():
    extractor, rows = RowDTQNExtractor(table(), padding=-1), th.randn(2, 5, 3)
    rows[:, 3:] = -1
    features = extractor(rows)
    assert differ(extractor(rows[:, [1, 0, 2, 3, 4]]), features)
    extractor.positions.data[3:] = th.randn(2, 32)  # all that tells a padding row's token from another
    th.testing.assert_close(extractor(rows), features)


def test_without_padding_a_row_of_zeros_counts():
    masked, counted = (RowDTQNExtractor(table(2), ordered=False, padding=value) for value in (0, None))
    counted.load_state_dict(masked.state_dict())
    rows = th.tensor([[[1.0, 2, 3], [0, 0, 0]]])
    assert differ(masked(rows), counted(rows))


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("ordered", [False, True])
def test_a_table_of_nothing_but_padding_has_finite_gradients(ordered, bf16):
    extractor = RowDTQNExtractor(table(), ordered=ordered)
    with th.autocast("cpu", th.bfloat16, enabled=bf16):
        features = extractor(th.zeros(2, 5, 3))
    features.sum().backward()
    assert all(part.isfinite().all() for part in (features, *extractor.buffers(), extractor.positions.grad))


def test_a_set_inside_a_dict_ignores_its_order_and_meets_the_other_keys():
    space = spaces.Dict(cars=table(), gear=spaces.Discrete(3), goal=table(2))
    extractor, observations = DictDTQNExtractor(space, keys={"cars": dict(ordered=False)}), batch(space)
    features = extractor(observations)
    th.testing.assert_close(extractor({**observations, "cars": observations["cars"].flip(1)}), features)
    assert differ(extractor({**observations, "goal": observations["goal"].flip(1)}), features)
    seen = []
    extractor.blocks[0].register_forward_hook(lambda _, inputs, tokens: seen.append(tokens[:, :5]))
    for gear in (observations["gear"], observations["gear"].roll(1, dims=1)):
        extractor({**observations, "gear": gear})
    assert differ(*seen)


@pytest.mark.parametrize(
    ("shape", "stated", "axis", "tokens"),
    [
        ((10, 10, 10), None, 2, (4, 4)),
        ((10, 10, 10), 0, 0, (4, 4)),
        ((7, 7, 12), None, 2, (3, 3)),
        ((7, 7, 12), -1, 2, (3, 3)),
        ((7, 7, 12), 0, 0, (3, 5)),
        ((12, 7, 7), None, 0, (3, 3)),
        ((4, 5, 2), None, 2, (4, 5)),
        ((2, 4, 5), None, 0, (4, 5)),
    ],
)
def test_the_channel_axis_is_stated_or_a_guess_is_shown(shape, stated, axis, tokens, recwarn):
    extractor = GridDTQNExtractor(board(*shape), channel_axis=stated)
    assert [f"on axis {axis} of {shape}" in str(warning.message) for warning in recwarn] == [True] * (stated is None)
    assert extractor.tokenizers[0].layout == tokens
    grids = batch(board(*shape))
    last = GridDTQNExtractor(board(*grids.movedim(axis + 1, -1).shape[1:]), channel_axis=2)
    last.load_state_dict(extractor.state_dict())
    th.testing.assert_close(extractor(grids), last(grids.movedim(axis + 1, -1)))


@pytest.mark.filterwarnings("ignore:Treating image space", "ignore:SB3 puts the last axis")
@pytest.mark.parametrize(
    ("shape", "axis"), [((7, 7, 3), -1), ((7, 7, 12), 2), ((3, 7, 7), 0), ((12, 7, 7), 0), ((5, 9, 3), 2)]
)
@pytest.mark.parametrize("stated", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
def test_codes_survive_sb3s_transposing_and_scaling_of_images(shape, axis, stated, normalize):
    settings = dict(channel_axis=axis if stated else None, normalize_images=normalize)
    network = dict(features_extractor_class=GridDTQNExtractor, features_extractor_kwargs=settings)
    model = small(DQN, Toy(images(*shape)), policy_kwargs=dict(normalize_images=normalize, **network))
    seen, grid = [], images(*shape).sample()
    model.q_net.features_extractor.tokenizers[0].codes.register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0][0])
    )
    model.predict(grid, deterministic=True)
    assert np.array_equal(np.sort(seen[0].flatten(0, 1) // shape[axis], axis=0), sorted_channels(grid, axis))


def sorted_channels(grid, axis):
    return np.sort(np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis]), axis=0)


def test_a_stated_axis_that_sb3_may_have_moved_is_shown():
    with pytest.warns(UserWarning, match=r"channel_axis=2 is taken to mean axis 0 of \(3, 5, 9\)"):
        GridDTQNExtractor(images(3, 5, 9), channel_axis=2)


def test_codes_are_embedded_so_their_size_means_nothing():
    extractor = GridDTQNExtractor(spaces.Box(-1, 4, (3, 3), np.int64))
    grids, renamed = th.randint(-1, 5, (4, 3, 3)), th.tensor([3, 0, 5, 1, 2, 4])
    features, vectors = extractor(grids), extractor.tokenizers[0].codes.weight.data
    vectors[renamed] = vectors.clone()
    th.testing.assert_close(extractor(renamed[grids + 1] - 1), features)
    for outside in (-2, 5):
        with pytest.raises(ValueError, match=f"codes run from -1 to 4, but it got {outside}"):
            extractor(th.full((1, 3, 3), outside))
    assert GridDTQNExtractor(spaces.Box(-1, 4, (3, 3), np.int64), codes=False).tokenizers[0].codes is None


@pytest.mark.parametrize("shape", [(3, 3), (6, 7), (10, 10, 4), (19, 19, 2), (1, 40), (64, 37), (2, 8, 8, 3)])
def test_every_cell_is_seen_by_at_most_25_tokens(shape):
    extractor, grids = GridDTQNExtractor(spaces.Box(0, 9, shape)), th.rand(4, *shape, requires_grad=True)
    features = extractor(grids)
    (features * th.randn_like(features)).sum().backward()
    assert grids.grad.abs().sum(0).all() and 1 < len(extractor.positions) <= 25


def test_patches_can_be_set():
    assert len(GridDTQNExtractor(board(10, 10), patch_size=1).positions) == 100
    assert len(GridDTQNExtractor(board(10, 10), patch_size=3, stride=1).positions) == 64


def test_a_key_without_numbers_is_left_out():
    with pytest.warns(UserWarning, match="'mission' is left out"):
        extractor = DictDTQNExtractor(spaces.Dict(cars=table(), mission=spaces.Text(9)))
    assert extractor({"cars": th.ones(1, 5, 3)}).shape == (1, 128)


@pytest.mark.parametrize(
    ("cls", "space", "settings", "message"),
    [
        (GridDTQNExtractor, spaces.Box(0, 1, (8,)), {}, "A grid is a Box"),
        (GridDTQNExtractor, board(5, 5), dict(channel_axis=0), "no axis of channels"),
        (GridDTQNExtractor, board(5, 5, 2), dict(channel_axis=3), "channel_axis must be"),
        (GridDTQNExtractor, board(5, 5), dict(codes="no"), "codes must be True or False"),
        (GridDTQNExtractor, table(), dict(codes=True), "codes=True needs bounds"),
        (GridDTQNExtractor, board(5, 5), dict(patch_size=1, stride=2), "would skip cells"),
        (GridDTQNExtractor, board(5, 5), dict(patch_size=0), "patch_size must be"),
        (GridDTQNExtractor, board(99, 99), dict(patch_size=1), "number of tokens for a 99x99 grid"),
        (RowDTQNExtractor, board(5, 5, 2), {}, "A table is a Box"),
        (RowDTQNExtractor, table(), dict(ordered="no"), "ordered must be True or False"),
        (RowDTQNExtractor, table(), dict(padding="zero"), "padding must be a number"),
        (RowDTQNExtractor, table(), dict(ordered=False, readout="flatten"), "keeps the order"),
        (DictDTQNExtractor, table(), {}, "takes a Dict"),
        (DictDTQNExtractor, MIXED, dict(keys={"car": {}}), r"keys names \['car'\]"),
        (DictDTQNExtractor, MIXED, dict(keys=["cars"]), "settings by key"),
        (DictDTQNExtractor, MIXED, dict(keys={"cars": dict(kind="set")}), "'cars': kind must be one of"),
        (DictDTQNExtractor, MIXED, dict(keys={"cars": dict(codes=True)}), "'rows' has no setting codes"),
        (DictDTQNExtractor, MIXED, dict(keys={"gear": dict(kind="image")}), "'gear': An image is a Box"),
        (VectorExtractor, MIXED, {}, "A vector is a Box"),
        (VectorExtractor, table(), dict(depth=2), "has no attention"),
    ],
)
def test_bad_input_is_named(cls, space, settings, message):
    with pytest.raises(ValueError, match=message):
        cls(space, **settings)


def test_another_shape_is_refused_with_both():
    with pytest.raises(ValueError, match=r"shape \(5, 3\), but got a batch of shape \(2, 3, 5\)"):
        RowDTQNExtractor(table())(th.ones(2, 3, 5))


def test_statistics_are_those_of_all_the_real_rows_learned_from():
    scale, batches = Standardised(nn.Linear(2, 1), np.array([True, False])), 50 + 9 * th.randn(3, 4, 5, 2)
    valid = th.rand(3, 4, 5) < 0.7
    batches[1, 0, 0, 0], valid[1, 0, 0] = th.nan, True
    for numbers, real in zip(batches, valid, strict=True):
        scale(numbers, real).sum().backward()
    scale(1000 * batches[0])  # only looked at
    scale.eval()(1000 * batches[0]).sum().backward()
    valid[1, 0, 0] = False
    variance, mean = th.var_mean(batches[valid], dim=0, correction=0)
    th.testing.assert_close((scale.running_mean, scale.running_var), (mean, variance), atol=0, rtol=1e-4)
    scale.layer = nn.Identity()
    assert scale(mean + variance.sqrt()).tolist() == pytest.approx(
        [4 * np.arcsinh(1 / 4), float(mean[1] + variance[1].sqrt())], 1e-4
    )


def test_only_numbers_of_about_unit_range_keep_their_units():
    low, high = np.float32([[-1, 1], [0, 1], [-0.07, 0.07], [-28, 28], [0, np.inf], [-3e38, 3e38]]).T
    assert needs_standardising(spaces.Box(low, high), always=False).tolist() == [False, False, True, True, True, True]
    assert needs_standardising(spaces.Box(low, high), always=True).all()


def test_units_change_nothing_once_learned_and_the_target_network_follows():
    numbers, space = th.randn(16, 2), spaces.Box(-np.inf, np.inf, (2,))
    plain, other = VectorExtractor(space), VectorExtractor(space)
    other.load_state_dict(plain.state_dict())
    converted = numbers * th.tensor([1e-5, 1e5]) + th.tensor([0, 3e5])
    for extractor, values in ((plain, numbers), (other, converted)):
        extractor(values).sum().backward()
    th.testing.assert_close(plain(numbers), other(converted), atol=1e-4, rtol=1e-4)
    model = small(DTQN, Toy(space), policy_kwargs=dict(features_extractor_class=VectorExtractor)).learn(40)
    assert model.q_net_target.features_extractor.dense.running_count == 4 * 8


def test_a_compiled_extractor_gives_the_same_features_and_keeps_its_statistics():
    extractor, rows = RowDTQNExtractor(table()), th.randn(4, 5, 3)
    expected = extractor(rows)
    features = th.compile(extractor, backend="eager")(rows)
    th.testing.assert_close(features, expected)
    features.sum().backward()
    assert extractor.tokenizers[0].embed.running_count == 20


@pytest.mark.parametrize("ordered", [False, True])
def test_the_attention_picture_finds_the_row_that_every_query_prefers(ordered):
    extractor = RowDTQNExtractor(spaces.Box(0, 1, (4, 32)), heads=1, ordered=ordered)
    extractor.tokenizers[0].embed.layer = nn.Identity()
    # Every query is the same, and a row's first feature is its key. Padding would be the second choice.
    qkv = extractor.blocks[0].attention.qkv
    for parameter in (extractor.positions, *qkv.parameters(), *extractor.readout.parameters()):
        parameter.data.zero_()
    qkv.bias.data[0], qkv.weight.data[32, 0] = 50, 1
    attention, rows = AttentionMap(extractor), th.eye(32)[None, [1, 0, 2, 3]]
    rows[0, 3] = 0
    extractor(rows)
    assert attention.by_key["observation"] == pytest.approx([1 / 6, 2 / 3, 1 / 6, 0], abs=1e-4)
    reds = attention.picture()[22 + 8 : 22 + 64 : 16, 80, 0]  # the middle of each row's bar
    assert reds.tolist() == pytest.approx([99, 255, 99, 48], abs=1)


def test_the_attention_picture_has_weights_for_each_key_and_stands_beside_a_screen():
    extractor = DictDTQNExtractor(MIXED, keys={"cars": dict(ordered=False)})
    attention = AttentionMap(extractor)
    extractor(batch(MIXED))
    shapes = {key: weights.shape for key, weights in attention.by_key.items()}
    assert shapes == {**dict.fromkeys(MIXED, (1,)), "board": (3, 3), "camera": (3, 4), "cars": (5,)}
    assert sum(weights.sum() for weights in attention.by_key.values()) == pytest.approx(1)
    both = attention.overlay(np.full((30, 40, 3), 7, np.uint8))
    assert (both[:30, :40] == 7).all() and np.array_equal(both[:, 40:], attention.picture())
