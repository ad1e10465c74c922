import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dtqn import DTQN, HistoryWrapper, ResumableCheckpointCallback, load_checkpoint
from tests.helpers import SPACES, Counter, Toy, small, update
from tests.learning.naive import OPTIONS, PLAIN, assert_update_is_the_naive_one, trained
from tests.released.write_94120ff import Ball


class CueRecall(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.steps += 1
        return 2, float(self.steps == 4 and action == self.cue), self.steps == 4, False, {}


def windowed(make=Toy, n_envs=1, context_length=4):
    return make_vec_env(make, n_envs, wrapper_class=HistoryWrapper, wrapper_kwargs=dict(context_length=context_length))


def with_history(env=None, **kwargs):
    return small(DTQN, env or windowed(), "HistoryPolicy", **kwargs)


@pytest.mark.parametrize(("context_length", "learns"), [(4, True), (1, False)])
@pytest.mark.slow
def test_recalls_a_cue_only_if_the_window_holds_it(context_length, learns):
    env = windowed(CueRecall, 8, context_length)
    # Random play throughout, or the agent could learn to pass the cue on through its previous action.
    settings = dict(learning_rate=2e-3, batch_size=16, train_freq=1, exploration_final_eps=1.0, buffer_size=2000)
    score, _ = evaluate_policy(with_history(env, **settings).learn(1000), env, 200)
    assert score == 1 if learns else score < 0.65


def test_the_loss_is_the_mean_over_valid_steps():
    settings = dict(n_steps=1, gamma=0.0, learning_rate=0.0, loss="mse", prioritized_replay=True, priority_alpha=1)
    model = with_history(windowed(lambda: Counter(2)), **settings).learn(4)
    for parameter in model.q_net.q_net.parameters():
        parameter.data.zero_()
    model.priority_beta, model._current_progress_remaining = 0, 1  # so that every sample has the same weight
    model.replay_buffer.set_priorities(np.arange(4), np.full(4, 40.0))
    losses = {update(model, batch_size=1)["loss"] for _ in range(40)}
    # The two episodes pay 20, 30 and 50, 60.
    assert model.replay_buffer.priorities.values.flatten()[:4] == pytest.approx([20, 25, 50, 55])
    assert losses == {400, 650, 2500, 3050}


def test_an_earlier_episode_changes_no_value():
    model, values = with_history().learn(40), []
    for earlier_steps in (0, 3):
        env = HistoryWrapper(Toy(), 4)
        env.reset(seed=9)
        for _ in range(earlier_steps):
            env.step(1)
        env.reset(seed=0)
        values.append(model.q_net(model.policy.obs_to_tensor(env.step(0)[0])[0]))
    assert th.equal(*values)


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_any_observation_trains_saves_and_loads(space, tmp_path):
    model = with_history(windowed(lambda: Toy(space), n_envs=2)).learn(32)
    model.save(tmp_path / "model")
    loaded = DTQN.load(tmp_path / "model", env=model.env, device="cpu")
    window = HistoryWrapper(Toy(space), 4).reset()[0]
    assert loaded.predict(window, deterministic=True)[0].shape == ()
    tensors = model.policy.obs_to_tensor(window)[0]
    assert model._n_updates == 2 and th.equal(loaded.q_net(tensors), model.q_net(tensors))


@pytest.mark.parametrize("option", [{}, *OPTIONS], ids=str)
def test_each_option_reaches_the_update(option):
    model = trained(with_history(windowed(lambda: Ball("place")), **{**PLAIN, **option}))
    assert_update_is_the_naive_one(model, every_step=True)


def test_bf16_comes_close():
    model = trained(with_history(windowed(lambda: Ball("place")), **PLAIN, bf16=True))
    assert_update_is_the_naive_one(model, every_step=True, tolerance=0.05)


def test_inputs_are_scaled_once_and_alike_in_both_networks():
    model = with_history(windowed(lambda: Counter(5), 8), learning_starts=0).learn(320)
    scale = model.q_net.features_extractor.tokenizers[0].running_var.clone()
    assert (
        scale[-2] > 100 and model.q_net.features_extractor.tokenizers[0].calibrated
    )  # the first update's 4 steps vary far less
    assert th.equal(scale, model.q_net_target.features_extractor.tokenizers[0].running_var)
    fresh = with_history(model.env)
    fresh.set_parameters(model.get_parameters())
    assert th.equal(fresh.learn(40).q_net.features_extractor.tokenizers[0].running_var, scale)


def test_a_policy_and_observations_that_do_not_match_are_named():
    with pytest.raises(ValueError, match='use "HistoryPolicy"'):
        small(DTQN, windowed())
    with pytest.raises(ValueError, match="under HistoryWrapper"):
        with_history().predict(Toy().reset()[0])


def test_resumes(tmp_path):
    model = with_history(prioritized_replay=True, buffer_size=30)
    model.learn(100, ResumableCheckpointCallback(40, tmp_path))
    resumed = load_checkpoint(tmp_path, DTQN, windowed())
    assert (resumed.replay_buffer.store.rows == model.replay_buffer.store.rows).all()
    assert resumed.learn(20, reset_num_timesteps=False)._n_updates == 25


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: "CartPole-v1", {}, r"env = sb3_dtqn.HistoryWrapper\(env, context_length=16\)"),
        (lambda: Toy(SPACES["tuple"]), {}, "HistoryWrapper"),
        (windowed, dict(random_shift=2), "random_shift .* HistoryPolicy"),
        (windowed, dict(replay_buffer_class=DictReplayBuffer, n_steps=1), "leave replay_buffer_class out"),
        (lambda: VecNormalize(windowed()), {}, "norm_obs=False"),
        (windowed, dict(policy_kwargs=dict(features_extractor_kwargs=dict(readout="mean"))), "no setting readout"),
    ],
)
def test_bad_input_is_named(make, settings, message):
    with pytest.raises(ValueError, match=message):
        with_history(make(), **settings)
