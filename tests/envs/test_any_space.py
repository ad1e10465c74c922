"""Drawn observation and action spaces, of every discrete kind and any nesting."""

import json
from copy import deepcopy

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dtqn import DTQN, export_onnx, load_agent, make_agent, save_agent, usable_observations
from sb3_dtqn.actions import Choices
from sb3_dtqn.evaluation.play import own_play, play

KEYS = ["a", "b c", "x.y", "é", "0", "training", "q_values", "forward", "", 3, -1]
PLAIN = ["Discrete", "MultiDiscrete", "MultiBinary", "Box"]


def draw_space(draw, depth, lists):
    kinds = PLAIN + ["Tuple", "Dict", "Tuple", "Dict", "OneOf"] * (depth > 0) + ["Sequence"] * lists
    kind, shape = draw.choice(kinds), [(1,), (3,), (2, 2), (2, 1, 2)][draw.integers(4)]
    dtype = [np.int8, np.uint8, np.int16, np.int32, np.int64][draw.integers(5)]
    starts, sizes = draw.integers(0 if dtype is np.uint8 else -5, 100, shape), draw.integers(1, 5, shape)
    if kind == "Discrete":
        return spaces.Discrete(sizes.flat[0], start=starts.flat[0], dtype=dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(sizes, dtype, start=starts)
    if kind == "MultiBinary":
        return spaces.MultiBinary(shape if len(shape) > 1 else shape[0])
    if kind == "Box":
        return spaces.Box(starts, starts + sizes, dtype=dtype)
    if kind == "Sequence":
        return spaces.Sequence(draw_space(draw, depth - 1, False))
    parts = [draw_space(draw, depth - 1, lists and kind != "OneOf") for _ in range(draw.integers(1, 4))]
    if kind == "Dict":
        return spaces.Dict([(KEYS[i], part) for i, part in zip(draw.permutation(len(KEYS)), parts, strict=False)])
    return getattr(spaces, kind)(parts)


class Drawn(gym.Env):
    def __init__(self, seed):
        draw = np.random.default_rng(seed)
        self.observation_space, self.action_space = draw_space(draw, 2, True), draw_space(draw, 2, False)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), (self.action_space, action)
        return self.observation_space.sample(), self.np_random.random(), self.np_random.random() < 0.3, False, {}


def trained(seed):
    settings = dict(n_envs=2, learning_starts=8, batch_size=8, buffer_size=100, exploration_fraction=1)
    model = make_agent(lambda: Drawn(seed), seed=seed, device="cpu", **settings).learn(24)
    env = Drawn(seed)
    observations = [env.reset(seed=i)[0] for i in range(6)]
    return model, observations, [model.predict(each, deterministic=True)[0] for each in observations]


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_it_trains_keeps_to_its_space_and_plays_the_same_when_stored(seed):
    model, observations, actions = trained(seed)
    assert model._n_updates and all(map(model.action_space.contains, actions))
    assert evaluate_policy(model, model.get_env(), 2)[0] > 0
    assert play(model.get_env(), own_play(model), 2, epsilon=0.5).mean > 0
    model.save("model")
    save_agent(model, "agent.safetensors")
    for stored in DTQN.load("model", Drawn(seed)), load_agent("agent.safetensors", env=Drawn(seed)):
        assert data_equivalence([stored.predict(each, deterministic=True)[0] for each in observations], actions)
    choices = Choices(model.action_space)
    rows = np.concatenate([choices.as_rows(action) for action in actions])
    assert np.array_equal(choices.as_rows(model.predict(observations, deterministic=True)[0]), rows)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_its_onnx_file_gives_the_same_actions(seed):
    model, _, actions = trained(seed)
    export_onnx(model, "q.onnx")
    session, env = onnxruntime.InferenceSession("q.onnx"), usable_observations(Drawn(seed))
    sizes, starts = (json.loads(session.get_modelmeta().custom_metadata_map[k]) for k in ("choices", "first_actions"))
    space, choices = env.observation_space, Choices(model.action_space)
    for i, action in enumerate(actions):
        shown = env.reset(seed=i)[0]
        parts = [(shown[key], space[key]) for key in space] if isinstance(space, spaces.Dict) else [(shown, space)]
        inputs = [np.asarray(value, part.dtype)[None] for value, part in parts]
        (values,) = session.run(None, dict(zip([each.name for each in session.get_inputs()], inputs, strict=True)))
        row = np.add(starts, [run.argmax() for run in np.split(values[0], np.cumsum(sizes)[:-1])])
        assert np.array_equal(choices.as_rows(choices.as_actions(row[None])), choices.as_rows(action))


@pytest.mark.parametrize("seed", range(40))
def test_any_action_is_a_row_and_comes_back_as_it_was(seed):
    space = deepcopy(Drawn(seed).action_space)
    space.seed(seed)
    choices, action = Choices(space), space.sample()
    (row,) = choices.as_rows(action)
    assert (choices.starts <= row).all() and (row < choices.starts + choices.sizes).all()
    assert np.array_equal(spaces.flatten(space, choices.as_actions(row[None])[0]), spaces.flatten(space, action))
