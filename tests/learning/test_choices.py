"""Several picks at once, actions for each item, graphs and long lists."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces

from benchmarks.structures import DominatingSet, IndependentSet, Scheduling, Units, WeightedCut
from sb3_dtqn import DTQN, PadLists, export_onnx, load_agent, make_agent, save_agent, usable_observations
from sb3_dtqn.actions import Choices
from sb3_dtqn.learning import host
from sb3_dtqn.spaces import ListSpace
from tests.helpers import Toy, cli, small, update
from tests.learning.test_lists import ITEM, items, toy, values

LIST = spaces.Sequence(ITEM, stack=True)
TWO_LISTS = spaces.Dict(jobs=LIST, machines=LIST)
GRAPHS = {
    "numbers": spaces.Graph(ITEM, spaces.Box(0, 9, (6,))),
    "categories": spaces.Graph(spaces.Discrete(3, start=1), spaces.Discrete(2)),
    "no edges": spaces.Graph(spaces.Box(0, 1, ()), None),
    "in a Dict": spaces.Dict(one=spaces.Graph(ITEM, ITEM), list=LIST, other=spaces.Graph(ITEM, ITEM), clock=ITEM),
}
SHAPES = {
    "several picks": (Scheduling, lambda: Scheduling(24, 6)),
    "each item": (Units, lambda: Units(8, 12)),
    "graph": (IndependentSet, lambda: IndependentSet(40)),
}


def trained(space, actions, picks=None, **network):
    policy_kwargs = dict(picks=picks, features_extractor_kwargs=network)
    settings = dict(policy_kwargs=policy_kwargs, learning_rate=0.01, train_freq=4)
    return small(DTQN, toy(space, actions), "AutoPolicy", **settings).learn(80)


def graph(n, seed=0):
    random = np.random.default_rng(seed)
    ends = np.argwhere(random.random((n, n)) < 0.3)
    return spaces.GraphInstance(items(n, seed), random.uniform(0, 9, (len(ends), 6)).astype(np.float32), ends)


def masks_of(env):
    return env.action_masks() if hasattr(env, "action_masks") else None


# Several choices


@pytest.mark.parametrize(("gap_weight", "double_q"), [(0, False), (0.5, False), (0.5, True)])
def test_the_error_of_several_choices_by_hand(gap_weight, double_q):
    settings = dict(gamma=1, n_steps=1, gap_weight=gap_weight, online_gap=True, double_q=double_q)
    model = small(DTQN, toy(ITEM, spaces.MultiDiscrete([2, 3])), **settings)
    for network, value in ((model.q_net, 3), (model.q_net_target, 7)):
        network.q_net[-1].weight.data.zero_()
        network.q_net[-1].bias.data[-1] = value
        network.own.data[1:, -1] = th.tensor([5.0, 3, 9, 0, 5])
    assert values(model, np.zeros(3, np.float32)).tolist() == [[3, 1, 3, -6, -1]]
    model.replay_buffer.add(*np.zeros((2, 1, 3)), np.array([[1, 2]]), np.array([1.0]), np.array([False]), [{}])
    assert update(model)["td_error"] == (1 + 7 - gap_weight * (2 + 4)) - (3 - 2 - 4)


@pytest.mark.parametrize("sizes", [(4, 3), (3, 3, 3)])
def test_choosing_in_turn_gives_the_best_of_all_legal_actions(sizes):
    network = trained(TWO_LISTS, spaces.MultiDiscrete(sizes)).q_net
    for parameter in network.parameters():
        parameter.data += 0.3 * th.randn_like(parameter)
    network.running_own.fill_(1)
    every = np.array(list(np.ndindex(sizes)))
    columns = th.from_numpy(network.choices.columns(every))
    seen = {key: th.from_numpy(network.observation_space[key].pad(items(4, len(key))))[None] for key in TWO_LISTS}
    for forbidden in range(sizes[0]):
        mask = th.arange(sum(sizes))[None] != forbidden
        state = network.encode({key: part.expand(len(every), -1, -1) for key, part in seen.items()})
        costs = network.gaps(state, columns, mask.expand(len(every), -1))[0].gather(1, columns).sum(dim=1)
        best = every[np.where(every[:, 0] != forbidden, costs.detach(), np.inf).argmin()]
        assert network.choices.best(network(seen, mask).detach().numpy(), mask.numpy())[0].tolist() == best.tolist()


@pytest.mark.parametrize(
    "actions",
    [
        spaces.MultiDiscrete([5, 3]),
        spaces.Tuple([spaces.Discrete(5), spaces.Discrete(3)]),
        spaces.Dict(job=spaces.Discrete(5), machine=spaces.Discrete(3)),
    ],
    ids=lambda space: type(space).__name__,
)
def test_each_choice_follows_its_own_list(actions):
    unordered = {key: dict(ordered=False) for key in TWO_LISTS}
    model = trained(TWO_LISTS, actions, picks=["jobs", "machines"], keys=unordered)
    jobs, machines = np.array([3, 0, 4, 2, 1]), np.array([2, 0, 1])
    (before,) = values(model, dict(jobs=items(5), machines=items(3, 1)))
    (after,) = values(model, dict(jobs=items(5)[jobs], machines=items(3, 1)[machines]))
    np.testing.assert_allclose(after, before[[*jobs, *(5 + machines)]], atol=1e-5)
    assert len(np.unique(before[:5].round(5))) == 5


def test_each_item_acts_from_its_own_token_with_the_same_weights():
    model = trained(LIST, spaces.MultiDiscrete([3] * 4), picks=dict(each=True), ordered=False)
    model.q_net.from_earlier.data.zero_()  # or it would matter who chooses first
    order = np.array([2, 0, 3, 1])
    before, after = (values(model, each).reshape(4, 3) for each in (items(4), items(4)[order]))
    np.testing.assert_allclose(after, before[order], atol=1e-5)
    assert not np.allclose(before[0], before[1], atol=1e-5)


@pytest.mark.parametrize(
    ("space", "sizes", "picks", "message"),
    [
        (TWO_LISTS, [3, 3], ["jobs"], "picks has 1 entries.*2 choices"),
        (TWO_LISTS, [3, 3], ["jobs", "mashines"], "picks must be one of"),
        (TWO_LISTS, [3, 3], dict(each=True), "each must name the key"),
        (TWO_LISTS, [3, 2], dict(each="jobs"), "the same options for every item"),
        (TWO_LISTS, [3, 3], [dict(each="jobs"), None], "about all choices at once"),
        (spaces.Box(-9, 9, (4, 2)), [3, 3], dict(each=True), "a choice for each token"),
    ],
)
def test_picks_for_several_choices_that_cannot_be_are_named(space, sizes, picks, message):
    with pytest.raises(ValueError, match=message):
        trained(space, spaces.MultiDiscrete(sizes), picks)


def test_a_choice_that_refers_to_no_list_keeps_its_size():
    trained(LIST, spaces.MultiDiscrete([4, 3]), picks=[True, None]).save("model")
    assert DTQN.load("model", toy(LIST, spaces.MultiDiscrete([9, 3]))).learn(8).action_space.nvec[0] == 9
    for sizes in ([4, 5], [4, 3, 3]):
        with pytest.raises(ValueError, match=r"choices of sizes \[4, 3\]|picks has 2 entries"):
            DTQN.load("model", toy(LIST, spaces.MultiDiscrete(sizes)))


# Graphs


@pytest.mark.parametrize("name", GRAPHS)
def test_any_graph_trains_and_predict_takes_it_as_the_environment_gives_it(name):
    model = trained(GRAPHS[name], spaces.Discrete(10))
    own, table = Toy(GRAPHS[name]).reset(seed=1)[0], usable_observations(Toy(GRAPHS[name])).reset(seed=1)[0]
    assert np.isfinite(values(model, own)).all() and np.array_equal(values(model, own), values(model, table))


def test_a_graphs_table_by_hand():
    space = PadLists(Toy(GRAPHS["categories"]), max_length=2, max_edges=2).observation_space
    table = space.pad(spaces.GraphInstance(np.array([3, 1]), np.array([1]), np.array([[1, 0]])))
    assert table.tolist() == [
        [0, 0, 1, 0, 0, 0, 0, 0, 1],
        [1, 0, 0, 0, 0, 0, 0, 0, 1],
        [0, 0, 0, 0, 1, 1, 0, 1, 1],
        [0] * 9,
    ]


def test_renumbering_the_nodes_renumbers_the_values():
    model, (nodes, edges, ends) = trained(GRAPHS["numbers"], spaces.Discrete(10)), graph(10)
    order, edge_order = (np.random.default_rng(1).permutation(len(each)) for each in (nodes, edges))
    renumbered = spaces.GraphInstance(nodes[order], edges[edge_order], order.argsort()[ends][edge_order])
    (before,) = values(model, graph(10))
    np.testing.assert_allclose(values(model, renumbered)[0], before[order], atol=1e-5)
    for other in ((nodes, edges, ends[:, ::-1]), (nodes, edges[::-1], ends), (nodes, edges[1:], ends[1:])):
        assert not np.allclose(values(model, spaces.GraphInstance(*other))[0], before, atol=1e-5)


def test_the_other_graphs_of_a_batch_change_no_value_and_any_may_be_empty():
    model = trained(GRAPHS["numbers"], spaces.Discrete(10))
    graphs = [graph(0), spaces.GraphInstance(items(3), None, None), graph(1), graph(30)]
    together = values(model, graphs)
    assert np.isfinite(together).all()
    np.testing.assert_allclose(together, np.concatenate([values(model, each) for each in graphs]), atol=1e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (graph(5)._replace(nodes=items(2)), "two of the 2 nodes"),
        (graph(5)._replace(edge_links=graph(5).edge_links.T), "a row for each edge"),
        (graph(5)._replace(edges=None), "edge_links and 0 edges"),
        (graph(5)._replace(nodes=np.zeros((5, 2))), "nodes must be an array with one value"),
        (graph(257)._replace(edges=None, edge_links=None), "257 nodes, and the limit is 256.*PadLists"),
        (graph(130), "edges, and the limit is 4,096.*max_edges"),
        ({"nodes": items(2)}, "must be a gymnasium.spaces.GraphInstance"),
    ],
)
def test_a_graph_that_is_wrong_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        usable_observations(Toy(GRAPHS["numbers"])).observation_space.pad(given)


@pytest.mark.slow
def test_the_weights_of_edges_are_learned_from():
    model, env = make_agent(WeightedCut, seed=0).learn(2_400), WeightedCut()
    shares = []
    for seed in range(50):
        node = model.predict(env.reset(seed=seed)[0], deterministic=True, action_masks=env.action_masks())[0]
        shares.append(env.gains()[node] / env.gains().max())
    assert np.mean(shares) > 0.85  # a random node has 0.5


# Storing and sharing


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_a_stored_agent_plays_a_problem_of_twice_the_size(shape):
    make, doubled = SHAPES[shape]
    model = make_agent(make, seed=0).learn(400)
    model.save("model")
    save_agent(model, "agent.safetensors")
    zipped, shared, env = DTQN.load("model", doubled()), load_agent("agent.safetensors", env=doubled), doubled()
    seen = env.reset(seed=0)[0]
    np.testing.assert_array_equal(values(zipped, seen), values(shared, seen))
    assert shared.predict(seen, action_masks=masks_of(env))[0] in env.action_space
    assert zipped.learn(400)._n_updates > model._n_updates


@pytest.mark.parametrize("make", [Scheduling, Units, WeightedCut, DominatingSet])
@pytest.mark.slow
def test_the_command_trains_resumes_scores_and_exports_it(make, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Mine-v0", lambda **_: make(), disable_env_checker=True)
    monkeypatch.setitem(gym.registry, "Mine-v0", spec)
    run = "logs/dtqn/Mine-v0_1"
    cli("train", "--env", "Mine-v0", "-n", 320, "--eval-freq", 200, "--eval-episodes", 2, "--no-progress")
    cli("train", "--resume", run, "-n", 360, "--no-progress")
    cli("eval", run, "--eval-episodes", 2, "--held-episodes", 1)
    for name in ("agent.safetensors", "agent.onnx"):
        cli("export", run, "-o", name)
    model, session = load_agent("agent.safetensors"), onnxruntime.InferenceSession("agent.onnx")
    env, choices = usable_observations(make()), Choices(model.action_space)
    seen, over = env.reset(seed=0)[0], False
    while not over:  # the lists shrink on the way
        inputs = dict(seen) if isinstance(seen, dict) else {"observations": seen}
        for key, table in inputs.items():
            is_list = isinstance(
                model.observation_space[key] if isinstance(seen, dict) else env.observation_space, ListSpace
            )
            inputs[key] = (table[table[:, -1] > 0] if is_list else table)[None]
        mask = masks_of(env.unwrapped)
        if make is Scheduling:
            inputs["legal_actions"] = mask[None]
        (exported,) = session.run(None, inputs)
        action = model.predict(seen, deterministic=True, action_masks=mask)[0]
        best = choices.best(exported, None if mask is None else mask[None])
        np.testing.assert_allclose(
            choices.taken(exported, best), choices.taken(exported, choices.as_rows(action)), atol=1e-4
        )
        seen, _, *ends, _ = env.step(action)
        over = any(ends)


@pytest.mark.parametrize("dueling", [True, False])
@pytest.mark.slow
def test_an_onnx_file_takes_lists_of_any_length(dueling):
    model = small(DTQN, toy(LIST, spaces.Discrete(6)), "AutoPolicy", dueling=dueling, policy_kwargs=dict(picks=True))
    export_onnx(model.learn(40), "agent.onnx")
    session = onnxruntime.InferenceSession("agent.onnx")
    for n, rows in ((0, 1), (1, 1), (3, 3), (3, 256), (12, 12)):
        (exported,) = session.run(None, {"observations": model.observation_space.pad(items(n))[None, :rows]})
        np.testing.assert_allclose(exported, values(model, items(n)), atol=1e-4)


# Long lists


def test_replay_keeps_and_gives_no_padding():
    model = small(DTQN, PadLists(Toy(LIST), 4_096), "AutoPolicy", gradient_steps=0)
    with pytest.warns(UserWarning, match="No update"):
        buffer = model.learn(40).replay_buffer
    draws = []
    for cut in (True, False):
        np.random.seed(0)
        draws.append(buffer.sample_trajectories(16, 1, cut_lists=cut).observations)
    cut, whole = draws
    assert whole.shape[1] == 4_096 and cut.shape[1] < 40
    assert np.array_equal(cut, whole[:, : cut.shape[1]]) and not whole[:, cut.shape[1] :].any()


@pytest.mark.parametrize("picks", [True, False])
def test_a_batch_of_long_lists_is_learned_from_in_pieces_with_the_same_result(picks, monkeypatch):
    gradients, passes = [], []
    for most_pairs in (10**9, 1):
        monkeypatch.setattr(host, "_MOST_PAIRS", most_pairs)
        policy_kwargs = dict(picks=picks, features_extractor_kwargs=dict(standardise=False))
        settings = dict(policy_kwargs=policy_kwargs, loss="huber", learning_starts=40, batch_size=8, seed=0)
        model = small(DTQN, toy(LIST, spaces.Discrete(4)), "AutoPolicy", **settings)
        for n in range(1, 9):
            model.replay_buffer.add(items(n), items(n + 1), np.array([n % 4]), np.array([n]), np.array([False]), [{}])
        sizes = []
        model.q_net.features_extractor.blocks[0].register_forward_hook(lambda *call, to=sizes: to.append(len(call[2])))
        update(model)
        passes.append(max(sizes))
        gradients.append(th.cat([each.grad.ravel() for each in model.q_net.parameters() if each.grad is not None]))
    assert passes == [8, 1]
    th.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("n_actions", "settings", "message"),
    [(100_000, {}, "100,000 actions.*several choices"), (2, dict(batch_size=500_000), "batch_size.*100,000")],
)
def test_an_update_that_could_never_be_made_is_refused_at_the_start(n_actions, settings, message):
    with pytest.raises(ValueError, match=message):
        make_agent(lambda: toy(ITEM, spaces.Discrete(n_actions)), **settings)


# What a guess or a change of size must leave alone


@pytest.mark.parametrize("extra", [1, 3, 6])
def test_actions_that_pick_nothing_keep_their_values_in_a_larger_problem(extra):
    model = trained(LIST, spaces.Discrete(1 + 5 + extra), picks=dict(first=1, extra=extra))
    model.save("model")
    (before,) = values(model, items(3))
    for n in (3, 9):
        (after,) = values(DTQN.load("model", toy(LIST, spaces.Discrete(1 + n + extra))), items(3))
        kept = [0, 1, 2, 3, *range(-extra, 0)]
        np.testing.assert_allclose(after[kept] - after[0], before[kept] - before[0], atol=1e-5)


@pytest.mark.parametrize("dueling", [True, False])
@pytest.mark.parametrize(
    ("space", "picks", "n_tokens"),
    [(spaces.MultiBinary((5, 5)), dict(first=3), 25), (spaces.Box(0, 9, (6, 3)), dict(sure=False), 6)],
)
def test_a_users_picks_holds_with_many_other_actions(space, picks, n_tokens, dueling):
    settings = dict(dueling=dueling, policy_kwargs=dict(picks=picks))
    network = small(DTQN, toy(space, spaces.Discrete(29)), "AutoPolicy", **settings).q_net
    assert (network.wiring.picks[0][0].n_tokens if dueling else network.n_picks) == n_tokens


def test_a_choice_without_a_legal_option_is_named():
    model = small(DTQN, toy(ITEM, spaces.MultiDiscrete([2, 2])))
    with pytest.raises(ValueError, match="choice 1 has no legal option"):
        model.predict(np.zeros(3), action_masks=np.array([1, 1, 0, 0], bool))


def test_more_nodes_than_there_is_room_for_give_no_values():
    model = small(DTQN, PadLists(toy(GRAPHS["numbers"], spaces.Discrete(4)), max_length=10), "AutoPolicy")
    table = PadLists(Toy(GRAPHS["numbers"]), max_length=11).observation_space.pad(graph(11))
    assert model.q_net(th.from_numpy(table)[None]).isnan().all()
