import zipfile

import numpy as np
import pytest
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F

from sb3_dtqn import DTQN, DTQNCallback, LossSwitchCallback, ResumableCheckpointCallback, load_checkpoint
from sb3_dtqn.learning.learner import Learner
from tests.helpers import Toy, small, switch_of, weights

EAGER = dict(window=10, cooldown=0, flat_tolerance=100, spike_ratio=np.inf)  # goes to MSE after ten updates


class MSEDQN(DQN):
    def train(self, gradient_steps, batch_size=100):
        for _ in range(gradient_steps):
            batch = self.replay_buffer.sample(batch_size)
            with th.no_grad():
                best = self.q_net_target(batch.next_observations).max(dim=1, keepdim=True).values
            q = self.q_net(batch.observations).gather(1, batch.actions)
            self.policy.optimizer.zero_grad()
            F.mse_loss(q, batch.rewards + (1 - batch.dones) * self.gamma * best).backward()
            th.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            self.policy.optimizer.step()
            self._n_updates += 1


@pytest.mark.parametrize(("loss", "twin", "other"), [("huber", DQN, MSEDQN), ("mse", MSEDQN, DQN)])
def test_the_same_weights_as_a_plain_twin(loss, twin, other):
    ours = weights(small(gradient_steps=2).learn(300, LossSwitchCallback(loss)))
    assert th.equal(ours, weights(small(twin, gradient_steps=2).learn(300)))
    assert not th.equal(ours, weights(small(other, gradient_steps=2).learn(300)))


@pytest.mark.parametrize(("loss", "expected"), [("huber", 2.5), ("mse", 9)])
def test_a_td_error_of_three(loss, expected):
    model = small(env=Toy(length=1, reward=3.0), learning_rate=0.0)
    for parameter in model.q_net.parameters():
        parameter.data.zero_()
    assert model.learn(24, LossSwitchCallback(loss), log_interval=None).logger.name_to_value["train/loss"] == expected


def test_a_switch_changes_the_weights_and_is_logged(tmp_path, capsys):
    model = small(tensorboard_log=str(tmp_path), verbose=1).learn(200, DTQNCallback(**EAGER), log_interval=1)
    unswitched = small().learn(200, DTQNCallback())
    assert unswitched.loss_switches == [] and not th.equal(weights(model), weights(unswitched))
    assert [(switch["step"], switch["loss"]) for switch in model.loss_switches] == [(60, "mse")]
    assert "Switched to mse at step 60: the loss is flat" in capsys.readouterr().out
    events = EventAccumulator(str(tmp_path / "DQN_1")).Reload()
    assert {"rollout/ep_rew_mean", "rollout/exploration_rate", "train/loss"} <= set(events.Tags()["scalars"])
    assert {event.value for event in events.Scalars("train/loss_is_mse")} == {0, 1}
    assert events.Tags()["tensors"] == ["train/loss_switch/text_summary"]


def test_a_model_saved_in_mid_training_is_a_plain_dqn(tmp_path):
    class Save(BaseCallback):
        def _on_step(self):
            if self.num_timesteps == 90:
                self.model.save(tmp_path / "model")
                # Another model is unaffected meanwhile.
                assert type(small()).train is DQN.train
            return True

    model = small().learn(100, [DTQNCallback(**EAGER), Save()])
    assert type(model) is DQN
    assert len(zipfile.ZipFile(tmp_path / "model.zip").read("data")) < 20_000  # no second model inside

    plain = DQN.load(tmp_path / "model", env=model.env)
    before = weights(plain)
    assert not th.equal(weights(plain.learn(40)), before)

    resumed = DQN.load(tmp_path / "model", env=model.env)
    updates = switch_of(resumed).updates
    resumed.learn(4, DTQNCallback(**EAGER), reset_num_timesteps=False)
    assert (switch_of(resumed).loss, switch_of(resumed).updates) == ("mse", updates + 1)


@pytest.mark.parametrize("algorithm", [DQN, DTQN])
def test_losses_that_are_read_late_as_on_a_gpu_all_arrive(algorithm, monkeypatch):
    def learn(env):
        return (
            small(DTQN, env, loss="auto").learn(40) if algorithm is DTQN else small(env=env).learn(40, DTQNCallback())
        )

    monkeypatch.setattr(Learner, "read_interval", 16)
    model = learn(Toy())
    assert (type(model), switch_of(model).updates) == (algorithm, 5)
    with pytest.raises(ValueError, match="not finite"):
        learn(Toy(reward=np.inf))


def test_a_checkpoint_waits_for_losses_that_are_read_late(monkeypatch):
    monkeypatch.setattr(Learner, "read_interval", 16)
    small(DTQN, Toy(), loss="auto").learn(40, ResumableCheckpointCallback(40, "good"))
    assert switch_of(load_checkpoint("good", DTQN, Toy())).updates == 5

    callback = ResumableCheckpointCallback(40, "bad")
    with pytest.raises(ValueError, match="not finite"):
        small(DTQN, Toy(reward=np.inf)).learn(40, callback)
    assert not callback.folder.steps()  # or a resume would call the run finished


def test_a_users_subclass_is_kept():
    class Counting(DQN):
        calls = 0

        def train(self, gradient_steps, batch_size=100):
            self.calls += 1
            super().train(gradient_steps, batch_size)

    model = small(Counting).learn(100, LossSwitchCallback("mse"))
    assert (type(model), model.calls) == (Counting, 20)
    assert th.equal(weights(model), weights(small(MSEDQN).learn(100)))


@pytest.mark.parametrize("algorithm", [DQN, DTQN])
def test_a_huge_reward_under_mse_falls_back_to_huber(algorithm):
    model = small(algorithm, Toy(reward=1e30)).learn(60, LossSwitchCallback("mse"))
    assert model.loss_switches[0]["reason"] == "the loss is not finite"
    assert weights(model).isfinite().all()


@pytest.mark.parametrize("algorithm", [DQN, DTQN])
@pytest.mark.parametrize("loss", ["huber", "mse"])
def test_a_nan_reward_raises_and_leaves_the_weights_finite(algorithm, loss):
    model = small(algorithm, Toy(reward=np.nan))
    with pytest.raises(ValueError, match="not finite"):
        model.learn(60, LossSwitchCallback(loss))
    assert weights(model).isfinite().all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: small(QRDQN), "QRDQN doesn't use"),
        (lambda: PPO("MlpPolicy", "CartPole-v1"), "PPO doesn't use"),
        (lambda: small(MSEDQN), "computes its own loss"),
        (lambda: small(DTQN, loss="hl_gauss", value_range=(0, 1)), "leave it out"),
    ],
)
def test_models_with_another_loss_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make().learn(100, LossSwitchCallback())
