from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from PIL import Image

from sb3_dtqn import DTQN, RowDTQNExtractor
from tests.helpers import Toy, cli, images, small, weights

MAZE = spaces.Dict(image=images(7, 7, 3), direction=spaces.Discrete(4, start=1), mission=spaces.Text(9))


def test_a_saved_model_keeps_its_network_when_the_guesses_change(monkeypatch, capsys):
    model = small(DTQN, Toy(spaces.Box(-np.inf, np.inf, (5, 5))), "AutoPolicy").learn(24)
    model.save("model")
    assert capsys.readouterr().out.count("AutoPolicy chose") == 1
    monkeypatch.setattr("sb3_dtqn.nets.auto.kind_of", lambda _: "grid")
    loaded = DTQN.load("model")
    assert type(loaded.q_net.features_extractor) is RowDTQNExtractor and th.equal(weights(loaded), weights(model))


def test_text_is_left_out_wherever_an_environment_is_given():
    with pytest.warns(UserWarning, match="'mission' is left out"):
        small(DTQN, Toy(MAZE), "AutoPolicy").learn(24).save("model")
        model = DTQN.load("model", Toy(MAZE)).learn(24)
    assert model.predict(MAZE.sample())[0] in model.action_space


@pytest.mark.parametrize("policy", ["AutoPolicy", "MlpPolicy"])
def test_discrete_observations_may_start_anywhere(policy):
    shifted, plain = (small(DTQN, Toy(spaces.Discrete(3, start=start)), policy).learn(28) for start in (-1, 0))
    assert th.equal(shifted.q_net(th.tensor([-1, 0, 1])), plain.q_net(th.tensor([0, 1, 2])))


class Maze(Toy):
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode=None):
        super().__init__(MAZE)
        self.render_mode = render_mode

    def render(self):
        return None


@pytest.mark.filterwarnings("ignore:The observation's 'mission'")
def test_the_commands(monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Maze-v0", gym.envs.registration.EnvSpec("Maze-v0", Maze, disable_env_checker=True)
    )
    Path("mine.yml").write_text("default: {policy: AutoPolicy, n_timesteps: 16, learning_starts: 8}")
    cli("train", "--algo", "dtqn", "--env", "Maze-v0", "-conf", "mine.yml")
    cli("eval", "logs/dtqn/Maze-v0_1")
    cli("enjoy", "--env", "Maze-v0", "-n", 3, "--no-render")
    cli("enjoy", "--env", "Maze-v0", "-n", 3, "--video", "out.gif", "--attention")
    with Image.open("out.gif") as picture:
        assert picture.n_frames == 3
