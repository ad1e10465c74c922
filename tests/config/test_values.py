"""A setting keeps its value, its type and the order of its keys, wherever it is stored."""

import enum
import json
import random
from collections import OrderedDict
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import pytest
import torch as th
import yaml

from sb3_dtqn import DTQN, load_agent, make_agent, save_agent
from sb3_dtqn.config.file import read_config
from sb3_dtqn.config.stored import write_config
from sb3_dtqn.runs.folder import RunFolder
from tests.helpers import Toy, cli, refused, weights
from tests.study.in_process import in_process

pytestmark = pytest.mark.filterwarnings("ignore:.*collapsed")
ENV = "Given-v0"
ENTRY = dict(policy="MlpPolicy", n_timesteps=8, buffer_size=20)
RUN = Path(f"logs/dtqn/{ENV}_1")
TRAIN = ["train", "--env", ENV, "--eval-freq", -1, "--no-progress"]
MINE = ["--algo", "dtqn", "-conf", "mine.yml"]
COMPARE = ["compare", "--env", ENV, *MINE, "--eval-episodes", 1, "--held-episodes", 0, "--seeds", 1]
TUNE = ["tune", "--env", ENV, *MINE, "--n-trials", 1, "--n-evaluations", 1, "--eval-episodes", 1]
TEXTS = ["", " ", "0", "0100", "1e3", "-.5", "1_0", "5,000", "1:30", "(1, 2)", "None", "null", "~", "no", "on", "nan"]
TEXTS += [".inf", "2024-01-02", "=", "<<", "!tuple", "!dict", "&a", "# a", "a: b", "[", "é\n\x85", "'", "0x1F"]
NUMBERS = [0, 1, -7, 2**70, 1.0, -0.0, 1e-7, 1e22, 0.1 + 0.2, float("inf"), float("nan"), True, False, None]


class Given(Toy):
    """Notes the argument that each of its kind is made with."""

    seen = set()

    def __init__(self, value=None):
        super().__init__()
        self.seen.add(repr(value))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(gym.registry, ENV, gym.envs.registration.EnvSpec(ENV, Given))
    Given.seen.clear()
    with in_process(), patch("sb3_dtqn.study.compare.write_report"):
        yield


def was_given():
    seen = set(Given.seen)
    Given.seen.clear()
    return seen


def draw(rng, depth=3):
    kind = rng.choice([list, tuple, dict, dict, None]) if depth else None
    if kind is None:
        return rng.choice(rng.choice([TEXTS, NUMBERS]))
    items = [draw(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind is not dict:
        return kind(items)
    return {rng.choice(rng.choice([TEXTS, [0, 1, -3, 0.5, None, (0, "a"), ()]])): item for item in items}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_drawn_settings_reach_the_environment_unchanged(seed):
    rng = random.Random(seed)
    value = [draw(rng) for _ in range(30)]
    write_config(Path("mine.yml"), {ENV: {**ENTRY, "env_kwargs": {"value": value}}})
    trusted = ["--gym-packages", __name__]
    commands = [
        [*TRAIN, *MINE],
        ["train", "--resume", RUN, "-n", 12],
        ["eval", RUN, "--held-episodes", 0],
        [*TRAIN, "-conf", RUN / ENV / "config.yml"],
        ["export", RUN, "-o", "run.safetensors", *trusted],
        ["eval", "run.safetensors", "--held-episodes", 0, *trusted],
        COMPARE,
        [*COMPARE, 2],
        TUNE,
        TUNE,
        [*TRAIN, "-conf", f"logs/dtqn/{ENV}-mine.yml"],
        [*TRAIN, "--storage", f"logs/dtqn/{ENV}-mine.log", "--study-name", f"{ENV}-mine", "--trial-id", 0],
    ]
    for command in commands:
        cli(*command)
        assert was_given() - {"None"} == {repr(value)}, command  # `--trial-id` first checks the plain config
    save_agent(make_agent(ENV, env_kwargs={"value": value}), "agent.safetensors", [__name__])
    load_agent("agent.safetensors", gym_packages=[__name__])
    assert was_given() == {repr(value)}


def test_many_drawn_values_are_read_back_from_a_config():
    rng = random.Random(0)
    entry = {f"key{i}": draw(rng) for i in range(300)} | dict(zip(TEXTS, TEXTS, strict=True))
    write_config(Path("mine.yml"), {ENV: entry})
    assert repr(read_config(Path("mine.yml"))[ENV]) == repr(entry)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0100000", 100_000),
        ("-089", -89),
        ("-.5", -0.5),
        ("1_000e-3", 1.0),
        ("0x10", 16),
        ("1:30", "1:30"),
        ("'1e3'", "1e3"),
        ("(.5, +1)", (0.5, 1)),
        ("{0: a, '0': b}", {0: "a", "0": "b"}),
    ],
)
def test_a_value_is_what_it_looks_like(text, value):
    Path("mine.yml").write_text(f"extends: dtqn\ndefault:\n  env_kwargs:\n    value: {text}")
    make_agent(ENV, "mine.yml")
    make_agent(ENV, f"dtqn,env_kwargs.value={text}")
    assert was_given() == {repr(value)}


def test_an_override_reaches_a_key_that_is_a_number():
    make_agent(ENV, "dtqn,env_kwargs.value.1=9", env_kwargs={"value": {0: 1, 1: 5}})
    assert was_given() == {"{0: 1, 1: 9}"}


class Level(enum.IntEnum):
    HARD = 1


@pytest.mark.parametrize("value", [Level.HARD, {1, 2}, th.nn.Tanh, b"a"], ids=repr)
def test_what_an_agents_file_would_change_is_refused(value):
    with pytest.raises(ValueError, match="because of its env_kwargs"):
        save_agent(make_agent(ENV, env_kwargs={"value": value}), "agent.safetensors", [__name__])


def test_a_study_of_format_1_carries_on_with_the_values_that_it_trained_with():
    write_config(Path("mine.yml"), {ENV: {**ENTRY, "env_kwargs": {"value": {"0": [1, 2]}}}})
    cli(*COMPARE)
    study = Path("study/study.json")
    study.write_text(json.dumps({**json.loads(study.read_text()), "format": 1}))
    write_config(Path("mine.yml"), {ENV: {**ENTRY, "env_kwargs": {"value": {0: (1, 2)}}}})
    with pytest.warns(UserWarning, match="carries on with the env_kwargs"):
        cli(*COMPARE, 2)
    assert was_given() == {"{'0': [1, 2]}"}


def test_a_runs_own_config_trains_the_same_weights():
    flags = ["train", "--env", "CartPole-v1", "--seed", 1, "--eval-freq", -1]
    cli(
        *flags,
        "-n",
        64,
        "-params",
        "learning_starts:16",
        "policy_kwargs:dict(activation_fn=__import__('torch').nn.ELU)",
    )
    Path("logs").rename("first")
    cli(*flags, "-conf", "first/dtqn/CartPole-v1_1/CartPole-v1/config.yml")
    first, second = (DTQN.load(f"{folder}/dtqn/CartPole-v1_1/CartPole-v1.zip") for folder in ("first", "logs"))
    assert second._n_updates and th.equal(weights(first), weights(second))


def test_the_config_of_a_run_of_the_zoo_takes_its_flags_along():
    entry = OrderedDict(policy="MlpPolicy", n_timesteps=1e6, learning_rate="1e-4", train_freq=(2, "step"))
    Path("config.yml").write_text(yaml.dump(entry))
    Path("args.yml").write_text(yaml.dump(OrderedDict(algo="dqn", n_timesteps=8, env_kwargs={"value": (1,)})))
    cli(*TRAIN, "-conf", "config.yml")
    config = RunFolder(f"logs/dqn/{ENV}_1").config
    assert (config["n_timesteps"], config["learning_rate"], was_given()) == (8, 1e-4, {"(1,)"})


@pytest.mark.parametrize("tag", ["!!python/object/apply:os.mkdir [ran]", "!!python/name:this.s ''"])
def test_a_python_tag_runs_nothing(tag, capsys):
    Path("mine.yml").write_text(f"!!python/object/apply:collections.OrderedDict\n- - - policy\n    - {tag}")
    assert "line 3" in refused(capsys, *TRAIN, *MINE)
    assert not Path("ran").exists()


def test_a_config_may_be_a_link_to_a_file_without_a_suffix():
    Path("0a1b2c").write_text(f"hyperparams = {dict(default={**ENTRY, 'gamma': 0.5})}")
    Path("dtqn.py").symlink_to("0a1b2c")
    assert make_agent(ENV, "dtqn.py").gamma == 0.5
