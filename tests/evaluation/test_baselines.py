import json

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_atari_env, make_vec_env

from sb3_dtqn import AtariPreprocessing, make_atari
from sb3_dtqn.evaluation.baselines import play_baselines
from sb3_dtqn.evaluation.cache import cached
from sb3_dtqn.evaluation.control import drops_clearly, filmed, has_screen, play_control
from sb3_dtqn.evaluation.play import Games, Strategy, play
from sb3_dtqn.evaluation.search import bare_trial, search, wrapped_trial
from sb3_dtqn.evaluation.starts import start_games, with_opening
from sb3_dtqn.runs.scores import _table, _verdict
from sb3_dtqn.sb3.ale import BareGame
from tests.helpers import BREAKOUT, SPACES, Toy


class Drum(Toy):
    """Pays 1 for action 3, and 5 for a 1 that follows a 2. It notes each game's seed and actions."""

    def __init__(self, n_actions=4, length=5):
        super().__init__(length=length)
        self.action_space, self.games = gym.spaces.Discrete(n_actions), []

    def reset(self, seed=None, options=None):
        self.games.append((seed, []))
        return super().reset(seed)

    def step(self, action):
        actions = self.games[-1][1]
        actions.append(int(action))
        self.reward = 5.0 if actions[-2:] == [2, 1] else float(action == 3)
        return super().step(action)


def test_the_best_hold_and_cycle_are_chosen_on_some_games_and_scored_on_others():
    env = make_vec_env(lambda: Drum(length=4))
    players = play_baselines(env, n_games=3, held_games=2, max_steps=100, seed=0, masked=False)
    assert [(name, games.scores) for name, games in players.items()][1:] == [
        ("hold action 3", [4, 4, 4]),
        *((f"hold action {action}", [0, 0]) for action in range(3)),
        ("cycle action 2 action 1", [10, 10, 10]),
    ]
    seeds = [seed for seed, actions in env.get_attr("games")[0] if actions]
    random, choosing, held, cycle = seeds[:3], seeds[3:-6], seeds[-6:-3], seeds[-3:]
    assert random == held == cycle and len(set(held)) == 3 and not set(choosing) & set(held)


def test_a_cycle_starts_afresh_in_each_game():
    env = make_vec_env(Drum)
    assert wrapped_trial(env)([2, 1], 2, 100, 0).action_counts == [0, 4, 6, 0]


@pytest.mark.parametrize(("n_actions", "holds", "cycles"), [(1, 1, 0), (2, 2, 1), (1_000, 64, 1)])
def test_any_number_of_actions_takes_a_short_search_and_no_cache(n_actions, holds, cycles, cache):
    env = make_vec_env(lambda: Drum(n_actions, length=2))
    kinds = [name.split()[0] for name in play_baselines(env, 1, 1, 100, 0, masked=False)]
    assert kinds == ["random", *["hold"] * holds, *["cycle"] * cycles] and not list(cache.iterdir())
    assert sum(bool(actions) for _, actions in env.get_attr("games")[0]) <= 3 + 64 + 153 + 80 + 48 + 32


ATARI = {
    "ours": lambda: make_atari(BREAKOUT),
    "no fire": lambda: make_atari("AsteroidsNoFrameskip-v4", fire_on_reset=False),
    "fire only": lambda: make_atari(BREAKOUT, move_on_reset=False),
    "paper": lambda: make_atari(BREAKOUT, preprocessing="paper"),
    "sb3's": lambda: make_atari_env(BREAKOUT),
    "sticky": lambda: make_atari("ALE/Breakout-v5"),
}


@pytest.mark.parametrize("name", ATARI)
@pytest.mark.slow
def test_the_bare_emulator_plays_the_same_games_as_the_wrappers(name):
    env = ATARI[name]()
    bare = bare_trial(env, BareGame.beneath(env))([1, 2], 1, 500, 0)
    assert bare == wrapped_trial(env)([1, 2], 1, 500, 0)
    assert bare.capped == [name == "no fire"]


def test_wrappers_that_may_change_the_game_keep_the_search_off_the_bare_emulator():
    def wrapped(wrap):
        return make_vec_env(BREAKOUT, wrapper_class=wrap)

    class Mine(gym.Wrapper):
        pass

    assert BareGame.beneath(wrapped(lambda game: Mine(AtariPreprocessing(game)))) is None
    assert BareGame.beneath(wrapped(lambda game: gym.wrappers.TimeLimit(game, 5))) is None
    assert BareGame.beneath(make_vec_env("CartPole-v1")) is None
    assert BareGame.beneath(make_atari(BREAKOUT, vec_env="ale")) is None


def test_the_search_is_cached_for_each_game_and_setting(monkeypatch):
    searches = []
    found = {"held": [(1, vars(Games([1], [2], [False], [0, 2])))], "cycle": [0, 1]}
    monkeypatch.setattr("sb3_dtqn.evaluation.search._search", lambda *_, **__: searches.append(1) or found)
    env = make_atari(BREAKOUT)
    assert search(env, 1, 9) == search(make_atari(BREAKOUT, seed=3), 1, 9) and len(searches) == 1
    search(env, 2, 9), search(env, 1, 10)
    search(make_atari(BREAKOUT, fire_on_reset=False), 1, 9), search(make_atari("ALE/Breakout-v5"), 1, 9)
    assert len(searches) == 5


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:20], lambda text: text.replace(b"[7]", b"[8]"), lambda _: b"[]", lambda _: b"\xff\x00"],
    ids=["cut", "altered", "foreign", "binary"],
)
def test_a_damaged_cache_is_only_recomputed(damage, cache):
    assert cached("key", lambda: [7]) == cached("key", lambda: [0]) == [7]
    (path,) = cache.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cached("key", lambda: [9]) == json.loads(path.read_text())["value"] == [9]


def test_a_cache_that_cant_be_written_is_no_error(cache, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("SB3_DTQN_CACHE", str(cache / "file" / "folder"))
    assert cached("key", lambda: 1) == 1


def test_the_control_replays_the_agents_own_screens_in_order_and_leaves_the_other_keys():
    env, seen = make_vec_env(lambda: Toy(SPACES["dict"])), []
    player, film = filmed(env, Strategy(lambda *_: np.array([0])))
    play(env, player, 4)
    games = play_control(env, Strategy(lambda shown, *_: seen.append(shown) or np.array([0])), film, 4)
    assert games.scores == [5] * 4 and len(seen) == len(film) == 20
    assert all((shown["speed"] == own["speed"]).all() for shown, own in zip(seen, film, strict=True))
    screens = [step["camera"].tobytes() for step in film]
    places = np.reshape([screens.index(shown["camera"].tobytes()) for shown in seen], (4, 5))
    assert (np.diff(places) % 20 == 1).all() and places[:, 0].tolist() != [0, 5, 10, 15]
    assert [name for name, space in SPACES.items() if has_screen(space)] == ["grey", "colour", "dict"]


def test_a_control_that_never_ends_a_game_is_cut_short(monkeypatch):
    monkeypatch.setattr("sb3_dtqn.evaluation.control.PATIENCE", 50)
    env = make_vec_env(lambda: Toy(SPACES["colour"], length=-1))
    games = play_control(env, Strategy(lambda *_: np.array([0])), [env.reset()], 30, max_steps=27)
    assert games.capped == [True, True]


@pytest.mark.parametrize("game", ["Breakout", "SpaceInvaders", "Asteroids"])
@pytest.mark.slow
def test_scored_games_start_in_many_more_ways_than_no_ops_give(game):
    env = with_opening(make_atari(f"{game}NoFrameskip-v4"))
    starts = [start_games(env, seed).tobytes() for seed in [*range(36), 0]]
    assert len(set(starts)) >= 34 and starts[0] == starts[-1]


@pytest.mark.parametrize(("control", "clear"), [([7, 9], True), ([7.2, 9.2], False), ([20, 22], False)])
def test_a_drop_is_clear_beyond_two_standard_errors(control, clear):
    # Each mean has a standard error of 1, so the bar is 2 * sqrt(2) = 2.83 below 11.
    assert drops_clearly([10, 12], control) is clear


def test_one_excellent_game_doesnt_hide_a_drop():
    games = [5, 9, 12, 14, 15, 17, 20, 24, 26, 370]
    assert drops_clearly(games, [0, 1, 3, 2, 1, 0, 2, 1, 1, 2])
    assert not drops_clearly(games, [*games[:-1], 30])


@pytest.mark.parametrize(("control", "meaning"), [([0, 10], "uses what it sees"), ([250, 290], "a rhythm")])
def test_the_verdict_follows_the_drop(control, meaning):
    assert meaning in _verdict(Games([270, 280], [], [], [60, 40]), Games(control, [], [], [0, 100]))


def test_small_scores_keep_their_digits():
    table = _table({"agent": Games([-0.0012, 0.0192], [1, 1], [False, False], [2])}, "games")
    assert [next(column.cells) for column in table.columns[2:5]] == ["-0.00120", "0.0192", "0.00900"]
