import numpy as np
import pytest
import torch as th

from sb3_dtqn import PlayerDTQNExtractor, make_atari
from sb3_dtqn.nets.player_finder import PlayerFinder
from sb3_dtqn.spaces import CHANGE, COLOUR, DX, DY, HEIGHT, LEFT, RANK, STILL, TOP, WIDTH
from sb3_dtqn.viewing.sprites import PlayerAttention
from tests.nets.sprite_lists import SPACE

UP, DOWN, LEFTWARDS, RIGHTWARDS = range(10, 14)  # the newest action's columns in the last row


def knowing_colour_1(**settings):
    extractor = PlayerDTQNExtractor(SPACE, **settings).eval()
    finder = extractor.tokenizers[0].finder
    finder.embed.weight.data[:], finder.out.weight.data[:], finder.colours.weight.data[:] = 0, 1, 0
    finder.colours.weight.data[1] = 1
    return extractor


def scene(*places):
    """Boxes of 8 by 8, of which the last has colour 1."""
    table = th.zeros(1, *SPACE.shape)
    table[0, : len(places), LEFT : HEIGHT + 1] = th.tensor([[*place, 8, 8] for place in places])
    table[0, len(places) - 1, COLOUR] = 1
    return table


def test_with_a_block_every_token_attends_and_is_read_out():
    extractor, seen = knowing_colour_1(depth=1, nearest=20), []
    extractor.readout.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    extractor(scene(*[(6 * i, 50) for i in range(20)])).sum().backward()
    assert seen == [20]


def test_agreement_is_movement_along_the_push_less_the_mean_push():
    tables = th.zeros(2, *SPACE.shape)
    tables[:, 0, DX], tables[:, 1, DY] = th.tensor([5, -2]), th.tensor([3, 3])
    tables[0, -1, RIGHTWARDS] = tables[1, -1, LEFTWARDS] = tables[1, -1, DOWN] = 1
    assert PlayerFinder().agreement(tables)[:, :3].tolist() == [[1, -0.5, 0], [1, 0.5, 0]]
    tables[1, -1, DOWN] = 0  # then right means up
    assert PlayerFinder().agreement(tables)[:, :3].tolist() == [[1, -1, 0], [1, 1, 0]]


def test_a_ship_that_turns_agrees_on_average_and_a_flickering_light_does_not():
    tables = th.zeros(4, *SPACE.shape)
    tables[0, -1, LEFTWARDS] = tables[1, -1, RIGHTWARDS] = tables[2, -1, UP] = 1
    tables[:2, 0, CHANGE], tables[:, 1, CHANGE] = 7, 30  # a ship that turns, and a light that always flickers
    agreement = PlayerFinder().agreement(tables)
    assert agreement[:, :3].T.tolist() == [[1, 1, 0, 0], [1, 1, -1, -1], [0, 0, 0, 0]]


@pytest.mark.parametrize("game", ["Breakout", "Pong"])
def test_any_backward_pass_teaches_it_the_paddle(game):
    th.manual_seed(0)
    draw, env = np.random.default_rng(0), make_atari(f"{game}NoFrameskip-v4", seed=0, observation="sprites")
    env.reset()
    tables = th.from_numpy(np.concatenate([env.step(draw.integers(4, size=1))[0] for _ in range(600)])).float()
    extractor = PlayerDTQNExtractor(env.observation_space, width=8, dense=[8], nearest=2)
    optimizer = th.optim.Adam(extractor.parameters(), 0.01)
    for _ in range(120):
        optimizer.zero_grad()
        (0 * extractor(tables[draw.integers(600, size=16)]).sum()).backward()
        optimizer.step()
    players = extractor.tokenizers[0].chosen(tables)[..., 0]
    is_paddle = (players[TOP] > 180) & (players[COLOUR] == 35) if game == "Breakout" else players[LEFT] == 140
    assert (is_paddle & (players[WIDTH] > 2)).float().mean() > 0.8


def test_the_player_comes_first_and_then_what_is_near_or_moves():
    table = scene((150, 100), (60, 100), (75, 100), (20, 20), (50, 100))
    table[0, 1, STILL], table[0, 3, RANK] = 100, 3
    assert knowing_colour_1(nearest=4).tokenizers[0].chosen(table)[LEFT, 0].tolist() == [50, 75, 60, 150]


def test_a_scene_that_is_moved_changes_only_the_columns_of_place():
    tokenizer = knowing_colour_1().tokenizers[0]
    here, there, apart = scene((10, 20), (50, 60)), scene((40, 70), (80, 110)), scene((10, 20), (80, 110))
    tokenizer.embed.weight.data[:, LEFT : TOP + 1] = 0
    tokens = [tokenizer(table).values[0, :2] for table in (here, there, apart)]
    assert th.equal(tokens[0], tokens[1]) and not th.allclose(tokens[0][1], tokens[2][1], atol=0.01)


def test_the_picture_marks_the_player_and_what_it_attends_to():
    extractor = knowing_colour_1()
    extractor.readout.scores.weight.data[:] = 0
    view = PlayerAttention(extractor)
    extractor(scene((100, 120), (140, 20), (10, 20)))
    picture = view.overlay(np.zeros((210, 160, 3), np.uint8))
    assert view.gazes.tolist() == [[[0, 0.5, 0.5]]] and picture[58, 38].tolist() == [255, 60, 30]
    assert picture[(72 + 372) // 2, (56 + 416) // 2].tolist() == [80, 230, 255]  # halfway between their centres
    extractor(th.zeros(1, *SPACE.shape))
    assert not view.overlay(np.zeros((210, 160, 3), np.uint8)).any()
    with pytest.raises(ValueError, match="no attention to show"):
        PlayerAttention(PlayerDTQNExtractor(SPACE, attention=False))
