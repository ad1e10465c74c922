from pathlib import Path

import pytest

from sb3_dtqn import make_agent
from sb3_dtqn.config.variants import Variant
from sb3_dtqn.runs.folder import RunFolder
from tests.helpers import cli, refused

TRAIN = ["train", "--algo", "dtqn", "--env", "CartPole-v1", "--no-progress", "-conf"]


@pytest.fixture(autouse=True)
def config():
    Path("mine.yml").write_text(
        "default: {policy: MlpPolicy, n_timesteps: 8, learning_starts: 0, policy_kwargs: {activation_fn: nn.Tanh}}"
    )


@pytest.mark.parametrize(
    ("text", "name", "settings"),
    [
        ("a", "a", {"k": {"x": 1}}),
        ("a,loss=mse,learning_rate=1e-4", "a,loss=mse,learning_rate=1e-4", {"loss": "mse", "learning_rate": 1e-4}),
        ("a,k.y.z=[1,2],dueling=false", "a,z=[1,2],dueling=false", {"k": {"x": 1, "y": {"z": [1, 2]}}, "dueling": 0}),
        ("a,k=dict(a=1,b=2),name=a_b&c%", "a_b&c%", {"k": "dict(a=1,b=2)"}),
    ],
)
def test_the_syntax(text, name, settings):
    variant, entry = Variant.parse(text), {"k": {"x": 1}}
    assert (variant.config, variant.name("a"), variant.apply(entry, {})) == ("a", name, {**entry, **settings})
    assert entry == {"k": {"x": 1}}


def test_a_file_with_such_a_name_is_a_file():
    Path("a,b=1.yml").touch()
    assert Variant.parse("a,b=1.yml") == Variant("a,b=1.yml")


def test_train_and_make_agent_take_overrides_which_beat_params():
    variant = "mine.yml,gamma=0.5,policy_kwargs.net_arch=[4]"
    cli(*TRAIN, variant, "-params", "gamma:0.1", "tau:0.2")
    run = RunFolder("logs/dtqn/CartPole-v1_1")
    for model in (run.load_model(run.final_model), make_agent("CartPole-v1", variant, algo="dtqn", tau=0.2)):
        assert (model.gamma, model.tau, model.policy.net_arch) == (0.5, 0.2, [4])
        assert model.policy.activation_fn.__name__ == "Tanh"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("gama=1", "Among the overrides of mine.yml: gama is no setting"),
        ("gamma=0.1,gamma=0.2", "each override once"),
        ("gamma=", "with a value"),
        ("gamma:0.9", "dtqn,gamma=0.9"),
        ("gamma=[1", "isn't valid YAML"),
        ("policy.size=1", "not as a mapping"),
        ("name=..", "more than dots"),
    ],
)
def test_a_bad_override_is_named(overrides, message, capsys):
    assert message in refused(capsys, *TRAIN, f"mine.yml,{overrides}")


def test_a_name_too_long_for_a_studys_folder_is_refused(capsys):
    command = ["compare", "--env", "CartPole-v1", "-conf", f"dtqn,gamma=0.{'9' * 200}"]
    assert "add a short one" in refused(capsys, *command)
