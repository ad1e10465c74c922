import json
import pickle
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch as th
import yaml
from PIL import Image

from sb3_dtqn import DTQN, load_agent, make_agent, save_agent
from sb3_dtqn.agents import layout
from sb3_dtqn.runs.folder import RunFolder
from tests.helpers import BREAKOUT, ROOT, Toy, cli, refused

QUIET = ["--eval-freq", -1, "--save-freq", -1, "--no-progress", "--verbose", 0, "--device", "cpu"]
ENTRY = dict(policy="MlpPolicy", n_timesteps=40, learning_starts=20, buffer_size=100, batch_size=4)
FILE = "agent.safetensors"


def train(*flags, env="CartPole-v1", algo="dtqn", folder="logs", **settings):
    Path("mine.yml").write_text(yaml.dump({env: {**ENTRY, **settings}}))
    cli("train", "--algo", algo, "--env", env, "-conf", "mine.yml", "-f", folder, *QUIET, *flags)
    return Path(folder, algo, f"{env}_1")


def scores(path, *flags):
    cli("eval", path, "--eval-episodes", 2, "--held-episodes", 0, "--max-steps", 30, "--json", "scores.json", *flags)
    return json.loads(Path("scores.json").read_text())


def final_weights(run):
    return RunFolder(run).load_model(RunFolder(run).final_model, "cpu").q_net.state_dict()


def differing(ours, theirs):
    return [name for name in ours if not th.equal(ours[name], theirs[name])]


@pytest.fixture(scope="module")
def breakout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("breakout")
    cli("train", "--env", BREAKOUT, "-n", 12, "-f", folder, *QUIET, "-params", "n_envs:1", "learning_starts:4")
    cli("export", run := folder / f"dtqn/{BREAKOUT}_1", "-o", folder / FILE)
    return run, folder / FILE


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("cartpole"))
        cli("export", train(), "-o", FILE)
    return folder / FILE


RUNS = {
    "histogram": dict(loss="hl_gauss", value_range="auto", n_bins=5, learning_rate="lin_1e-3"),
    "python": dict(policy_kwargs="dict(net_arch=[8], activation_fn=nn.Tanh, optimizer_class=th.optim.SGD)"),
    "normalised": dict(normalize="dict(clip_obs=1.5)", frame_stack=2, env_kwargs=dict(max_episode_steps=9)),
    "history": dict(policy="HistoryPolicy", env_wrapper=[{"sb3_dtqn.HistoryWrapper": dict(context_length=3)}]),
    "stock": dict(algo="dqn", callback=["sb3_dtqn.LossSwitchCallback"], vec_env_wrapper="sb3_dtqn.VecRepeatPenalty"),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_file_plays_as_its_run_does(name, monkeypatch):
    run = train(**RUNS[name])
    cli("export", run, "-o", FILE)
    weights, expected, env = final_weights(run), scores(run), RunFolder(run).make_env()
    for unsafe in ("pickle.load", "pickle.loads", "cloudpickle.loads", "torch.load", "yaml.load", "builtins.eval"):
        monkeypatch.setattr(unsafe, None)
    model = load_agent(FILE, "cpu", seed=4)
    assert scores(FILE) == expected
    monkeypatch.undo()
    assert model.q_net.state_dict().keys() == weights.keys() and not differing(model.q_net.state_dict(), weights)
    env.seed(4)
    np.testing.assert_equal(model.get_env().reset(), env.reset())


@pytest.mark.slow
def test_every_command_takes_an_atari_agent(breakout, capsys):
    run, file = breakout
    assert scores(file) == scores(run)
    cli("enjoy", file, "--no-render", "-n", 3, "--n-envs", 2)
    cli("enjoy", "-f", file, "-n", 3, "--video", "out.gif", "--attention")
    with Image.open("out.gif") as video:
        assert video.size == (640, 630)
    assert "don't suit the environment that was given" in refused(capsys, "enjoy", file, "--env", "CartPole-v1")
    assert "holds one model" in refused(capsys, "eval", file, "--load-best")
    assert "already" in refused(capsys, "export", file, "-o", "copy.safetensors")


@pytest.mark.slow
def test_a_file_exports_to_onnx(cartpole):
    cli("export", cartpole, "-o", "q.onnx")
    observations = np.float32([[0.1, 0.2, -0.1, 0.3]])
    (values,) = onnxruntime.InferenceSession("q.onnx").run(None, {"observations": observations})
    np.testing.assert_allclose(values, load_agent(cartpole, "cpu").q_net(th.tensor(observations)).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("game", "said"),
    [
        (BREAKOUT, "All of its weights"),
        ("ALE/Breakout-v5", "All of its weights"),
        ("PongNoFrameskip-v4", "new head, since it had 4 actions"),
        ("AtlantisNoFrameskip-v4", "new head, since another game's actions"),  # which has 4 too
    ],
)
def test_fine_tuning_keeps_the_body_and_if_it_can_the_head(game, said, breakout, capsys):
    run, file = breakout
    cli("train", "--env", game, "-i", file, "-n", 4, *QUIET, "-params", "n_envs:1")
    assert capsys.readouterr().out.count(said) == 1
    model = DTQN.load(next(Path("logs/dtqn").glob("*_1/*.zip")), device="cpu")
    head = ["q_net.0.weight", "q_net.0.bias"]
    for network in (model.q_net, model.q_net_target):
        assert differing(network.state_dict(), final_weights(run)) == ([] if "Breakout" in game else head)


def test_fine_tuning_trains_the_files_network_and_records_it(capsys):
    histogram = dict(loss="hl_gauss", value_range=[0, 10], normalize=True)
    first = train(policy_kwargs=dict(net_arch=[8]), **histogram)
    cli("export", first, "-o", FILE)
    second = train("-i", FILE, "-n", 4, folder="other", **{**histogram, "value_range": [0, 20]})
    assert "new head, since this run's settings" in capsys.readouterr().out
    assert differing(final_weights(second), final_weights(first)) == ["q_net.2.weight", "q_net.2.bias"]
    assert RunFolder(second).config["policy_kwargs"] == {"net_arch": [8]}
    assert RunFolder(second).make_env().obs_rms.count > 45

    flags = ["train", "--algo", "dtqn", "-conf", "mine.yml", "-i", FILE, "--env"]
    assert "can't be changed" in refused(capsys, *flags, "CartPole-v1", "-params", "policy_kwargs:dict(net_arch=[4])")
    assert "normalise" in refused(capsys, *flags, "CartPole-v1", "-params", "normalize:False")
    Path("mine.yml").write_text(yaml.dump({"default": ENTRY}))
    assert "shape [4], not [6]" in refused(capsys, *flags, "Acrobot-v1")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran").resolve(),)


def test_nothing_beside_the_file_is_opened(cartpole):
    Path(FILE).write_bytes(cartpole.read_bytes())
    Path("CartPole-v1").mkdir()
    for name in ("replay_buffer.pkl", "CartPole-v1/vecnormalize.pkl"):
        Path(name).write_bytes(pickle.dumps(Trap()))
    Path("CartPole-v1/args.yml").write_text("!!python/object/apply:os.mkdir [ran]")
    train("-i", FILE)
    cli("enjoy", FILE, "--no-render", "-n", 2)
    assert not Path("ran").exists()


def rewrite(source, settings=None, **fields):
    record, tensors = layout.read(source)
    record = replace(record, settings={**record.settings, **(settings or {})}, **fields)
    Path(FILE).write_bytes(layout.encode(record, tensors))


CODE = "__import__('os').mkdir('ran')"
THEIRS = "import os, gymnasium\nos.mkdir('ran')\nclass Wrapper(gymnasium.Wrapper): pass\n"


@pytest.mark.parametrize(
    "settings",
    [
        *({key: CODE} for key in ("policy", "policy_kwargs", "normalize", "monitor_kwargs", "replay_buffer_class")),
        *({key: "theirs.Wrapper"} for key in ("policy", "env_wrapper", "vec_env_wrapper", "callback")),
        *({"policy_kwargs": {key: CODE}} for key in ("activation_fn", "features_extractor_class", "optimizer_class")),
        {"policy_kwargs": {"optimizer_class": "breakpoint"}},
        {"env_wrapper": [{"os.mkdir": {}}]},
        {"env_wrapper": ["sb3_dtqn.__main__.main"]},
        {"env_wrapper": [{"sb3_dtqn.envs.atari.Monitor": {"filename": "ran"}}]},
        {"env_wrapper": [{"gymnasium.wrappers.RecordVideo": {"video_folder": "ran"}}]},
        {"env_kwargs": {"config": {"vehicle": "theirs.Wrapper"}}},
        {"env_kwargs": {"vehicles": ("theirs.Wrapper",)}},
    ],
    ids=str,
)
def test_a_file_cant_run_code(settings, cartpole, capsys, monkeypatch):
    Path("theirs.py").write_text(THEIRS)
    monkeypatch.syspath_prepend(".")
    rewrite(cartpole, settings, gym_packages=["theirs"])
    assert "may not run code" in refused(capsys, "eval", FILE)
    assert not list(Path().glob("ran*"))


def test_the_user_can_vouch_for_a_package(cartpole, capsys, monkeypatch):
    Path("vouched.py").write_text(THEIRS)
    monkeypatch.syspath_prepend(Path().resolve())
    rewrite(cartpole, env="vouched:Task-v0", gym_packages=["vouched"])
    assert "pass --gym-packages vouched" in refused(capsys, "eval", FILE)
    rewrite(cartpole, {"env_wrapper": "vouched.Wrapper"})
    assert "pass --gym-packages vouched" in refused(capsys, "eval", FILE) and not Path("ran").exists()
    assert scores(FILE, "--gym-packages", "vouched") == scores(cartpole)
    assert load_agent(FILE, gym_packages=["vouched"]).env.env_is_wrapped(sys.modules.pop("vouched").Wrapper) == [True]


DAMAGE = {
    "empty": (lambda _: b"", "damaged"),
    "cut in the header": (lambda data: data[:50], "cut off"),
    "cut in the weights": (lambda data: data[:-1], "cut off"),
    "a flipped bit": (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
    "a changed shape": (lambda data: data.replace(b"[64,4]", b"[4,64]"), "checksum"),
    "a changed setting": (lambda data: data.replace(b": 100", b": 900"), "checksum"),
    "a web page": (lambda _: b"<!DOCTYPE html><html>Not found</html>", "no safetensors file"),
    "another program's": (lambda _: safetensors.torch.save({"weight": th.ones(2)}), "but no agent"),
    "newer": (lambda data: data.replace(b'format\\": 3', b'format\\": 4'), "has format 4"),
    "a changed type": (lambda data: data.replace(b'"F32"', b'"I32"', 1), "checksum"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_file_is_named(name, cartpole, capsys):
    damage, said = DAMAGE[name]
    Path(FILE).write_bytes(damage(cartpole.read_bytes()))
    for command in (["eval"], ["train", "--env", "CartPoleNoVel-v1", "-i"]):
        assert said in (error := refused(capsys, *command, FILE)) and FILE in error
    assert not Path("logs").exists()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"next_years": 1}, "upgrade"),
        ({"policy": "sb3_dtqn.nets.policies.NextYears"}, "upgrade"),
        ({"policy_kwargs": {"net_arch": [3]}}, "don't rebuild"),
        ({"frame_stack": 10**9}, "The limit"),
    ],
)
def test_settings_that_this_release_cant_build_are_named(settings, said, cartpole):
    rewrite(cartpole, settings)
    with pytest.raises(ValueError, match=said):
        load_agent(FILE)


def test_export_says_which_packages_the_file_will_need(capsys):
    run = train(env_wrapper=[{"gymnasium.wrappers.StickyAction": dict(repeat_action_probability=0.5)}])
    cli("export", run, "-o", FILE)
    assert "must pass --gym-packages gymnasium.wrappers.stateful_action\n" in capsys.readouterr().out
    assert scores(FILE, "--gym-packages", "gymnasium.wrappers.stateful_action") == scores(run)


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_a_run_that_the_format_cant_hold_writes_nothing(capsys):
    run = train(env_kwargs=dict(render_mode="a/path"))
    assert "env_kwargs holds 'a/path'" in refused(capsys, "export", run, "-o", FILE)
    assert not Path(FILE).exists()
    cli("export", run, "-o", FILE, "--gym-packages", "gymnasium.envs")


class MaskedRows(Toy):
    """It takes no ``render_mode``."""

    def __init__(self):
        super().__init__(gym.spaces.Box(-1, 1, (4, 3)))

    def action_masks(self):
        return [True, False]


gym.register("MaskedRows-v0", MaskedRows)


def test_training_on_keeps_masking():
    first = train(env="MaskedRows-v0", action_masking=True)
    second = train("-i", RunFolder(first).final_model, env="MaskedRows-v0", folder="zip")
    assert RunFolder(second).config["action_masking"] is True
    cli("export", first, "-o", FILE)
    assert DTQN.load(RunFolder(train("-i", FILE, env="MaskedRows-v0", folder="file")).final_model).action_masking


def test_attention_is_recorded_in_an_environment_that_cannot_draw():
    train(env="MaskedRows-v0", policy="AutoPolicy", action_masking=True)
    cli("enjoy", "--env", "MaskedRows-v0", "-n", 3, "--video", "out.gif", "--attention")
    assert Image.open("out.gif").n_frames > 1


def test_a_changed_type_is_refused_in_a_file_whose_checksum_leaves_types_out(capsys):
    with tarfile.open(ROOT / "tests/released/43bce1c.tar.xz") as archive:
        Path(FILE).write_bytes(archive.extractfile("./Taxi-v4.safetensors").read().replace(b'"F32"', b'"I32"', 1))
    for command in (["eval"], ["train", "--env", "Taxi-v4", "-i"]):
        assert "damaged" in refused(capsys, *command, FILE)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_neither_read_nor_written(value, cartpole):
    record, tensors = layout.read(cartpole)
    tensors["q_net.q_net.0.weight"][0, 0] = value
    Path(FILE).write_bytes(layout.encode(record, tensors))
    with pytest.raises(ValueError, match="aren't finite"):
        load_agent(FILE)
    for env in ("CartPole-v1", Toy):
        model = make_agent(env)
        model.q_net.q_net[-1].bias.data[0] = value
        with pytest.raises(ValueError, match="aren't finite"):
            save_agent(model, "new.safetensors")
    assert not Path("new.safetensors").exists()


@pytest.mark.parametrize("suffix", [".safetensors", ".zip"])
def test_a_run_starts_from_a_link_to_a_file_without_a_suffix(suffix, cartpole):
    """As a model hub's cache has them."""
    first = cartpole.parent / "logs/dtqn/CartPole-v1_1"
    Path("0a1b2c").write_bytes((first / "CartPole-v1.zip" if suffix == ".zip" else cartpole).read_bytes())
    Path(f"agent{suffix}").symlink_to("0a1b2c")
    assert not differing(final_weights(train("-i", f"agent{suffix}", "-n", 4)), final_weights(first))
