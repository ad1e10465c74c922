import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from stable_baselines3.common.env_util import make_vec_env

from sb3_dtqn import DTQN, EpisodeEvalCallback
from sb3_dtqn.evaluation.baselines import hold_action, play_baselines
from sb3_dtqn.evaluation.play import own_play, play
from tests.helpers import SPACES, Toy, cli, small

pytestmark = pytest.mark.filterwarnings("ignore:.*collapsed onto")


class Strict(Toy):
    """Actions 1 and 3 are legal on even steps, and 2 and 4 on odd ones. Each pays its number."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None, screen=False):
        super().__init__(SPACES["colour"] if screen else None, length=6)
        self.action_space, self.render_mode, self.taken = gym.spaces.Discrete(4, start=1), render_mode, set()

    def action_masks(self):
        return np.arange(4) % 2 == self.steps % 2

    def step(self, action):
        if not self.action_masks()[action - 1]:
            raise RuntimeError(f"Action {action} is illegal")
        self.taken.add(int(action))
        self.reward = float(action)
        return super().step(action)

    def render(self):
        return np.full((8, 8, 3), 40 * self.steps, np.uint8)


@pytest.mark.parametrize("epsilon", [0, 0.5, 1])
def test_an_agent_and_its_random_actions_stay_legal(epsilon):
    env = make_vec_env(Strict, 2)
    games = play(env, own_play(small(DTQN, Strict(), action_masking=True)), 5, epsilon)
    assert games.lengths == [6] * 5 and (epsilon < 1 or env.get_attr("taken")[0] == {1, 2, 3, 4})


def test_every_baseline_stays_legal():
    players = play_baselines(make_vec_env(Strict), n_games=4, held_games=2, max_steps=100, seed=0)
    assert min(players["random"].action_counts) > 0
    assert players["cycle action 3 action 4"].scores == [21] * 4


def test_a_held_action_gives_way_only_while_it_is_illegal():
    one, two, three, four = hold_action(make_vec_env(Strict), 3, n_games=4, masked=True).action_counts
    assert (one, three, two + four) == (0, 12, 12) and two and four


def test_the_callback_masks_and_refuses_an_environment_without_masks():
    callback = EpisodeEvalCallback(Strict(), eval_freq=2, epsilon=0.5)
    model = small(DTQN, Strict(), action_masking=True).learn(30, callback)
    assert [row["lengths"] for row in callback.evaluations] == [[6] * 5] * 2
    with pytest.raises(ValueError, match="has no method action_masks"):
        model.learn(30, EpisodeEvalCallback(Toy()))
    assert model.num_timesteps == 0


def test_a_state_with_no_legal_action_is_named():
    class Stuck(Strict):
        def action_masks(self):
            return super().action_masks() & (self.steps < 2)

    with pytest.raises(ValueError, match="No action is legal"):
        play_baselines(make_vec_env(Stuck), 1, 1, 100, 0)


def test_every_command_keeps_to_the_masks(monkeypatch):
    monkeypatch.setitem(gym.registry, "Strict-v0", gym.envs.registration.EnvSpec("Strict-v0", Strict))
    entry = dict(policy="MlpPolicy", action_masking=True, n_timesteps=24, buffer_size=50, env_kwargs=dict(screen=True))
    Path("mine.yml").write_text(yaml.dump({"Strict-v0": entry}))
    cli("train", "--algo", "dtqn", "--env", "Strict-v0", "-conf", "mine.yml", "--eval-freq", 12, "--no-progress")
    cli("export", run := "logs/dtqn/Strict-v0_1", "-o", "agent.safetensors")
    for agent in (run, "agent.safetensors"):
        cli("enjoy", agent, "--no-render", "--no-progress", "--stochastic", "-n", 20, "--n-envs", 2)
        cli("enjoy", agent, "--video", "out.gif", "-n", 8)
        cli("eval", agent, "--epsilon", 0.5, "--eval-episodes", 2, "--json", "scores.json")
        players = json.loads(Path("scores.json").read_text())["players"]
        assert players["agent"]["lengths"] == players["agent, unrelated screens"]["lengths"] == [6, 6]
