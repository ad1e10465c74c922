from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_dtqn import DTQN, HistoryWrapper, ResumableCheckpointCallback, load_checkpoint, make_agent
from sb3_dtqn.actions import Choices
from sb3_dtqn.envs.masks import MaskReader, checked_mask
from sb3_dtqn.envs.usable import PadLists
from sb3_dtqn.evaluation.play import own_play, play
from sb3_dtqn.replay.trajectories import n_step_returns
from tests.helpers import Toy, small, update
from tests.learning.test_update import constant


class Strict(gym.Env):
    """Shows its mask, pays most for high actions, and refuses an illegal one. Nothing is legal once it has ended."""

    def __init__(self, n=11, start=0):
        self.observation_space, self.action_space = gym.spaces.Box(0, 1, (n,)), gym.spaces.Discrete(n, start=start)

    def action_masks(self):
        return self.legal

    def deal(self):
        self.legal = self.np_random.random(self.action_space.n) < 0.3
        self.legal[self.np_random.integers(self.action_space.n)] = True
        return np.float32(self.legal)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.deal(), {}

    def step(self, action):
        assert self.legal[action - self.action_space.start], "an illegal action"
        observation, luck = self.deal(), self.np_random.random()
        if luck < 0.05:
            self.legal = np.zeros_like(self.legal)
        return observation, float(action), luck < 0.05, luck > 0.9, {}


def masked(env=None, **settings):
    return small(DTQN, env or Strict(), **{"action_masking": True, "n_steps": 3, **settings})


@pytest.mark.slow
def test_100_000_steps_hold_no_illegal_action():
    settings = dict(learning_starts=5_000, exploration_fraction=0.5, train_freq=8, buffer_size=100_000)
    model = masked(make_vec_env(Strict, 50, seed=0), target_update_interval=500, **settings).learn(100_000)
    columns = model.replay_buffer.store.columns
    assert np.take_along_axis(columns["obs/"], columns["action"], axis=2).sum() == 100_000


@pytest.mark.parametrize(("double_q", "bootstrap"), [(False, 5), (True, 3)])
def test_the_target_ignores_an_illegal_action_with_the_highest_value(double_q, bootstrap):
    model = masked(Strict(3), double_q=double_q, gamma=0.5, n_steps=1, dueling=False, policy_kwargs=dict(net_arch=[]))
    model.q_net.q_net[0].bias.data, model.q_net_target.q_net[0].bias.data = th.tensor([[0.0, 8, 1], [5, 9, 3]])
    infos = [{"action_mask": np.array([True, False, True])}]
    model.replay_buffer.add(*np.zeros((2, 1, 3)), np.array([0]), np.array([1.0]), np.array([False]), infos)
    assert update(model)["td_error"] == 1 + 0.5 * bootstrap


@pytest.mark.parametrize(("choices", "gap"), [([True, False, True], 5 - 3), ([False, False, True], 0)])
def test_the_gap_is_to_the_best_action_that_was_legal(choices, gap):
    model = masked(Strict(3), gap_weight=0.25, n_steps=1, dueling=False, policy_kwargs=dict(net_arch=[]))
    model.q_net.q_net[0].bias.data, model.q_net_target.q_net[0].bias.data = th.tensor([[0.0, 0, 0], [5, 9, 3]])
    masks = np.array([choices]), np.ones((1, 3), bool)
    model.replay_buffer.add(*np.zeros((2, 1, 3)), np.array([2]), np.array([4.0]), np.array([True]), [{}], *masks)
    assert update(model)["td_error"] == 4 - 0.25 * gap


def test_a_window_has_the_choices_of_each_of_its_steps():
    model = masked(HistoryWrapper(Strict(start=2), 3), policy="HistoryPolicy", gap_weight=0.5).learn(100)
    drawn = model.replay_buffer.sample_trajectories(200, 3, None, None, True)
    real = drawn.observations["history_mask"] > 0
    assert np.array_equal(drawn.masks[real], drawn.observations["vector"][real]) and model._n_updates


@pytest.mark.parametrize("vectorised", [False, True])
def test_replay_has_each_successors_mask_also_at_a_time_limit_and_after_a_resume(vectorised):
    def make():
        return make_vec_env(Strict, 2, seed=0) if vectorised else Strict()

    masked(make()).learn(200, ResumableCheckpointCallback(100, "run"))
    model = load_checkpoint("run", DTQN, make()).learn(100, reset_num_timesteps=False)
    drawn = model.replay_buffer.sample_trajectories(2_000, 3)
    legal = drawn.next_masks[np.arange(2_000), drawn.lengths - 1]
    assert ((drawn.lengths < 3) & ~drawn.terminal).sum() > 100
    assert np.array_equal(legal[~drawn.terminal], drawn.next_observations[~drawn.terminal])
    assert np.array_equal(drawn.masks[:, 0], drawn.observations)
    model.save_replay_buffer("buffer")
    model.load_replay_buffer("buffer")
    assert model.replay_buffer.keep_masks


def test_each_step_of_a_window_has_its_own_successors_mask():
    model = masked(HistoryWrapper(Strict(), 4), policy="HistoryPolicy").learn(200)
    drawn = model.replay_buffer.sample_trajectories(200, 3, every_step=True)
    returns = n_step_returns(drawn, 0.9)
    shown = np.concatenate([drawn.observations["vector"], drawn.next_observations["vector"]], axis=1)
    matter = (drawn.observations["history_mask"] > 0) & (returns.dones == 0)
    assert np.array_equal(
        returns.next_masks[matter], np.take_along_axis(shown, returns.next_positions[..., None], 1)[matter]
    )


def test_predict_chooses_the_best_legal_action_and_explores_among_the_legal():
    model = masked(Strict(3, start=-1), dueling=False, policy_kwargs=dict(net_arch=[])).learn(40)
    model.q_net.q_net[0].bias.data = th.tensor([1.0, 9, 2])
    action, _ = model.predict(np.zeros(3), deterministic=True, action_masks=[1, 0, 1])
    assert action.shape == () and action == 1
    model.exploration_rate = 1
    assert set(model.predict(np.zeros((50, 3)), action_masks=np.tile([True, True, False], (50, 1)))[0]) == {-1, 0}


def test_masks_are_read_through_other_wrappers():
    assert masked(VecFrameStack(make_vec_env(Strict, 2), 2)).learn(100).replay_buffer.size() == 52


@pytest.mark.parametrize(
    ("masks", "message"),
    [([0] * 11, "No action is legal"), ([1] * 10, "each of the 11"), (list(range(11)), "True or False")],
)
def test_a_wrong_mask_is_named(masks, message):
    env = Strict()
    env.action_masks = lambda: masks
    with pytest.raises(ValueError, match=message):
        masked(env).learn(10)


def test_what_cannot_be_masked_is_refused():
    with pytest.raises(ValueError, match=r"action_masks\(\)"):
        masked("CartPole-v1").learn(4)
    with pytest.raises(ValueError, match="SequentialReplayBuffer"):
        masked(replay_buffer_class=ReplayBuffer, n_steps=1)
    model = masked()
    model.replay_buffer = constant([0.0, 0.0], [0.0, 0.0], 1).replay_buffer
    with pytest.raises(ValueError, match="holds no masks"):
        update(model)


def test_a_final_mask_that_was_lost_gives_a_warning():
    before, now = np.array([[[True, False]], [[False, True]]])
    with pytest.warns(UserWarning, match="FinalMasks"):
        masks = MaskReader(make_vec_env(Toy)).successors(before, now, [{"TimeLimit.truncated": True}])
    assert masks.tolist() == [[True, False]]


def test_masks_are_used_unasked_and_pointed_out_if_refused():
    env = Toy()
    env.action_masks = lambda: [True, False]
    assert not small(DTQN, env).learn(40).replay_buffer.actions.any()
    with pytest.warns(UserWarning, match="action_masking=False"):
        small(DTQN, env, action_masking=False).learn(1)


def test_a_vector_environment_that_refuses_get_attr_still_trains():
    class Batched(DummyVecEnv):
        def get_attr(self, name, indices=None):
            if name != "render_mode":
                raise NotImplementedError
            return [None]

    assert small(DTQN, Batched([Toy])).learn(24)._n_updates > 0


@pytest.mark.filterwarnings("error:The environment has action_masks")
def test_a_vector_environment_that_answers_none_to_any_name_has_no_masks():
    class Batched(DummyVecEnv):
        def get_attr(self, name, indices=None):
            return [None]

    assert small(DTQN, Batched([Toy])).learn(24)._n_updates > 0


class Elsewhere(gym.Wrapper):
    """Has no ``action_masks()``, and puts the mask in one of the other places that environments use."""

    def __init__(self, place):
        self.strict, self.place = Strict(), place
        super().__init__(Toy(self.strict.observation_space))
        self.action_space = self.strict.action_space
        if place == "observation":
            self.observation_space = gym.spaces.Dict(x=self.observation_space, action_mask=gym.spaces.MultiBinary(11))

    def told(self, observation, *rest, fresh=False):
        mask = self.strict.legal.astype(np.int8)
        if self.place == "observation":
            return dict(x=observation, action_mask=mask), *rest, {}
        if fresh and self.place == "info of steps":
            self.strict.legal[:] = True
            return np.ones_like(observation), {}
        return observation, *rest, {"action_mask": mask}

    def reset(self, seed=None, options=None):
        return self.told(self.strict.reset(seed=seed)[0], fresh=True)

    def step(self, action):
        return self.told(*self.strict.step(action)[:-1])


PLACES = {"method": Strict, **{place: partial(Elsewhere, place) for place in ("info", "observation")}}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.filterwarnings("error:The legal actions", "error:This agent was trained on legal")
def test_masks_are_found_wherever_they_are_and_sb3s_own_evaluations_keep_to_them(place):
    model = make_agent(PLACES[place], seed=0, learning_starts=100)
    model.learn(400, EvalCallback(make_vec_env(PLACES[place], 2), eval_freq=50, verbose=0))
    drawn = model.replay_buffer.sample_trajectories(500, 1)
    shown = drawn.next_observations["x"] if place == "observation" else drawn.next_observations
    assert model.action_masking and np.array_equal(drawn.next_masks[~drawn.terminal, 0], shown[~drawn.terminal])
    model.save("model")
    for deterministic in (True, False):
        assert evaluate_policy(DTQN.load("model"), Monitor(PLACES[place]()), deterministic=deterministic)[0] > 0
    assert play(make_vec_env(PLACES[place], 3), own_play(model), 9, epsilon=0.5).mean > 0


def test_a_mask_that_is_missing_at_reset_is_asked_for():
    with pytest.raises(ValueError, match="reset"):
        make_agent(partial(Elsewhere, "info of steps")).learn(8)


def test_predict_says_so_when_it_has_learned_nothing_of_what_is_legal():
    with pytest.warns(UserWarning, match="may choose an illegal one"):
        masked().predict(np.zeros(11))


def test_predict_refuses_to_guess_where_observations_do_not_tell_what_is_legal():
    model = make_agent(lambda: gym.wrappers.TransformObservation(Strict(), np.zeros_like, None), seed=0).learn(1_000)
    with pytest.raises(ValueError, match="Pass action_masks"):
        model.predict(np.zeros(11))


@pytest.mark.slow
def test_taxi_is_played_well_in_the_usual_loop_without_masks():
    make_agent("Taxi-v4", seed=1, device="cpu").learn(40_000).save("model")
    model, env, total = DTQN.load("model", device="cpu"), gym.make("Taxi-v4"), 0
    for seed in range(50):
        (observation, _), ends = env.reset(seed=seed), []
        while not any(ends):
            observation, reward, *ends, _ = env.step(model.predict(observation, deterministic=True)[0])
            total += reward
    assert total / 50 > 7


def test_a_stock_algorithm_is_said_to_ignore_masks():
    Path("plain.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 9}")
    with pytest.warns(UserWarning, match="has action masks, which ppo ignores"):
        make_agent("Taxi-v4", "plain.yml", algo="ppo")


@pytest.mark.parametrize("wrap", [partial(HistoryWrapper, context_length=2), PadLists])
def test_a_mask_in_the_observation_outlives_our_wrappers(wrap):
    policy = "AutoPolicy" if wrap is PadLists else "HistoryPolicy"
    assert small(DTQN, wrap(Elsewhere("observation")), policy).learn(60).action_masking


@pytest.mark.parametrize("place", ["info", "observation"])
def test_training_goes_on_legally_after_an_evaluation_in_its_environment(place):
    model = small(DTQN, Elsewhere(place), "AutoPolicy").learn(24)
    for _ in range(5):
        evaluate_policy(model, model.get_env(), n_eval_episodes=1)
        model.learn(8, reset_num_timesteps=False)
    assert model.num_timesteps == 64


def test_a_mask_is_read_from_beneath_vec_normalize():
    env = Elsewhere("observation")
    env.observation_space["action_mask"] = gym.spaces.Box(0, 1, (11,))
    model = small(DTQN, VecNormalize(DummyVecEnv([lambda: Monitor(env)])), "AutoPolicy").learn(100)
    assert model.action_masking and evaluate_policy(model, model.get_env())[0] > 0


def test_masks_may_be_an_attribute_or_have_a_row_for_each_choice():
    env = Toy()
    env.action_space, env.action_masks = gym.spaces.MultiDiscrete([3, 3]), np.eye(3)[1:]
    assert (small(DTQN, gym.wrappers.TimeLimit(env, 3)).learn(40).replay_buffer.actions[:40] == [1, 2]).all()


def test_another_buffer_trains_without_masks_and_says_so():
    with pytest.warns(UserWarning, match="another class of replay buffer"):
        small(DTQN, "Taxi-v4", replay_buffer_class=ReplayBuffer, n_steps=1).learn(24)


def test_a_logged_step_trails_only_actions_that_are_known_to_have_been_legal():
    buffer = masked(Strict(3)).replay_buffer
    for action, done in [(0, False), (2, True), (1, False)]:
        buffer.add(np.zeros(3), np.zeros(3), action, 0.0, done, [{"action_mask": np.array([0.0, 1, 1])}])
    assert np.unpackbits(buffer.store.columns["masks"][:3, 0], axis=1, count=3).tolist() == [
        [1, 0, 0],
        [0, 1, 1],
        [0, 1, 0],
    ]


def test_masks_in_a_log_are_used_unasked():
    model = small(DTQN, Elsewhere("info"), "AutoPolicy")
    model.replay_buffer.add(np.zeros(11), np.zeros(11), 0, 1.0, False, [{"action_mask": np.arange(11) < 3}])
    model.train(1)
    assert model.action_masking and model.replay_buffer.sample_trajectories(1, 1).next_masks.sum() == 3


def test_predict_refuses_to_guess_while_it_knows_only_the_states_that_it_has_seen():
    with pytest.raises(ValueError, match="Pass action_masks"):
        make_agent("Taxi-v4", seed=0, device="cpu").learn(3_000).predict(1)


@pytest.mark.parametrize(("nested", "expected"), [(gym.spaces.Tuple, []), (gym.spaces.OneOf, [1, 1])])
def test_a_part_of_a_mask_may_be_none_as_in_gymnasium(nested, expected):
    space, mask = nested([gym.spaces.Discrete(2), gym.spaces.Discrete(3)]), (np.int8([0, 1]), None)
    assert space.sample(mask) in space and checked_mask(mask, Choices(space)).tolist() == [*expected, 0, 1, 1, 1, 1]
