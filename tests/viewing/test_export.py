import json
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO

from sb3_dtqn import (
    DTQN,
    AutoPolicy,
    ConvDTQNExtractor,
    DCQNExtractor,
    DTQNExtractor,
    HistoryWrapper,
    ProjectionDTQNExtractor,
    RowDTQNExtractor,
    export_onnx,
    make_agent,
    save_agent,
)
from tests.helpers import Toy, cli, images, refused, small


def agrees(path, network, space):
    session = onnxruntime.InferenceSession(path)
    for batch in (1, 8):
        parts = dict(space) if hasattr(space, "spaces") else {"observations": space}
        inputs = {name: np.stack([part.sample() for _ in range(batch)]) for name, part in parts.items()}
        tensors = {name: th.from_numpy(values) for name, values in inputs.items()}
        expected = network(tensors.get("observations", tensors)).detach().numpy()
        np.testing.assert_allclose(session.run(["q_values"], inputs)[0], expected, atol=2e-5)
    return session.get_inputs()[0].type


@pytest.mark.parametrize(
    ("extractor", "algorithm", "settings"),
    [
        (DTQNExtractor, DQN, {}),
        (ProjectionDTQNExtractor, DTQN, {}),
        (ConvDTQNExtractor, DTQN, dict(loss="hl_gauss", value_range=(-10, 10))),
        (DCQNExtractor, QRDQN, {}),
    ],
)
@pytest.mark.slow
def test_onnx_runtime_gives_torchs_values_for_raw_frames(extractor, algorithm, settings):
    env = Toy(images(4, 84, 84))
    model = small(algorithm, env, "CnnPolicy", policy_kwargs=dict(features_extractor_class=extractor), **settings)
    export_onnx(model, Path("q.onnx"))
    network = (lambda frames: model.quantile_net(frames).mean(dim=1)) if algorithm is QRDQN else model.q_net
    assert agrees("q.onnx", network, env.observation_space) == "tensor(uint8)"


def test_a_window_has_an_input_for_each_key():
    env = HistoryWrapper(Toy(), 3)
    model = small(DTQN, env, "HistoryPolicy", policy_kwargs=dict(features_extractor_kwargs=dict(depth=1))).learn(24)
    export_onnx(model, Path("q.onnx"))
    assert agrees("q.onnx", model.q_net, env.observation_space) == "tensor(float)"


def test_the_command(capsys):
    Path("mine.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 8}")
    train = ["train", "--algo", "dtqn", "--env", "CartPole-v1", "-conf", "mine.yml"]
    cli(*train)
    cli("export", "logs/dtqn/CartPole-v1_1")
    assert onnxruntime.InferenceSession("logs/dtqn/CartPole-v1_1/CartPole-v1.onnx").get_outputs()[0].name == "q_values"
    assert "ending in .onnx" in refused(capsys, "export", "logs/dtqn/CartPole-v1_1", "-o", "mine.yml")
    cli(*train, "-params", "normalize:True")
    assert "normalises observations" in refused(capsys, "export", "logs/dtqn/CartPole-v1_2")


def test_a_stack_of_colour_frames_exports_at_any_batch_size():
    env = Toy(images(2, 3, 16, 16))
    model = small(DTQN, env, "CnnPolicy")
    export_onnx(model, Path("q.onnx"))
    assert agrees("q.onnx", model.q_net, env.observation_space) == "tensor(uint8)"


def test_a_model_without_q_values_is_refused():
    with pytest.raises(ValueError, match="not PPO"):
        export_onnx(PPO("MlpPolicy", Toy()), Path("q.onnx"))


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (spaces.Box(0, 1, (10, 10, 4), bool), {}),
        (spaces.Box(0, 2, (3, 1), np.int64), dict(ordered=False)),  # a third of its rows are padding
        (
            spaces.Dict(
                board=images(7, 7, 3),
                camera=images(16, 20, 3),
                cars=spaces.Box(-9, 9, (4, 3)),
                dials=spaces.MultiDiscrete([2, 3]),
                gear=spaces.Discrete(4),
                speed=spaces.Box(0, 9, (2,)),
            ),
            {},
        ),
    ],
    ids=["grid", "rows", "dict"],
)
@pytest.mark.slow
def test_grids_tables_and_dicts_export_with_their_statistics(space, settings):
    network = dict(features_extractor_class=RowDTQNExtractor, features_extractor_kwargs=settings) if settings else {}
    model = small(DTQN, Toy(space), AutoPolicy, policy_kwargs=network).learn(28)
    export_onnx(model, Path("q.onnx"))
    agrees("q.onnx", model.q_net, model.observation_space)


class Dials(Toy):
    def __init__(self, size=3):
        super().__init__(spaces.Box(-1, 1, (size,)))
        self.action_space = spaces.MultiDiscrete([3, 2], start=[-1, 5])


@patch.dict(gym.registry)
@pytest.mark.slow
def test_an_agent_of_a_class_exports_from_python_and_the_command_with_all_its_starts():
    model = make_agent(Dials, seed=0, device="cpu", env_kwargs=dict(size=5))
    export_onnx(model, "python.onnx")
    save_agent(model, "agent.safetensors")
    named = ["agent.safetensors", "--env", f"{__name__}:Dials"]
    cli("export", *named, "-o", "command.onnx")
    observations = np.float32(np.random.default_rng(0).uniform(-1, 1, (20, 5)))
    for path in ("python.onnx", "command.onnx"):
        session = onnxruntime.InferenceSession(path)
        metadata = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
        (values,) = session.run(None, {"observations": observations})
        parts = np.split(values, np.cumsum(metadata["choices"])[:-1], axis=1)
        actions = np.column_stack([part.argmax(axis=1) for part in parts]) + metadata["first_actions"]
        expected = model.predict(observations, deterministic=True)[0]
        np.testing.assert_array_equal(actions.reshape(-1, *metadata["action_shape"]), expected)
        assert metadata["preprocessing"]["env_kwargs"] == dict(size=5)
    cli("eval", *named, "--held-episodes", 0)
    cli("enjoy", *named, "--no-render", "-n", 2)


def test_python_refuses_normalised_observations_as_the_command_does():
    with pytest.raises(ValueError, match="normalises observations"):
        export_onnx(make_agent("CartPole-v1", normalize=True), "q.onnx")
