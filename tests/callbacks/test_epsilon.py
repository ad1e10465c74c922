import pytest
import torch as th
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_dtqn import DTQN, EpisodeEpsilonCallback, EvalEpsilonCallback, StopTrainingOnGames, make_atari
from tests.helpers import BREAKOUT, Toy, small, weights

HALVING = dict(start=1.0, end=1 / 1024, decay_episodes=10)


class Watch(BaseCallback):
    def _init_callback(self):
        self.epsilons = []

    def _on_step(self):
        self.epsilons.append(self.model.exploration_rate)
        return True


@pytest.mark.parametrize("algorithm", [DQN, DTQN])
def test_one_decay_a_game_after_the_warm_up_down_to_the_floor(algorithm):
    watch = Watch()
    small(algorithm, Toy(length=5), learning_starts=20).learn(100, [EpisodeEpsilonCallback(**HALVING), watch])
    assert watch.epsilons == pytest.approx([max(0.5 ** max(step // 5 - 4, 0), 1 / 1024) for step in range(100)])


@pytest.mark.parametrize("env", [lambda: make_vec_env(Toy, 3), lambda: DummyVecEnv([Toy] * 3)], ids=["monitor", "bare"])
def test_games_that_end_together_all_count_once(env):
    callbacks = [EpisodeEpsilonCallback(**HALVING), StopTrainingOnGames(7)]
    model = small(env=env(), learning_starts=0).learn(1000, callbacks)
    assert (model.num_timesteps, model.game_count.games, callbacks[0].pending[0]) == pytest.approx((45, 9, 0.5**9))
    assert model.exploration_schedule(0) == model.exploration_final_eps  # its own again, for a later learn()
    with pytest.raises(ValueError, match="played 9 games already"):
        model.learn(1000, callbacks)


def test_lives_arent_games():
    model = small(env=make_atari(BREAKOUT), policy="CnnPolicy", learning_starts=999).learn(999, StopTrainingOnGames(1))
    assert (model._episode_num, model.game_count.games) == (4, 1)


def test_epsilon_carries_on_after_loading(tmp_path):
    small(env=Toy(), learning_starts=0).learn(16, EpisodeEpsilonCallback(**HALVING)).save(tmp_path / "model")
    watch = Watch()
    DQN.load(tmp_path / "model", env=Toy()).learn(
        8, [EpisodeEpsilonCallback(**HALVING), watch], reset_num_timesteps=False
    )
    assert watch.epsilons == pytest.approx([1 / 8] * 5 + [1 / 16] * 3)


def test_the_evaluation_epsilon_is_seen_by_later_callbacks_and_not_by_training():
    watch = Watch()
    model = small(exploration_fraction=1.0).learn(100, [EvalEpsilonCallback(0.03), watch])
    assert set(watch.epsilons) == {0.03}
    assert th.equal(weights(model), weights(small(exploration_fraction=1.0).learn(100)))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="0 < end <= start"):
        EpisodeEpsilonCallback(end=0)
    with pytest.raises(ValueError, match="not PPO"):
        PPO("MlpPolicy", "CartPole-v1").learn(1, EpisodeEpsilonCallback())


def test_stock_dqn_keeps_the_step_that_ends_its_last_game():
    model = small(env=Toy(length=5)).learn(99, StopTrainingOnGames(2))
    assert model.num_timesteps == model.replay_buffer.size() == 10 and model.replay_buffer.dones.sum() == 2
