import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN

from sb3_dtqn import (
    DTQN,
    AutoPolicy,
    ConvDTQNExtractor,
    DTQNExtractor,
    HistoryWrapper,
    ProjectionDTQNExtractor,
    VectorExtractor,
    usable_observations,
)
from sb3_dtqn.nets.discrete import discrete_starts, from_zero
from sb3_dtqn.nets.scaling import Waves
from tests.helpers import Toy, images, small

INF = np.inf
CHOICES = [
    (spaces.Box(-9, 9, (6,)), "VectorExtractor for a vector of 6"),
    (spaces.Box(-9, 9, ()), "VectorExtractor for a vector of 1"),
    (spaces.Box(-9, 9, (1, 6)), "VectorExtractor for a vector of 6"),
    (spaces.Discrete(5), "VectorExtractor for a vector of 5"),
    (spaces.MultiDiscrete([2, 3]), "VectorExtractor for a vector of 5"),
    (spaces.Box(0, 1, (10, 10, 4), bool), "GridDTQNExtractor for a 10x10 grid with 4 channels of numbers on axis 2"),
    (spaces.Box(0, 1, (19, 19, 3), bool), "GridDTQNExtractor for a 19x19 grid with 3 channels of numbers"),
    (spaces.MultiBinary((6, 7, 2)), "GridDTQNExtractor for a 6x7 grid with 2 channels of numbers"),
    (spaces.Box(-1, 1, (6, 7), np.int8), "GridDTQNExtractor for a 6x7 grid with 1 channel of category codes"),
    (spaces.Box(-1, 1, (10, 10)), "GridDTQNExtractor for a 10x10 grid with 1 channel of numbers"),
    (images(7, 7, 3), "GridDTQNExtractor for a 7x7 grid with 3 channels of category codes"),
    (spaces.Box(-INF, INF, (5, 5)), "RowDTQNExtractor for 5 ordered rows of 5"),
    (spaces.Box(-1, 1, (20, 16)), "RowDTQNExtractor for 20 ordered rows of 16"),
    (images(16, 16, 3), "ConvDTQNExtractor for a 16x16 image with 3 channels"),
    (
        spaces.Dict(camera=images(40, 30, 3), speed=spaces.Box(0, INF, (1,))),
        "DictDTQNExtractor for 'camera' as a 40x30 image with 3 channels, 'speed' as a vector of 1",
    ),
]


@pytest.mark.parametrize(("space", "line"), CHOICES, ids=lambda value: str(value)[:40])
def test_it_chooses_says_so_in_one_line_and_trains(space, line, capsys, recwarn):
    model = small(DTQN, Toy(space), AutoPolicy)
    (said,) = capsys.readouterr().out.splitlines()
    assert said.startswith(f"AutoPolicy chose {line}") and "To overrule it" in said and not recwarn
    assert type(model.q_net.features_extractor).__name__ == line.split()[0]
    assert model.learn(24)._n_updates == 4
    plain = small(DQN, Toy(space), AutoPolicy, policy_kwargs=dict(features_extractor_kwargs=dict(depth=0)))
    assert type(plain.q_net.features_extractor) is type(model.q_net.features_extractor)
    assert not any("blocks" in name for name in plain.q_net.state_dict())


def test_atari_gets_the_small_conv_transformer_itself():
    space = images(4, 84, 84)
    chosen = AutoPolicy(space, spaces.Discrete(2), lambda _: 1e-3).q_net.features_extractor
    assert str(chosen) == str(ConvDTQNExtractor(space))


def test_the_choice_holds_every_guess_and_can_be_overruled(capsys):
    space = spaces.Dict(board=images(3, 7, 7), cars=spaces.Box(-INF, INF, (5, 5)))
    given = dict(normalize_images=False, features_extractor_kwargs=dict(keys={"cars": dict(ordered=False)}))
    chosen = AutoPolicy.choose(space, given)
    assert chosen["features_extractor_kwargs"] == {
        "normalize_images": False,
        "keys": {
            "board": dict(
                kind="grid", channel_axis=0, codes=True, patch_size=3, stride=2, neighbours=False, standardise=False
            ),
            "cars": dict(
                kind="rows",
                ordered=False,
                padding=0,
                position=(),
                learn_position=False,
                as_list=False,
                standardise=True,
            ),
        },
    }
    assert "'cars' as 5 unordered rows" in capsys.readouterr().out
    assert AutoPolicy.choose(space, chosen) == chosen and not capsys.readouterr().out
    own = small(DTQN, Toy(space["cars"]), AutoPolicy, policy_kwargs=dict(features_extractor_class=VectorExtractor))
    assert type(own.q_net.features_extractor) is VectorExtractor


@pytest.mark.parametrize(
    ("space", "n_actions", "expected"),
    [
        (spaces.Box(0, 1, (10, 10)), 4, "the links among 10 nodes, or a board"),
        (spaces.MultiBinary((100, 100)), 100, "the links among 100 nodes"),
        (spaces.MultiBinary((5, 5)), 25, "a 5x5 grid"),
        (spaces.Box(0, 1, (64, 64)), 4, "image"),
    ],
)
def test_a_square_from_0_to_1_is_also_a_graph_unless_its_cells_are_picked_or_it_is_large(
    space, n_actions, expected, capsys
):
    AutoPolicy.choose(space, None, spaces.Discrete(n_actions))
    assert expected in capsys.readouterr().out


def test_a_window_is_sent_to_history_policy():
    with pytest.raises(ValueError, match='use "HistoryPolicy"'):
        small(DTQN, HistoryWrapper(Toy(), 3), AutoPolicy)


@pytest.mark.parametrize("cls", [DTQNExtractor, ConvDTQNExtractor, ProjectionDTQNExtractor])
def test_a_frame_extractor_with_one_token_warns(cls, recwarn):
    cls(images(10, 10), depth=0)
    assert not recwarn
    with pytest.warns(UserWarning, match=r"one token .* GridDTQNExtractor"):
        cls(images(10, 10))


def test_text_is_left_out_and_predict_takes_the_environments_own_observations():
    arm = spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([[2, 3], [3, 3]])])
    raw = Toy(spaces.Dict(arm=arm, image=images(7, 7, 3), mission=spaces.Text(9)))
    with pytest.warns(UserWarning, match="'mission' is left out"):
        env = usable_observations(raw)
    assert list(env.observation_space) == ["arm/0", "arm/1", "image"] and usable_observations(env) is env
    observation, kept = raw.reset(seed=1)[0], env.reset(seed=1)[0]
    assert kept in env.observation_space and np.array_equal(kept["arm/1"], observation["arm"][1])
    policy = small(DTQN, env, AutoPolicy).learn(24).policy
    th.testing.assert_close(policy.obs_to_tensor(observation), policy.obs_to_tensor(kept))
    assert not policy.is_vectorized_observation(observation)


def test_what_sb3_can_take_is_not_wrapped_and_text_alone_is_refused():
    for space in (images(7, 7, 3), spaces.Dict(gear=spaces.Discrete(2))):
        assert usable_observations(env := Toy(space)) is env
    assert usable_observations(Toy(spaces.MultiDiscrete([[2, 3]]))).observation_space.high.tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="holds none"):
        usable_observations(Toy(spaces.Text(4)))


def test_discrete_values_are_counted_from_zero():
    space = spaces.Dict(a=spaces.Discrete(3, start=-1), b=spaces.MultiDiscrete([2, 2], start=[0, 7]))
    values = from_zero({"a": th.tensor([-1, 1]), "b": th.tensor([[1, 7], [0, 8]])}, discrete_starts(space))
    assert (values["a"].tolist(), values["b"].tolist()) == ([0, 2], [[1, 0], [0, 1]])
    assert discrete_starts(spaces.Dict(a=spaces.Discrete(3))) is None


def test_only_whole_numbers_come_with_waves():
    half = 3**0.5 / 2  # the sine of a third of a turn, and of a sixth
    expected = [1, 0.5, half, half, -0.5, 0.5, 0, 0, 0, 0]
    assert Waves(octaves=2)(th.tensor([[1.0, 0.5]]))[0].tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("size", "given", "octaves"), [(2, {}, 4), (2, dict(octaves=0), 0), (33, {}, None)])
def test_a_short_vector_gets_waves_and_the_choice_is_stored(size, given, octaves):
    chosen = AutoPolicy.choose(spaces.Box(0, 20, (size,)), dict(features_extractor_kwargs=given))
    assert chosen["features_extractor_kwargs"].get("octaves") == octaves
