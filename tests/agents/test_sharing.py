"""Agents that are saved from Python, scored in changed environments, and watched while they train."""

import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecCheckNan

from examples.knapsack import Knapsack
from sb3_dtqn import DTQN, HistoryWrapper, load_agent, make_agent, make_atari, save_agent
from tests.helpers import BREAKOUT, Toy, cli, refused, small, weights

FILE = "agent.safetensors"
MODELS = {
    "config": lambda: make_agent(BREAKOUT, n_envs=1),
    "id": lambda: small(DTQN, loss="hl_gauss", value_range=(0, 9), n_bins=5),
    "stock": lambda: small(DQN, gym.make("FrozenLake-v1", map_name="8x8")),
    "pixels": lambda: small(DTQN, make_atari(BREAKOUT, show_action=True), "CnnPolicy"),
    "sprites": lambda: small(DTQN, make_atari(BREAKOUT, observation="sprites", max_sprites=9), "AutoPolicy"),
    "masks in the info": lambda: make_agent("Taxi-v4"),
}


@pytest.mark.parametrize("name", MODELS)
def test_load_agent_reads_what_save_agent_writes(name):
    save_agent(model := MODELS[name]().learn(24), FILE)
    loaded = load_agent(FILE, device="cpu")
    assert type(loaded) is type(model) and loaded.observation_space == model.observation_space
    seen = model.policy.obs_to_tensor(loaded.get_env().reset())[0]
    assert th.equal(loaded.q_net(seen), model.q_net(seen))


@pytest.mark.parametrize(
    "make", [Knapsack, lambda: HistoryWrapper(gym.make("CartPole-v1"), 3)], ids=["no id", "wrapped"]
)
def test_an_environment_that_the_file_cannot_name_is_asked_for(make):
    model = make_agent(make) if make is Knapsack else small(DTQN, make(), "HistoryPolicy")
    save_agent(model.learn(24), FILE)
    with pytest.raises(ValueError, match=r"load_agent\(path, env=...\)"):
        load_agent(FILE)
    assert th.equal(weights(load_agent(FILE, "cpu", env=make)), weights(model))


def test_the_commands_play_a_file_without_an_id_in_the_environment_that_they_are_given(monkeypatch, capsys):
    monkeypatch.setitem(gym.registry, "Sack-v0", gym.envs.registration.EnvSpec("Sack-v0", Knapsack))
    save_agent(model := make_agent(Knapsack), FILE)
    assert "--env" in refused(capsys, "eval", FILE)
    cli("eval", FILE, "--env", "Sack-v0", "--held-episodes", 0, "--json", "scores.json")
    assert min(json.loads(Path("scores.json").read_text())["players"]["agent"]["scores"]) > 0
    cli("enjoy", FILE, "--env", "Sack-v0", "-n", 3, "--no-render")
    assert "don't suit the environment" in refused(capsys, "eval", FILE, "--env", "CartPole-v1")
    model.save("model.zip")
    with pytest.raises(ValueError, match=r"open it with DTQN\.load"):
        load_agent("model.zip")


def test_a_class_stands_for_its_environment_unless_it_has_an_id(monkeypatch, capsys):
    monkeypatch.setattr("gymnasium.envs.registration.registry", registry := dict(gym.registry))
    monkeypatch.setattr(gym, "registry", registry)
    save_agent(model := make_agent(Knapsack), FILE)
    model.save("model")
    assert isinstance(DTQN.load("model", Knapsack).get_env().envs[0].unwrapped, Knapsack)

    command = ["eval", FILE, "--env", "examples.knapsack:Knapsack", "--held-episodes", 0]
    gym.register("Knapsack-v3", Knapsack)
    assert "--env examples.knapsack:Knapsack-v3" in refused(capsys, *command)
    del registry["Knapsack-v3"]
    cli(*command, "--json", "scores.json")
    assert min(json.loads(Path("scores.json").read_text())["players"]["agent"]["scores"]) > 0


def test_masks_of_different_lengths_are_named():
    class Short(Knapsack):
        def action_masks(self):
            return np.ones(self.np_random.integers(1, 9), bool)

    with pytest.raises(ValueError, match="An action mask must hold"):
        make_agent(Short, seed=1).learn(16)


def test_the_same_agent_gives_the_same_bytes_and_saving_leaves_training_as_it_was():
    model, twin = (small(DTQN).learn(24) for _ in range(2))
    state, files = (np.random.get_state()[2], th.get_rng_state()), set()
    for each in [model, twin] * 4:
        save_agent(each, FILE)
        files.add(Path(FILE).read_bytes())
    assert len(files) == 1 and state[0] == np.random.get_state()[2] and th.equal(state[1], th.get_rng_state())
    save_agent(load_agent(FILE), "again.safetensors")
    assert {Path("again.safetensors").read_bytes()} == files


def test_what_cannot_be_saved_is_named():
    with pytest.raises(ValueError, match="a DTQN or a DQN, not PPO"):
        save_agent(PPO("MlpPolicy", Toy()), FILE)
    with pytest.raises(ValueError, match=r"must end in \.safetensors"):
        save_agent(small(DTQN), "agent.zip")


def test_a_packaged_agent_plays_by_its_name(capsys):
    cli("enjoy", "trained/Breakout", "-n", 5, "--video", "out.gif")
    assert Path("out.gif").exists() and "'trained/Asteroids', 'trained/Breakout'" in refused(
        capsys, "eval", "trained/Pong"
    )


@pytest.mark.parametrize("agent", ["logs/dtqn/Sack-v0_1", FILE])
def test_eval_plays_a_longer_list_and_says_so(agent, monkeypatch, capsys):
    monkeypatch.setitem(gym.registry, "Sack-v0", gym.envs.registration.EnvSpec("Sack-v0", Knapsack))
    cli("train", "--env", "Sack-v0", "-n", 16, "--env-kwargs", "fewest:3", "most:5", "--no-progress")
    cli("export", "logs/dtqn/Sack-v0_1", "-o", FILE)
    cli("eval", agent, "--env-kwargs", "fewest:40", "most:40", "--held-episodes", 0, "--json", "scores.json")
    scores = json.loads(Path("scores.json").read_text())
    assert scores["env_changes"] == dict(fewest=40, most=40) and len(scores["actions"]) == 40
    assert (
        "Sack-v0, changed from training by fewest=40, most=40: raw scores of whole episodes" in capsys.readouterr().out
    )
    assert "gravity" in refused(capsys, "eval", agent, "--env-kwargs", "gravity:3")


def test_a_run_shows_its_score_and_the_time_left_without_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr("sb3_dtqn.runs.status.INTERVAL", 0)
    cli("train", "--env", "CartPole-v1", "-n", 400, "--verbose", 0)
    assert re.search(r"Progress: step 400 \(100%\), recent score [\d.]+, about 0:00:00 left", capsys.readouterr().out)


def test_the_file_names_the_environment_that_the_model_really_has():
    def saved_env(model):
        save_agent(model, FILE)
        return load_agent(FILE).get_env()

    assert (
        saved_env(small(DTQN, gym.make("MountainCar-v0", max_episode_steps=999))).get_attr("spec")[0].max_episode_steps
        == 999
    )
    model = make_agent("FrozenLake-v1", n_envs=1)
    model.set_env(gym.make("FrozenLake-v1", is_slippery=False))
    assert saved_env(model).get_attr("spec")[0].kwargs["is_slippery"] is False
    assert load_agent(FILE, env=lambda: gym.make("FrozenLake-v1")).action_space.n == 4
    with pytest.raises(ValueError, match="names no environment"):
        saved_env(small(DTQN, VecCheckNan(make_vec_env("CartPole-v1"))))


def test_eval_refuses_a_change_that_the_network_cannot_read(capsys):
    save_agent(make_agent("FrozenLake-v1"), FILE)
    assert "can't read" in refused(capsys, "eval", FILE, "--env-kwargs", "map_name:'8x8'")
