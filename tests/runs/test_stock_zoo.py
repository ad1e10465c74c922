"""The YAML files under the zoo's own entry points, with none of our launcher."""

import importlib
import sys
from unittest.mock import patch

import optuna
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy

import sb3_dtqn
from tests.helpers import BREAKOUT, ROOT, python

NETWORKS = {"vit": "DTQN", "projection": "ProjectionDTQN", "conv": "ConvDTQN", "dcqn": "DCQN"}
GAMES = {"vit": "CentipedeNoFrameskip-v4", "projection": "AsteroidsNoFrameskip-v4", "conv": "ALE/Pong-v5"}
pytestmark = pytest.mark.filterwarnings("ignore:As in the paper")


def zoo(command, *flags):
    with patch.object(sys, "argv", [command, "--algo", "dqn", *map(str, flags)]):
        getattr(importlib.import_module(f"rl_zoo3.{command}"), command)()


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(("folder", "size"), [("dqn", "small"), ("paper", "paper")])
@pytest.mark.slow
def test_every_config_trains(folder, size, network):
    game, config = GAMES.get(network, "SpaceInvadersNoFrameskip-v4"), ROOT / f"hyperparams/{folder}/{network}.yml"
    with patch.object(DQN, "save", autospec=True) as save:  # a paper-size zip is 600 MB
        zoo("train", "--env", game, "--conf-file", config, "-n", 12, "-params", "learning_starts:4", "batch_size:2")
    model = save.call_args.args[0]
    extractor = model.q_net.features_extractor
    assert (type(extractor).__name__, extractor.size, model.policy.net_arch) == (
        f"{NETWORKS[network]}Extractor",
        size,
        [],
    )
    assert (model._n_updates, model.loss_switch.updates) == (2, 2)
    assert isinstance(model.replay_buffer, sb3_dtqn.SequentialReplayBuffer)
    assert model.env.get_attr("protocol")[0].centre_crop == (folder == "paper")
    if folder == "paper":
        assert model.target_update_interval == (100 if "Asteroids" in game else 500)


@pytest.mark.slow
def test_train_and_enjoy_in_fresh_processes():
    common = ["--algo", "dqn", "--env", BREAKOUT, "-f", "logs"]
    python("-m", "rl_zoo3.train", *common, "--conf-file", ROOT / "hyperparams/dqn/vit.yml", "-n", 8)
    assert "Atari Episode Score" in python("-m", "rl_zoo3.enjoy", *common, "--no-render", "-n", 600)


@pytest.mark.slow
def test_tuning_trains_the_named_network_and_evaluates_at_a_fixed_epsilon():
    seen = []

    def spy(model, *args, **kwargs):
        extractor = model.q_net.features_extractor
        seen.append((type(extractor), extractor.size, model.exploration_rate, model._n_updates > 0))
        return evaluate_policy(model, *args, **kwargs)

    with patch("stable_baselines3.common.callbacks.evaluate_policy", spy):
        flags = [
            "-optimize",
            "--n-trials",
            2,
            "--no-optim-plots",
            "--storage",
            "sqlite:///study.db",
            "--study-name",
            "s",
        ]
        flags += ["-n", 20, "--eval-episodes", 1, "--seed", 1, "-params", "learning_starts:8", "n_envs:1"]
        zoo("train", "--env", BREAKOUT, "--conf-file", ROOT / "hyperparams/dqn/conv.yml", *flags)
    assert seen == [(sb3_dtqn.ConvDTQNExtractor, "small", 0.01, True)] * 2
    assert [trial.state.name for trial in optuna.load_study(study_name="s", storage="sqlite:///study.db").trials] == [
        "COMPLETE"
    ] * 2


def test_the_paper_size_outlives_the_tuners_policy_kwargs():
    from rl_zoo3.utils import get_class_by_name

    policy = get_class_by_name("sb3_dtqn.nets.policies.PaperDCQNPolicy")
    model = DQN(policy, sb3_dtqn.make_atari(BREAKOUT), buffer_size=1, policy_kwargs=dict(net_arch=[64, 64]))
    assert model.q_net.features_extractor.size == "paper"
