from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dtqn import DTQN, load_agent, make_agent, save_agent
from sb3_dtqn.learning.annealing import horizon_at, reset_network
from sb3_dtqn.learning.settings import DTQNSettings
from tests.helpers import BREAKOUT, Toy, cli, small, weights
from tests.learning.test_soundness import TwoStates


@pytest.fixture
def resets():
    with patch("sb3_dtqn.learning.dtqn.reset_network") as reset:
        yield reset


def annealed():
    return small(DTQN, Toy(spaces.Box(-1, 1, (2,))), annealing_cycles=3, buffer_size=1000)


class StopAt(BaseCallback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def _on_step(self):
        return self.num_timesteps < self.step


@pytest.mark.parametrize(
    ("cycles", "done", "expected"),
    [
        (0, 0.0, (5, 0.99, 0.1, 0.7)),
        (1, 0.0, (15, 0.97, None, 0)),
        (1, 0.275, (9, 1 - 0.01 * 3**0.5, None, 0)),
        (1, 0.56, (5, 0.99, 0.4, 0)),
        (3, 0.2, (5, 0.99, None, 0)),
        (3, 0.225, (15, 0.97, None, 0)),
        (3, 0.45, (15, 0.97, None, 0)),
        (3, 0.76, (5, 0.99, 0.4, 0)),
        (3, 1.0, (5, 0.99, 0.4, 0)),
    ],
)
def test_the_horizon_over_a_run(cycles, done, expected):
    settings = DTQNSettings(n_steps=5, gamma=0.99, gap_weight=0.3, annealing_cycles=cycles)
    assert horizon_at(settings, done, usual_error=0.1) == pytest.approx(expected)


def test_an_averaged_target_follows_at_each_step_and_acts():
    settings = dict(averaged_target=True, target_update_interval=8, learning_rate=0)
    model = small(DTQN, Toy(spaces.Box(-1, 1, (2,))), **settings)
    online, target = weights(model), [p.data.zero_() for p in model.q_net_target.parameters()]
    model.learn(4)
    th.testing.assert_close(th.cat([p.flatten() for p in target]), (1 - 0.75**4) * online)
    model.actor.act(seen := np.ones((1, 2), np.float32), None, 0, warming_up=False)
    np.testing.assert_allclose(model.actor.values, model.q_net_target(th.from_numpy(seen)).detach())


@pytest.mark.parametrize(("cycles", "steps", "decay"), [(3, 490_000, 0.4), (3, 10**6, 0.025), (0, 10**6, 0.4)])
def test_weight_decay_fades_with_an_agents_steps_and_not_with_its_saves(tmp_path, cycles, steps, decay):
    optimizer = dict(optimizer_kwargs=dict(weight_decay=0.4))
    model = small(DTQN, Toy(spaces.Box(-1, 1, (2,))), annealing_cycles=cycles, policy_kwargs=optimizer)
    model.progress.earlier_steps = steps
    model.learn(100).save(tmp_path / "model")
    loaded = DTQN.load(tmp_path / "model", model.get_env()).learn(100)
    for agent in (model, loaded):
        assert agent.policy.optimizer.param_groups[0]["weight_decay"] == pytest.approx(decay, rel=0.01)


def test_a_reset_replaces_the_last_layers_and_halves_the_others():
    model = make_agent(BREAKOUT, n_envs=1, seed=0, device="cpu")
    for parameter in model.policy.parameters():
        parameter.data[:] = 100
    reset_network(model.policy)
    for network in (model.q_net, model.q_net_target):
        extractor = network.features_extractor
        layers = extractor.tokenizers[0].embed, extractor.dense[0], network.q_net[0]
        assert [layer.weight.mean().round().item() for layer in layers] == [50, 0, 0]


def test_a_new_agent_is_reset_between_cycles_even_if_its_run_is_interrupted(resets):
    model = annealed().learn(200, StopAt(60))
    assert resets.call_count == 1
    model.save("model"), model.save_replay_buffer("replay")
    model = DTQN.load("model", model.get_env())
    model.load_replay_buffer("replay")
    model.learn(140, reset_num_timesteps=False)
    assert resets.call_count == 2


@pytest.mark.parametrize("way", ["another call", "restarted", "without replay", "from its file", "offline"])
def test_an_agent_that_has_learned_is_never_reset(resets, way):
    model = annealed().learn(200, StopAt(32))
    if way == "restarted":
        model.restart_schedules()
    elif way == "without replay":
        model.save("model")
        model = DTQN.load("model", model.get_env())
    elif way == "from its file":
        save_agent(model, "agent.safetensors")
        model = load_agent("agent.safetensors", env=Toy(spaces.Box(-1, 1, (2,))))
    updates = model._n_updates
    model.train(20) if way == "offline" else model.learn(168, reset_num_timesteps=way != "without replay")
    assert model._n_updates > updates and not resets.called


def test_fine_tuning_in_another_game_keeps_the_body(resets):
    save_agent(make_agent(BREAKOUT, n_envs=1, device="cpu"), "agent.safetensors")
    flags = ["-n", 24, "--eval-freq", -1, "--no-progress", "-params", "n_envs:1", "learning_starts:2", "batch_size:2"]
    cli("train", "--env", "PongNoFrameskip-v4", "-i", "agent.safetensors", *flags, "warm_up_rewards:0")
    assert DTQN.load(next(Path("logs").glob("*/*/Pong*.zip")))._n_updates and not resets.called


def test_it_ends_with_the_best_policy_though_it_explored_throughout():
    settings = dict(annealing_cycles=3, exploration_final_eps=1.0)  # plain sums would prefer to take 0.5 and end
    model = make_agent(TwoStates, seed=0, device="cpu", **settings).learn(4_000)
    assert model.predict(np.arange(2), deterministic=True)[0].tolist() == [1, 1]
    assert (model.q_net(th.arange(2))[0, 1] * model.reward_scale).item() == pytest.approx(0.99, abs=0.1)
