import json

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dtqn import EpisodeEvalCallback, VecRepeatPenalty, make_atari
from tests.helpers import BREAKOUT, Toy, small, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*has collapsed")


class Scripted(Toy):
    """One-step games with the given scores."""

    def __init__(self, *scores):
        super().__init__(length=1)
        self.scores = list(scores)

    def step(self, action):
        self.reward = self.scores.pop(0)
        return super().step(action)


def test_fires_when_a_multiple_is_stepped_over():
    callback = EpisodeEvalCallback(Toy(), eval_freq=4, n_eval_episodes=1)
    small(env=make_vec_env(Toy, 3)).learn(84, callback)
    assert [evaluation["games"] for evaluation in callback.evaluations] == [6, 9, 12]


def test_the_best_model_is_kept_across_a_load(tmp_path):
    def callback(*scores):
        return EpisodeEvalCallback(Scripted(*scores), 1, 2, best_model_save_path=tmp_path, log_path=tmp_path)

    small(env=Toy(length=4)).learn(12, callback(1, 3, 4, 8, 2, 2)).save(tmp_path / "last")
    DQN.load(tmp_path / "last", env=Toy(length=4)).learn(4, callback(5, 5), reset_num_timesteps=False)
    assert DQN.load(tmp_path / "best_model").num_timesteps == 8
    saved = np.load(tmp_path / "evaluations.npz")
    assert (saved["timesteps"].tolist(), saved["results"].tolist()) == (
        [4, 8, 12, 16],
        [[1, 3], [4, 8], [2, 2], [5, 5]],
    )


def test_two_callbacks_keep_their_own_results_across_a_load(tmp_path):
    def callbacks(name):
        shared = dict(eval_freq=1, n_eval_episodes=1, log_path=tmp_path, best_model_save_path=tmp_path)
        return [EpisodeEvalCallback(Scripted(1), **shared), EpisodeEvalCallback(Scripted(7), name=name, **shared)]

    with pytest.raises(ValueError, match="give one a name="):
        small(env=Toy(length=4)).learn(4, callbacks("eval"))
    small(env=Toy(length=4)).learn(4, callbacks("hard")).save(tmp_path / "model")
    model, both = DQN.load(tmp_path / "model", env=Toy(length=4)), callbacks("hard")
    model.set_logger(configure(str(tmp_path), ["json"]))
    model.learn(4, both, reset_num_timesteps=False)
    assert [[row["scores"] for row in callback.evaluations] for callback in both] == [[[1], [1]], [[7], [7]]]
    easy, hard = map(json.loads, (tmp_path / "progress.json").read_text().splitlines())
    assert (easy["eval/mean_reward"], hard["hard/mean_reward"]) == (1, 7)
    for prefix, score in (("", 1), ("hard_", 7)):
        assert np.load(tmp_path / f"{prefix}evaluations.npz")["results"].tolist() == [[score], [score]]
        assert (tmp_path / f"{prefix}best_model.zip").exists()


def test_scores_and_a_collapse_are_reported(tmp_path):
    model = small(env=Toy(length=4))
    model.set_logger(configure(str(tmp_path), ["json"]))
    model.q_net.q_net[-1].bias.data = th.tensor([0.0, 100.0])
    with pytest.warns(UserWarning, match=r"collapsed onto action 1 \(100%"):
        model.learn(4, EpisodeEvalCallback(Scripted(1, 2, 6), eval_freq=1, n_eval_episodes=3))
    logged = json.loads((tmp_path / "progress.json").read_text())
    assert [logged[f"eval/{name}"] for name in ("min_reward", "max_reward", "mean_reward", "top_action_share")] == [
        1,
        6,
        3,
        1,
    ]


def test_evaluating_doesnt_change_training():
    evaluated = small().learn(200, EpisodeEvalCallback(gym.make("CartPole-v1"), eval_freq=2, epsilon=0.5))
    assert evaluated.evaluations and th.equal(weights(evaluated), weights(small().learn(200)))


def test_an_atari_game_is_copied_when_no_environment_is_given():
    callback = EpisodeEvalCallback(eval_freq=1, n_eval_episodes=1, max_steps=20)
    small(env=make_atari("ALE/Breakout-v5", centre_crop=True), policy="CnnPolicy", learning_starts=999).learn(
        300, callback
    )
    assert callback.evaluations[0]["capped"] == [True]
    assert callback.env.get_attr("protocol")[0].centre_crop
    assert callback.env.get_attr("ale")[0].getFloat("repeat_action_probability") == 0.25


@pytest.mark.parametrize(
    ("eval_env", "message"),
    [
        (lambda model: model.env, "make a second one"),
        (lambda _: make_atari(BREAKOUT), "same wrappers"),
        (lambda _: VecNormalize(make_vec_env("CartPole-v1")), "wrap both"),
    ],
)
def test_a_wrong_environment_is_refused_at_the_start(eval_env, message):
    model = small()
    with pytest.raises(ValueError, match=message):
        model.learn(1, EpisodeEvalCallback(eval_env(model)))


def test_statistics_reach_an_evaluation_environment_with_other_wrappers():
    env, eval_env = VecRepeatPenalty(VecNormalize(make_vec_env(Toy))), VecNormalize(make_vec_env(Toy), training=False)
    small(env=env).learn(8, EpisodeEvalCallback(eval_env, eval_freq=1, n_eval_episodes=1))
    assert eval_env.obs_rms.count == pytest.approx(6, abs=0.01)  # the reset and five steps
