from pathlib import Path

import gymnasium as gym
import pytest
import torch as th

from sb3_dtqn import make_agent
from tests.helpers import Toy, refused, weights, with_another_packaged_config


@pytest.fixture(autouse=True)
def tiny_recipe(monkeypatch):
    entry = "{policy: MlpPolicy, n_timesteps: 99, n_envs: 2, learning_starts: 2, buffer_size: 50, gamma: 0.8}"
    with_another_packaged_config(monkeypatch, f"default: {entry}")


def test_a_function_gets_the_default_entry_and_learns_what_the_id_does():
    ids = set(gym.registry)
    by_function = make_agent(lambda: gym.make("CartPole-v1"), seed=1).learn(60)
    assert (by_function.gamma, by_function.n_envs) == (0.8, 2)
    assert not any(name.startswith("function/") for name in set(gym.registry) - ids)
    assert th.equal(weights(by_function), weights(make_agent("CartPole-v1", seed=1).learn(60)))


def test_a_class_gets_env_kwargs():
    model = make_agent(Toy, env_kwargs=dict(length=3)).learn(24)
    assert {game["l"] for game in model.ep_info_buffer} == {3}


@pytest.mark.parametrize(
    ("env", "message"),
    [(3, "is no id"), (lambda: 1, "of type int"), (lambda one=Toy(): one, "twice")],  # noqa: B008
)
def test_what_makes_no_new_environment_is_named(env, message):
    with pytest.raises(ValueError, match=message):
        make_agent(env)


def test_continuous_actions_are_pointed_to_sac_or_ppo(capsys):
    for command in ("train", "compare"):
        assert "error: Pendulum-v1 has continuous actions" in refused(capsys, command, "--env", "Pendulum-v1")
    with pytest.raises(ValueError, match="SAC or PPO with one of our extractors"):
        make_agent(lambda: gym.make("Pendulum-v1"))
    assert not Path("logs").exists() and not Path("study").exists()
    assert type(make_agent("Pendulum-v1", "zoo/ppo", device="cpu")).__name__ == "PPO"


def test_it_makes_just_the_environments_that_it_trains_in():
    made = []
    make_agent(lambda: made.append(Toy()) or made[-1])
    assert len(made) == 2
