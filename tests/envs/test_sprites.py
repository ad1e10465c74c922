import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.env_checker import check_env

from sb3_dtqn import AtariPreprocessing, AtariSprites, make_atari
from sb3_dtqn.envs.make import make_twin
from sb3_dtqn.envs.tracking import find_sprites, no_tracks
from sb3_dtqn.spaces import (
    AGE,
    AREA,
    CHANGE,
    COLOUR,
    DRIFT_X,
    DX,
    DY,
    HEIGHT,
    LEFT,
    MAX_PIECES,
    N_COLUMNS,
    PICTURE,
    RANK,
    STILL,
    TOP,
    WIDTH,
)
from tests.envs import naive_sprites
from tests.helpers import BREAKOUT

BOX = [LEFT, TOP, WIDTH, HEIGHT]
TWO_PLAYERS = ("Combat", "Joust", "MazeCraze", "Warlords")
GAMES = [name for name in gym.registry if name.startswith("ALE/") and name[4:-3] not in TWO_PLAYERS]


def drawn(*rectangles):
    """Each is (palette index, left, top, width, height)."""
    screen = np.zeros((210, 160), np.uint8)
    for colour, left, top, width, height in rectangles:
        screen[top : top + height, left : left + width] = colour
    return screen


def watch(*steps, room=56):
    """The sprites after these steps, each of which is one screen or a list of frames."""
    tracks = no_tracks()
    for frames in steps:
        sprites = np.zeros((room, N_COLUMNS), np.int16)
        tracks = find_sprites(np.array(frames, ndmin=3), tracks, sprites)
    return sprites[sprites[:, WIDTH] > 0]


def agrees_with_the_naive_twin(frames):
    found = watch(frames, room=MAX_PIECES)[:, [*range(AREA + 1), *range(PICTURE, N_COLUMNS)]]
    assert len(found) and sorted(found.tolist()) == sorted(np.array(naive_sprites.pieces(frames)).tolist())


@pytest.mark.parametrize("seed", range(20))
def test_random_screens_give_the_naive_twins_pieces(seed):
    random = np.random.default_rng(seed)
    frames = np.full((4, 30, 40), 2 * random.integers(3), np.uint8)
    for _ in range(random.integers(5, 60)):
        (top, left), (height, width) = random.integers([30, 40]), random.integers(1, [8, 20])
        frames[random.random(4) < 0.7, top : top + height, left : left + width] = 2 * random.integers(12)
    agrees_with_the_naive_twin(frames)


@pytest.mark.parametrize("game", ["Asteroids", "SpaceInvaders", "MsPacman"])
def test_real_screens_give_the_naive_twins_pieces(game):
    env = gym.make(f"{game}NoFrameskip-v4").unwrapped
    env.reset(seed=0)
    agrees_with_the_naive_twin(np.array([(env.step(1), env.ale.getScreen())[1] for _ in range(400)][-4:]))


def test_a_sprite_by_hand():
    shape = [(10, 20, 30, 4, 8), (10, 24, 34, 4, 4)]  # an L
    (sprite,) = watch(drawn(*shape), drawn(*((c, x + 3, y - 2, w, h) for c, x, y, w, h in shape)))
    assert sprite[:PICTURE].tolist() == [5, 23, 28, 8, 8, 48, 3, -2, 12, -8, 0, 0, 1, 0]
    assert sprite[PICTURE:].tolist() == [100, 100, 0, 0] * 2 + [100] * 8


def test_rest_and_a_change_of_shape_are_counted():
    whole, bitten = drawn((10, 20, 30, 8, 8)), drawn((10, 20, 30, 8, 8), (0, 20, 30, 4, 4))
    assert watch(*[whole] * 4)[0, [STILL, AGE, CHANGE]].tolist() == [3, 3, 0]
    assert watch(whole, whole, bitten)[0, [STILL, AGE, CHANGE, DX]].tolist() == [0, 2, 25, 0]
    assert watch(*[whole] * 300)[0, [STILL, AGE]].tolist() == [255, 255]


def test_slow_movement_shows_in_the_drift():
    steps = [drawn((10, 20 + step // 2, 30, 8, 8)) for step in range(41)]
    assert watch(*steps[:-1])[0, DX] == 0 and 5 <= watch(*steps[:-1])[0, DRIFT_X] <= 10  # 8 pixels in 16 steps


def test_sprites_that_are_drawn_in_turns_are_all_seen():
    frames = [drawn((10 + 2 * turn, 30 * turn, 50, 8, 8)) for turn in range(4)]
    assert sorted(watch(frames)[:, LEFT]) == [0, 30, 60, 90]


def test_a_hidden_sprite_is_known_again_with_its_speed():
    first, later = drawn((10, 20, 30, 4, 4)), drawn((10, 28, 34, 4, 4))
    assert watch(first, drawn(), later)[0, [DX, DY, AGE]].tolist() == [4, 2, 2]
    assert watch(first, *[drawn()] * 3, later)[0, [DX, DY, AGE]].tolist() == [0, 0, 0]


def test_sprites_that_touch_stay_apart_and_stripes_are_one():
    boxers, missile = [(10, 20, 30, 8, 12), (20, 28, 30, 8, 12), (30, 20, 42, 8, 12)], (40, 30, 42, 1, 4)
    assert len(watch(drawn(*boxers, missile))) == 4
    striped = [(10, 20, 30, 6, 2), (20, 20, 32, 8, 9), (30, 21, 41, 5, 3)]
    assert watch(drawn(*striped))[:, BOX].tolist() == [[20, 30, 8, 14]]


def test_a_mover_is_not_mistaken_for_a_twin_at_rest():
    twin = (10, 40, 30, 4, 4)
    sprites = watch(drawn(twin, (10, 60, 30, 4, 4)), drawn(twin, (10, 48, 30, 4, 4)))
    assert sprites[:, [LEFT, DX, RANK]].tolist() == [[48, -12, 0], [40, 0, 1]]


def test_a_crowded_screen_loses_its_scenery_and_keeps_a_resting_player():
    dashes = [(10, x, y, 4, 1) for x in range(0, 160, 8) for y in range(10, 110, 10)]
    steps = [drawn(*dashes, (20, 80, 200, 6, 8), (30, step % 150, 150, 8, 8)) for step in range(60)]
    assert watch(*steps, room=8)[:, COLOUR].tolist() == [15, 10, *[5] * 6]


def test_noise_keeps_its_largest_pieces():
    noise = 2 * np.random.default_rng(0).integers(128, size=(2, 210, 160), dtype=np.uint8)
    noise[0, :5, :20] = noise[1, :5, :20] = 8
    noise[:, 100:, :100] = 0
    sprites = watch(noise[0], noise[1], room=MAX_PIECES)
    assert len(sprites) == MAX_PIECES and sprites[:, AREA].max() >= 100 and sprites[:, AREA].min() > 1


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.slow
def test_every_game_gives_sprites_within_its_space(game):
    env = AtariSprites(gym.make(game))
    seen = [env.reset(seed=0)[0], *(env.step(step % env.action_space.n)[0] for step in range(15))]
    assert all(map(env.observation_space.contains, seen)) and np.any([table[:-1, WIDTH] for table in seen])


@pytest.mark.parametrize("inner", [lambda env: env, gym.wrappers.RecordEpisodeStatistics], ids=["bare", "wrapped"])
@pytest.mark.parametrize("game", [BREAKOUT, "ALE/Breakout-v5"])
def test_it_is_the_same_game_as_on_pixels(game, inner):
    def outcomes(env):
        env.reset(seed=1)
        for action in np.random.default_rng(0).integers(4, size=1000):
            _, reward, ended, cut, info = env.step(action)
            yield reward, ended, cut, info.get("lost_life"), [info.get("episode", {}).get(key) for key in "rl"]
            if "episode" in info:
                return
            if ended:
                env.reset()

    sprites = list(outcomes(AtariSprites(inner(gym.make(game)))))
    assert sprites == list(outcomes(AtariPreprocessing(gym.make(game), move_on_reset=False)))
    assert sprites[-1][-1][1] > 400  # a whole game's frames


def test_its_picture_shows_the_sprites_that_are_drawn_in_turns():
    env = AtariSprites(gym.make("AsteroidsNoFrameskip-v4", render_mode="rgb_array"))
    env.reset(seed=0)
    for _ in range(20):
        table, picture = env.step(0)[0], env.render()
    boxes = table[table[:, WIDTH] > 0][:, BOX]
    assert len(boxes) > 5 and all(picture[y : y + h, x : x + w].any() for x, y, w, h in boxes)


def test_the_last_row_holds_the_last_actions():
    env = make_atari(BREAKOUT, seed=0, observation="sprites", max_sprites=20)
    env.reset()
    table = [env.step(np.array([action]))[0][0] for action in (2, 3)][-1]
    assert table.shape == (21, N_COLUMNS) and not table[-1, :-20].any()
    assert table[-1, -20:].reshape(4, 5).tolist() == [[0, 0, 1, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 0, 1], [0] * 5]
    assert make_twin(env).observation_space == env.observation_space


@pytest.mark.filterwarnings("ignore:.*unconventional shape")
def test_sb3_accepts_it():
    check_env(AtariSprites(gym.make(BREAKOUT)))
    assert make_atari(BREAKOUT, 2, observation="sprites", vec_env="subproc").reset().shape == (2, 57, N_COLUMNS)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (dict(observation="sprite"), "'pixels', 'sprites'"),
        (dict(vec_env="ale"), "'dummy' or 'subproc'"),
        (dict(preprocessing="paper"), "preprocessing='standard'"),
        (dict(centre_crop=True), "override for sprites"),
        (dict(clip_reward="false"), "True or False"),
        (dict(observation="pixels", max_sprites=20), "needs observation='sprites'"),
        (dict(max_sprites=0), "at least 1"),
        (dict(max_sprites=513), "The limit is 512"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        make_atari(BREAKOUT, **{"observation": "sprites", **arguments})


@pytest.mark.parametrize(
    ("inner", "cause"),
    [
        (MaxAndSkipEnv, "leave MaxAndSkipEnv out"),
        (lambda env: gym.wrappers.TransformObservation(env, np.zeros_like, None), "past TransformObservation"),
        (lambda env: gym.wrappers.TransformAction(env, lambda action: 3 - action, None), "past TransformAction"),
    ],
)
def test_wrappers_that_it_would_bypass_or_repeat_are_refused(inner, cause):
    with pytest.raises(ValueError, match=cause):
        AtariSprites(inner(gym.make(BREAKOUT)))
