"""Actions that don't start at 0."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from sb3_dtqn import (
    DTQN,
    DTQNCallback,
    EpisodeEpsilonCallback,
    EpisodeEvalCallback,
    EvalEpsilonCallback,
    HistoryWrapper,
    StopTrainingOnGames,
)
from sb3_dtqn.evaluation.baselines import hold_action, play_baselines
from sb3_dtqn.evaluation.play import Strategy, action_names, play
from sb3_dtqn.nets.policies import QPolicy
from sb3_dtqn.viewing.export import export_onnx
from tests.helpers import SPACES, Toy, small, weights


class Numbered(Toy):
    """Pays 0, 1 or 2 for its three actions, which start at ``start``."""

    def __init__(self, start=1, space=None):
        super().__init__(space)
        self.action_space, self.start, self.got = gym.spaces.Discrete(3, start=start), start, []

    def step(self, action):
        assert action in self.action_space
        self.got.append(int(action))
        self.reward = float(action - self.start)
        return super().step(action)


CASES = {
    "mlp": (DTQN, "MlpPolicy", None, {}),
    "histogram": (DTQN, "MlpPolicy", None, dict(loss="hl_gauss", value_range=(0, 10), prioritized_replay=True)),
    "cnn": (DTQN, "CnnPolicy", SPACES["colour"], dict(double_q=True)),
    "dict": (DTQN, "MultiInputPolicy", gym.spaces.Dict(a=SPACES["box"]), {}),
    "history": (DTQN, "HistoryPolicy", None, {}),
    "stock DQN": (DQN, QPolicy, None, {}),
}


@pytest.mark.parametrize(("case", "start"), [*((case, 1) for case in CASES), ("mlp", -1), ("history", -5)])
def test_training_is_the_same_as_from_zero(case, start):
    algorithm, policy, space, settings = CASES[case]
    runs = []
    for first in (0, start):
        game = Numbered(first, space)
        env = HistoryWrapper(game, 3) if case == "history" else game
        callback = DTQNCallback(decay_episodes=2) if algorithm is DQN else None
        model = small(algorithm, env, policy, **settings).learn(48, callback)
        model.save("model")
        action = algorithm.load("model").predict(env.reset(seed=0)[0], deterministic=True)[0]
        runs.append((np.array([*game.got, action]), weights(model)))
    assert set(runs[1][0]) == {start, start + 1, start + 2}
    assert np.array_equal(runs[0][0] + start, runs[1][0]) and th.equal(runs[0][1], runs[1][1])


def test_baselines():
    env = make_vec_env(Numbered)
    players = play_baselines(env, n_games=4, held_games=1, max_steps=10, seed=0)
    assert action_names(env) == ["action 1", "action 2", "action 3"]
    assert min(players.pop("random").action_counts) > 0
    assert [(name, games.scores, games.action_counts) for name, games in players.items()] == [
        ("hold action 3", [10] * 4, [0, 0, 20]),
        ("hold action 2", [5], [0, 5, 0]),
        ("hold action 1", [0], [5, 0, 0]),
        ("cycle action 3 action 2", [8] * 4, [0, 8, 12]),
    ]


def test_epsilon_explores_the_real_actions_and_a_player_cant_leave_them():
    env = make_vec_env(Numbered)
    play(env, Strategy(lambda *_: np.array([1])), 5, epsilon=1.0)
    assert set(env.get_attr("got")[0]) == {1, 2, 3}
    with pytest.raises(ValueError, match=r"action 0, which isn't in Discrete\(3, start=1\)"):
        play(env, Strategy(lambda *_: np.array([0])), 1)
    with pytest.raises(ValueError, match="action 4"):
        hold_action(env, 4, 1)


def test_the_best_action_is_learned_evaluated_and_exported(capsys):
    callback = EpisodeEvalCallback(Numbered(), eval_freq=40, n_eval_episodes=1, epsilon=0)
    model = small(DTQN, Numbered(), gamma=0, n_steps=1, learning_rate=0.01, learning_starts=100, train_freq=1)
    with pytest.warns(UserWarning, match="collapsed onto action 3"):
        model.learn(200, callback)
    assert callback.evaluations[0]["scores"] == [10]

    export_onnx(model, Path("q.onnx"))
    session = onnxruntime.InferenceSession("q.onnx")
    (values,) = session.run(None, {"observations": np.zeros((1, 3), np.float32)})
    assert values.argmax() + int(session.get_modelmeta().custom_metadata_map["first_action"]) == 3
    assert "first column is action 1" in capsys.readouterr().out


@pytest.mark.parametrize("callback", [EpisodeEpsilonCallback(), EvalEpsilonCallback(), StopTrainingOnGames(1)])
def test_sb3s_own_policy_cant_play_them_and_our_callbacks_say_so(callback):
    with pytest.raises(ValueError, match=r"plays actions from 0, but these are Discrete\(3, start=1\)"):
        small(DQN, Numbered()).learn(1, callback)
