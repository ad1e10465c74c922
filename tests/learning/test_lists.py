"""Lists of things, actions that pick one, several choices at once, and logged steps, all with no settings."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

from examples.knapsack import Knapsack
from sb3_dtqn import DTQN, AutoPolicy, HistoryWrapper, PadLists, load_agent, make_agent, usable_observations
from sb3_dtqn.actions import Choices
from sb3_dtqn.agents.save import save_agent
from sb3_dtqn.nets.choices import ChoiceNetwork
from sb3_dtqn.viewing.attention import AttentionMap
from tests.helpers import Toy, cli, images, small, update

ITEM = spaces.Box(-1, 1, (3,))
LISTS = {
    "tuples": spaces.Sequence(ITEM),
    "stacked": spaces.Sequence(ITEM, stack=True),
    "codes": spaces.Sequence(spaces.Discrete(4, start=1), stack=True),
    "records": spaces.Sequence(spaces.Dict(kind=spaces.Discrete(3), at=ITEM)),
    "stacked records": spaces.Sequence(spaces.Dict(kind=spaces.Discrete(3), at=ITEM), stack=True),
    "nested": spaces.Dict(me=ITEM, others=spaces.Tuple([spaces.Sequence(ITEM), spaces.Sequence(ITEM)])),
}


def toy(space, actions):
    env = Toy(space)
    env.action_space = actions
    return env


def agent(space, n_actions=6, picks=None, **network):
    policy_kwargs = dict(picks=picks, features_extractor_kwargs=network)
    env = toy(space, spaces.Discrete(n_actions))
    return small(
        DTQN, env, "AutoPolicy", policy_kwargs=policy_kwargs, learning_rate=0.01, loss="huber", train_freq=4
    ).learn(60)


def values(model, observation):
    return model.q_net(model.policy.obs_to_tensor(observation)[0]).detach().numpy()


def items(n, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (n, 3)).astype(np.float32)


@pytest.mark.parametrize("name", LISTS)
def test_any_list_trains_and_predict_takes_it_as_the_environment_gives_it(name):
    model, (raw, padded) = (
        agent(LISTS[name]),
        (wrap(Toy(LISTS[name])) for wrap in (lambda env: env, usable_observations)),
    )
    for seed in range(12):
        own, table = raw.reset(seed=seed)[0], padded.reset(seed=seed)[0]
        assert table in padded.observation_space and np.array_equal(values(model, own), values(model, table))
        assert model.predict(own, deterministic=True)[0] == values(model, table).argmax()


@pytest.mark.parametrize("network", [{}, dict(position=(0, 1)), dict(depth=2, position=[2]), dict(depth=0)], ids=str)
def test_padding_and_the_other_lists_of_a_batch_change_no_value(network):
    model = agent(LISTS["stacked"], **network)
    lists = [items(n, n) for n in (0, 1, 5, 256)]
    together = values(model, np.stack([model.observation_space.pad(each) for each in lists]))
    assert np.isfinite(together).all() and len(np.unique(together[:, 0])) == 4
    np.testing.assert_allclose(together, np.concatenate([values(model, each) for each in lists]), atol=1e-4)
    assert not np.allclose(values(model, np.zeros((1, 3))), together[0])  # an item of zeros is still an item


def test_a_list_past_the_limit_names_the_wrapper_that_raises_it():
    with pytest.raises(ValueError, match=r"257 items, and the limit is 256.*PadLists"):
        agent(LISTS["stacked"]).predict(items(257))
    model = small(DTQN, PadLists(Toy(LISTS["stacked"]), max_length=300), "AutoPolicy")
    assert model.predict(items(257))[0] in (0, 1)
    with pytest.raises(ValueError, match="must hold items of"):
        model.predict(np.zeros((4, 2)))


@pytest.mark.parametrize("space", [LISTS["stacked"], spaces.Box(-9, 9, (5, 3))], ids=["list", "table"])
@pytest.mark.parametrize("position", [(), (0, 1)])
def test_shuffling_the_rows_shuffles_their_values_and_leaves_those_of_other_actions(space, position):
    model = agent(space, 7, picks=dict(first=1, extra=1), ordered=False, position=position)
    order = np.array([3, 0, 4, 2, 1])
    (before,), (after,) = values(model, items(5)), values(model, items(5)[order])
    np.testing.assert_allclose(after, before[[0, *(1 + order), 6]], atol=1e-5)
    assert len(np.unique(before.round(5))) == 7


def test_a_cells_value_comes_from_its_own_token():
    model = small(
        DTQN,
        toy(spaces.Box(-9, 9, (6, 7, 1)), spaces.Discrete(43)),
        "AutoPolicy",
        policy_kwargs=dict(features_extractor_kwargs=dict(depth=0)),
    )
    model.q_net.q_net[-1].weight.data.zero_()  # which leaves out the read-out
    board = np.zeros((6, 7, 1), np.float32)
    before, board[2, 5] = values(model, board), 1
    moved = values(model, board) - before
    changed = np.flatnonzero(np.abs(moved - moved[0, -1]) > 1e-6)  # their mean is V, so all move a little
    assert changed.tolist() == [7 * row + column for row in (1, 2, 3) for column in (4, 5, 6)]


@pytest.mark.parametrize(
    ("space", "n_actions", "guess"),
    [
        (spaces.Box(-9, 9, (8, 2)), 8, "a row."),
        (spaces.Box(-9, 9, (8, 2)), 9, "a row."),
        (spaces.Box(0, 500, (8, 2), int), 8, "a row."),
        (spaces.Box(-1, 1, (3, 3), int), 9, "a cell."),
        (spaces.Dict(jobs=LISTS["tuples"], clock=ITEM), 30, "a row of 'jobs'."),
        (spaces.Box(-9, 9, (8, 2)), 4, None),
        (spaces.Box(-1, 1, (6, 7), int), 7, None),
        (LISTS["nested"], 5, "a row of 'others/0' or row of 'others/1'."),
    ],
)
def test_it_says_when_it_guesses_that_actions_pick_and_can_be_refused(space, n_actions, guess, capsys):
    assert isinstance(agent(space, n_actions).q_net, ChoiceNetwork) == bool(guess)
    assert (f"whether an action picks {guess}" in capsys.readouterr().out) == bool(guess)
    assert not isinstance(agent(space, n_actions, picks=False).q_net, ChoiceNetwork)


@pytest.mark.parametrize(
    ("space", "picks", "message"),
    [
        (ITEM, True, "picks needs the extractor for rows"),
        (spaces.Box(-9, 9, (8, 2)), True, "has too few"),
        (LISTS["nested"], True, "must name the key"),
        (LISTS["nested"], "other", "picks must be one of 'me', 'others/0'"),
        (LISTS["tuples"], dict(frist=1), "Did you mean first"),
    ],
)
def test_picks_that_cannot_be_are_named(space, picks, message):
    with pytest.raises(ValueError, match=message):
        agent(space, picks=picks)


@pytest.mark.slow
def test_what_is_learned_on_short_lists_serves_on_longer_ones_with_more_actions():
    make_agent(lambda: Knapsack(6, 10), seed=0).learn(3_000).save("model")
    longer = DTQN.load("model", Knapsack(30, 30))
    assert evaluate_policy(longer, longer.get_env(), n_eval_episodes=50)[0] > 5  # random play packs about 2.7
    assert longer.learn(8, reset_num_timesteps=False).action_space.n == 30


def test_stock_ppo_reads_a_list():
    env = usable_observations(Toy(LISTS["tuples"]))
    model = PPO("MlpPolicy", env, n_steps=16, batch_size=16, policy_kwargs=AutoPolicy.choose(env.observation_space))
    assert model.learn(16).policy.features_extractor.tokenizers[0].embed.running_count > 0


class Switches(gym.Env):
    """Pays for each choice that matches what it shows, and refuses an illegal one."""

    def __init__(self, actions):
        self.observation_space, self.action_space, self.choices = deepcopy(actions), actions, Choices(actions)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.legal = self.np_random.random(self.choices.n_columns) < 0.8
        self.wanted = self.choices.draw(np.ones((1, len(self.legal)), bool), self.np_random)[0]
        self.legal[self.choices.columns(self.wanted)] = True
        return self.wanted, {"action_mask": tuple(np.split(self.legal, self.choices.options[1:, 0]))}

    def step(self, action):
        assert self.legal[self.choices.columns(action)].all()
        return self.wanted, float(np.mean(action == self.wanted)), True, False, {}


SEVERAL = [spaces.MultiDiscrete([3, 5, 2], start=[0, -2, 1]), spaces.MultiBinary(6)]


@pytest.mark.parametrize("actions", SEVERAL, ids=str)
@pytest.mark.slow
def test_several_choices_at_once_are_learned(actions):
    model = make_agent(lambda: Switches(actions), seed=0).learn(2_400)
    assert evaluate_policy(model, model.get_env(), n_eval_episodes=50)[0] > 0.97


def test_the_network_grows_with_the_sum_of_the_choices():
    model = small(DTQN, toy(ITEM, spaces.MultiDiscrete([10] * 30))).learn(40)
    assert model.q_net(th.zeros(1, 3)).shape == (1, 300) and model.predict(np.zeros(3))[0] in model.action_space
    assert small(DTQN, HistoryWrapper(toy(ITEM, SEVERAL[0]), 3), "HistoryPolicy").learn(40)._n_updates == 5


@pytest.mark.parametrize(("gap_weight", "errors"), [(0, [(8 + 4) - 0, (8 + 2) - 0]), (0.5, [8 + 2 - 1, 8 + 1 - 2])])
def test_each_choices_target_by_hand(gap_weight, errors):
    # The best options are worth 5 and 9, so a target is 1 + 7. Those that were taken trail them by 2 and by 4.
    settings = dict(gamma=1, n_steps=1, dueling=False, gap_weight=gap_weight, policy_kwargs=dict(net_arch=[]))
    model = small(DTQN, toy(ITEM, spaces.MultiDiscrete([2, 3])), **settings)
    model.q_net.q_net[0].bias.data, model.q_net_target.q_net[0].bias.data = th.tensor([[0.0] * 5, [5, 3, 9, 0, 5]])
    model.replay_buffer.add(*np.zeros((2, 1, 3)), np.array([[1, 2]]), np.array([1.0]), np.array([False]), [{}])
    assert update(model)["td_error"] == np.mean(errors)


@pytest.mark.parametrize(
    "make", [lambda **_: Knapsack(4, 6), lambda **_: Switches(SEVERAL[0])], ids=["list", "choices"]
)
@pytest.mark.slow
def test_the_command_trains_resumes_scores_and_exports_it(make, monkeypatch, capsys):
    monkeypatch.setitem(
        gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", make, disable_env_checker=True)
    )
    run = "logs/dtqn/Mine-v0_1"
    cli("train", "--env", "Mine-v0", "-n", 240, "--eval-freq", 100, "--no-progress")
    cli("train", "--resume", run, "-n", 280, "--no-progress")
    cli("eval", run, "--eval-episodes", 3, "--held-episodes", 1)
    assert "random" in capsys.readouterr().out
    cli("enjoy", run, "-n", 20, "--no-render")
    for name in ("agent.safetensors", "agent.onnx"):
        cli("export", run, "-o", name)
    model, shared = DTQN.load(f"{run}/Mine-v0.zip"), load_agent("agent.safetensors")
    seen = shared.get_env().reset()
    inputs = seen if isinstance(seen, dict) else {"observations": seen, "legal_actions": np.ones((1, 10), bool)}
    (exported,) = onnxruntime.InferenceSession("agent.onnx").run(None, inputs)
    for other in (values(shared, seen), exported):
        np.testing.assert_allclose(other, values(model, seen), atol=1e-4)


class Corridor(gym.Env):
    """Pays 1,000 at the right end, so the way there is learned only through the target network."""

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place = max(self.place + 2 * int(action) - 1, 0)
        return self.place, 1000.0 * (self.place == 4), self.place == 4, False, {}


def test_logged_steps_are_trained_on():
    model, env = make_agent(Corridor(), seed=0, gamma=0.5, n_steps=1, target_update_interval=20), Corridor()
    observation, _ = env.reset()
    for action in np.random.default_rng(0).integers(2, size=500):
        following, reward, ended, _, info = env.step(action)
        model.replay_buffer.add(observation, following, action, reward, ended, [info])
        observation = env.reset()[0] if ended else following
    model.train(400)
    assert model._n_updates == 400 and model.reward_scale == 1000
    assert values(model, np.arange(4))[:, 1] == pytest.approx([1 / 8, 1 / 4, 1 / 2, 1], abs=0.05)


@pytest.mark.parametrize("position", [(), (0, 1)])
def test_the_attention_on_a_list_has_a_weight_for_each_item(position):
    model = agent(LISTS["stacked"], position=position)
    attention = AttentionMap(model.q_net.features_extractor)
    model.predict(items(4), deterministic=True)
    (weights,) = attention.by_key.values()
    assert weights.shape == (4,) and weights.sum() == pytest.approx(1) and attention.picture().ndim == 3


@pytest.mark.parametrize("space", [images(20, 20, 3), LISTS["nested"]], ids=["channels last", "lists"])
def test_a_logged_observation_is_stored_as_predict_would_see_it(space):
    model, seen = make_agent(Toy(space), device="cpu"), space.sample()
    model.replay_buffer.add(seen, seen, 0, 1.0, True, [{}])
    th.testing.assert_close(model.replay_buffer.sample(1).observations, model.policy.obs_to_tensor(seen)[0])


def test_only_an_agent_that_picks_from_a_list_takes_other_actions():
    agent(LISTS["stacked"]).save("list")
    longer = DTQN.load("list", toy(LISTS["stacked"], spaces.Discrete(300)))
    assert values(longer, items(300)).shape == (1, 300)
    agent(table := spaces.Box(-9, 9, (6, 2))).save("table")
    with pytest.raises(ValueError, match="Action spaces do not match"):
        DTQN.load("table", toy(table, spaces.Discrete(9)))


def test_a_model_that_never_saw_a_dicts_list_goes_on_without_it():
    small(DTQN, Toy(spaces.Dict(me=ITEM)), "AutoPolicy").learn(24).save("model")
    model = DTQN.load("model", Toy(spaces.Dict(me=ITEM, others=LISTS["tuples"]))).learn(24)
    save_agent(model, "agent.safetensors")
    assert list(
        load_agent("agent.safetensors", env=Toy(spaces.Dict(me=ITEM, others=LISTS["tuples"]))).get_env().reset()
    ) == ["me"]
