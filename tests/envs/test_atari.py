from itertools import pairwise

import cv2
import gymnasium as gym
import numpy as np
import psutil
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

from sb3_dtqn import AtariPreprocessing, make_atari
from sb3_dtqn.envs.atari import get_protocol
from sb3_dtqn.envs.make import make_twin
from sb3_dtqn.envs.threaded import ThreadedAtari
from sb3_dtqn.evaluation.baselines import hold_action
from tests.helpers import BREAKOUT, python

INVADERS = "SpaceInvadersNoFrameskip-v4"


def play_one_game(env, action):
    env.reset()
    steps = []
    while not steps or "episode" not in steps[-1][3][0]:
        steps.append(env.step(np.array([action])))
    return steps


def test_standard_is_the_zoos_byte_for_byte():
    ours, zoo = make_atari(BREAKOUT, seed=3), VecTransposeImage(VecFrameStack(make_atari_env(BREAKOUT, seed=3), 4))
    assert np.array_equal(ours.reset(), zoo.reset())
    games = 0
    for action in np.random.randint(4, size=(400, 1)):
        *mine, infos = ours.step(action)
        assert all(map(np.array_equal, mine, zoo.step(action)[:3]))
        games += "episode" in infos[0]
    assert games


@pytest.mark.parametrize("env_id", ["CentipedeNoFrameskip-v4", "ALE/Centipede-v5"])
@pytest.mark.parametrize("preprocessing", ["standard", "paper"])
def test_a_step_is_four_frames(env_id, preprocessing):
    env = make_atari(env_id, preprocessing=preprocessing)
    observations = env.reset()
    assert (observations.shape, observations.dtype) == ((1, 4, 84, 84), np.uint8)
    first, second = (env.step([0])[3][0]["episode_frame_number"] for _ in range(2))
    assert second - first == 4


def test_a_frameskip_that_the_user_chose_is_kept():
    env = AtariPreprocessing(gym.make("ALE/Breakout-v5", frameskip=3))
    env.reset()
    assert -env.step(0)[4]["episode_frame_number"] + env.step(0)[4]["episode_frame_number"] == 3


def test_paper_frames_are_the_cropped_maximum_of_the_last_two():
    env = AtariPreprocessing(gym.make("AsteroidsNoFrameskip-v4"), "paper")
    env.reset(seed=0)
    for _ in range(20):
        env.step(0)
    state = env.unwrapped.clone_state()
    frame = env.step(0)[0]
    env.unwrapped.restore_state(state)
    *_, third, fourth = (env.unwrapped.step(0)[0] for _ in range(4))
    assert (third > fourth).any() and (fourth > third).any()  # the ship and the rocks take turns
    grey = cv2.cvtColor(np.maximum(third, fourth), cv2.COLOR_RGB2GRAY)
    assert np.array_equal(frame[..., 0], cv2.resize(grey, (84, 110), interpolation=cv2.INTER_AREA)[13:97])


@pytest.mark.parametrize(("preprocessing", "sees_cannon"), [("standard", True), ("paper", False)])
def test_the_papers_crop_hides_the_cannon(preprocessing, sees_cannon):
    frames = []
    for action in (0, 2):  # stay, or go right
        env = make_atari(INVADERS, seed=0, preprocessing=preprocessing)
        env.reset()
        frames.append([env.step([action])[0] for _ in range(40)][-1])
    # The lowest rows, since bombs higher up follow the cannon. At most its tip reaches into the crop's last row.
    assert (frames[0] != frames[1])[..., -11:-1, :].any() == sees_cannon


@pytest.mark.parametrize("vec_env", ["dummy", "ale"])
@pytest.mark.parametrize(("preprocessing", "dones", "largest_reward"), [("standard", 3, 1), ("paper", 1, 30)])
def test_lives_rewards_and_the_raw_score(vec_env, preprocessing, dones, largest_reward):
    steps = play_one_game(make_atari(INVADERS, seed=0, preprocessing=preprocessing, vec_env=vec_env), action=1)
    assert steps[-1][3][0]["episode"]["r"] == 285
    assert sum(done[0] for _, _, done, _ in steps) == dones
    assert max(reward[0] for _, reward, _, _ in steps) == largest_reward
    assert all(infos[0]["terminal_observation"][-1].any() for _, _, done, infos in steps if done[0])


def test_a_reset_in_mid_game_starts_a_new_game():
    env = make_atari(BREAKOUT, seed=0)
    env.reset()
    while not env.step([0])[2][0]:
        pass
    env.reset()
    assert env.step([0])[3][0]["lives"] == 5


@pytest.mark.parametrize("preprocessing", ["standard", "paper"])
def test_threaded_frames_look_like_the_wrappers(preprocessing):
    threaded = make_atari(BREAKOUT, 2, seed=2**32 - 5, preprocessing=preprocessing, vec_env="ale", fire_on_reset=False)
    twin = make_twin(threaded)
    threaded.reset(), twin.reset()
    difference = threaded.step([0, 0])[0][1, -1].astype(int) - twin.step([0])[0][0, -1]
    assert np.abs(difference).max() <= 2


def test_threaded_time_limit_and_monitor_file(tmp_path):
    env = ThreadedAtari(BREAKOUT, 1, get_protocol("paper"), dict(max_num_frames_per_episode=200), tmp_path)
    assert play_one_game(env, action=0)[-1][3][0]["TimeLimit.truncated"]
    assert 150 < load_results(str(tmp_path))["l"].item() <= 204


@pytest.mark.slow
def test_games_are_registered_in_fresh_processes():
    code = "import sb3_dtqn; e = sb3_dtqn.make_atari('ALE/Pong-v5', 2, vec_env='subproc')"
    code += "; print(e.reset().shape, type(e.unwrapped).__name__); e.close()"
    assert "(2, 4, 84, 84) DetachedVecEnv" in python("-c", code)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_atari("CartPole-v1"), "needs an Atari id"),
        (lambda: make_atari("Brekout-v4"), "Did you mean"),
        (lambda: make_atari("Breakout-v4"), "NoFrameskip-v4"),
        (lambda: make_atari(BREAKOUT, 0), "n_envs"),
        (lambda: make_atari(BREAKOUT, preprocessing="nature"), "'standard', 'paper'"),
        (lambda: make_atari(BREAKOUT, clip=False), "clip_reward"),
        (lambda: AtariPreprocessing(AtariPreprocessing(gym.make(BREAKOUT))), "raw colour screen"),
        (lambda: make_twin(make_vec_env("CartPole-v1")), "pass an eval_env"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, gym.error.NameNotFound), match=message):
        make()


def test_a_hand_wrapped_game_reports_its_raw_score():
    env = DQN._wrap_env(AtariPreprocessing(gym.make(INVADERS)))
    assert hold_action(env, 1, n_games=1).scores == [285]


@pytest.mark.parametrize("vec_env", ["dummy", "ale"])
@pytest.mark.parametrize("game", ["Backgammon", "VideoCheckers", "Adventure", "Freeway"])
def test_games_with_no_noop_a_tall_screen_or_no_fire(game, vec_env):
    env = make_atari(f"ALE/{game}-v5", seed=0, vec_env=vec_env)
    first = env.reset()[0, -1]
    frames = [env.step(np.array([step // 8 % env.action_space.n]))[0][0, -1] for step in range(40)]
    assert first.shape == (84, 84) and any((frame != first).any() for frame in frames)


def test_sticky_actions_dont_swallow_the_opening_fire():
    env = ThreadedAtari("ALE/Breakout-v5", 2, get_protocol(), dict(max_num_frames_per_episode=200))
    env.seed(1)
    env.reset()
    rows = [env.step(np.zeros(2, int))[3] for _ in range(500)]
    # A ball that was served falls past a still paddle, in games that began with a reset or by themselves.
    served = [earlier[i]["lives"] < 5 for earlier, row in pairwise(rows) for i in range(2) if "episode" in row[i]]
    assert len(served) >= 20 and all(served)


def test_num_threads_limits_the_emulators_threads():
    before = {thread.id for thread in psutil.Process().threads()}
    env = ThreadedAtari(BREAKOUT, 3, get_protocol(), num_threads=1)
    assert len({thread.id for thread in psutil.Process().threads()} - before) == 1
    assert env.reset().shape == (3, 84, 84, 1)


@pytest.mark.parametrize("depth", [1, 3, 4])
def test_a_twin_sees_what_either_order_of_stacking_sees(depth):
    zoo = make_vec_env(BREAKOUT, wrapper_class=AtariPreprocessing)
    env = make_atari(BREAKOUT) if depth == 4 else VecTransposeImage(VecFrameStack(zoo, depth) if depth > 1 else zoo)
    twin = make_twin(env)
    assert twin.observation_space == env.observation_space
    env.seed(1), twin.seed(1)
    assert np.array_equal(env.reset(), twin.reset())
    for action in np.random.randint(4, size=(60, 1)):
        assert np.array_equal(env.step(action)[0], twin.step(action)[0])


@pytest.mark.parametrize("vec_env", ["dummy", "ale"])
def test_render_says_how_to_get_a_window(vec_env, monkeypatch):
    def headless(*_):
        raise cv2.error("The function is not implemented")

    monkeypatch.setattr(cv2, "imshow", headless)
    env = make_atari(BREAKOUT, vec_env=vec_env)
    env.reset()
    with pytest.raises(ValueError, match="render_mode='human'"):
        env.render("human")


def test_the_emulators_own_window(monkeypatch):
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.setenv(driver, "dummy")
    env = make_atari(BREAKOUT, render_mode="human")
    env.reset()
    assert env.render("human") is None and env.get_attr("ale")[0].getBool("display_screen")
    assert not make_twin(env).get_attr("ale")[0].getBool("display_screen")


@pytest.mark.parametrize("vec_env", ["dummy", "ale"])
@pytest.mark.parametrize(("game", "lives"), [("Breakout", 5), ("Amidar", 4), ("Hangman", 0)])
def test_each_lost_life_is_marked_on_its_step(game, lives, vec_env):
    """Amidar counts no lives at reset, and Hangman, which has none, counts one until it ends."""
    env, random, marks = make_atari(f"ALE/{game}-v5", seed=0, vec_env=vec_env), np.random.default_rng(0), []
    env.reset()
    for _ in range(5_000):
        _, _, dones, (info,) = env.step(random.integers(env.action_space.n, size=1))
        marks += [dones[0]] if info.get("lost_life") else []
        if "episode" in info:
            break
    assert "episode" in info and marks == [True] * lives


@pytest.mark.parametrize(("move_on_reset", "pressed"), [(True, ["FIRE", "UP"]), (False, ["FIRE"])])
def test_a_life_can_start_with_fire_alone(move_on_reset, pressed):
    actions = []
    game = gym.make("AsteroidsNoFrameskip-v4")
    spied = gym.wrappers.TransformAction(game, lambda action: actions.append(action) or action, game.action_space)
    AtariPreprocessing(spied, move_on_reset=move_on_reset).reset()
    assert [game.unwrapped.get_action_meanings()[action] for action in actions if action][::4] == pressed
