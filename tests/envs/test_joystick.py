import numpy as np
import pytest

from sb3_dtqn import make_atari
from sb3_dtqn.evaluation.control import play_control
from sb3_dtqn.evaluation.play import Strategy

GAME = "AsteroidsNoFrameskip-v4"
UP, LEFTFIRE = 2, 10


def bars(frames):
    """Which of the five are lit in each frame of a stack."""
    return (frames[:, -1, 10::16] == 128).astype(int).tolist()


@pytest.mark.parametrize("vec_env", ["dummy", "ale"])
def test_a_stack_shows_the_last_actions_and_the_game_above_them(vec_env):
    shown, plain = (make_atari(GAME, seed=0, vec_env=vec_env, show_action=show) for show in (True, False))
    assert not shown.reset()[..., -3:, :].any() and plain.reset().any()
    for action in (UP, LEFTFIRE):
        stack, unmarked = (env.step(np.array([action]))[0][0] for env in (shown, plain))
    assert bars(stack)[1:] == [[0, 0, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 1, 0, 1]]
    assert np.array_equal(stack[:, :-3], unmarked[:, :-3])


def test_under_the_control_an_agent_sees_the_film_above_its_own_actions():
    seen, film = [], [np.full((1, 4, 84, 84), 7, np.uint8)]
    agent = Strategy(lambda stacks, *_: seen.append(stacks[0]) or np.array([UP]))
    play_control(make_atari(GAME, show_action=True), agent, film, 1, epsilon=0, max_steps=6)
    assert bars(seen[-1]) == [[1, 0, 0, 0, 0]] * 4 and (np.array(seen)[..., :-3, :] == 7).all() and (film[0] == 7).all()
