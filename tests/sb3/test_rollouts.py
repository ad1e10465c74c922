"""What compat/rollouts.py and compat/episodes.py assume of SB3. tests/test_stops.py tests the cures."""

import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_dtqn import DTQN, HistoryWrapper, StopTrainingOnGames
from sb3_dtqn.sb3.episodes import cut_episodes
from sb3_dtqn.sb3.rollouts import WholeSteps, finish_step, lend_class, running_learn
from tests.helpers import Counter, small


def test_sb3_drops_the_step_on_which_a_callback_stops():
    stop = ConvertCallback(lambda *_: stop.n_calls < 3)
    model = small(env=Counter(9)).learn(9, stop)
    assert (model.num_timesteps, model.replay_buffer.size()) == (3, 2)
    finish_step(model, stop.locals), finish_step(model, stop.locals)
    assert model.replay_buffer.rewards[:4, 0].tolist() == [20, 30, 40, 0] and model._last_obs == 4


def test_so_a_history_window_would_not_slide():
    model = small(DTQN, HistoryWrapper(Counter(5), 3), "HistoryPolicy").learn(1000, StopTrainingOnGames(1))
    assert model.learn(20, reset_num_timesteps=False).replay_buffer.size() == 25


def test_sb3_stores_observations_from_inside_a_frame_stack():
    with pytest.raises(ValueError, match="broadcast"):
        small(env=VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 4)).learn(1)


def test_sb3s_n_step_returns_run_on_across_a_reset():
    for cut, expected in ((False, 50 + 70), (True, 50)):
        model = small(env=Counter(99), n_steps=2, gamma=1).learn(4)
        if cut:
            cut_episodes(model.replay_buffer)
        drawn = model.learn(4).replay_buffer.sample(200)
        assert set(drawn.rewards[drawn.observations == 4].tolist()) == {expected} and not drawn.dones.any()


def test_sb3_writes_to_dones_when_a_lean_model_learns_again():
    model = small(optimize_memory_usage=True, replay_buffer_kwargs=dict(handle_timeout_termination=False)).learn(4)
    with pytest.warns(UserWarning, match="will be truncated"):
        assert model.learn(4).replay_buffer.dones[3] == 1


def test_sb3_saves_no_class_and_calls_callbacks_from_within_learn():
    model, frames = small(), []
    lend_class(model, WholeSteps)
    model.learn(4, lambda *_: frames.append(running_learn(model)) or True).save("model")
    assert frames[0] is frames[3] is not None and running_learn(model) is None
    assert isinstance(model, WholeSteps) and type(DQN.load("model")) is DQN
