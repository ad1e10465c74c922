import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import load_results
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_dtqn import DTQN
from sb3_dtqn.checkpoints.folder import CheckpointFolder
from sb3_dtqn.cli import main
from sb3_dtqn.config.lookup import read_entry
from sb3_dtqn.config.packaged import find_config
from sb3_dtqn.evaluation.baselines import hold_action
from sb3_dtqn.evaluation.play import action_names
from sb3_dtqn.runs.folder import RunFolder
from tests.helpers import BREAKOUT, ROOT, cli, python, refused

pytestmark = pytest.mark.filterwarnings("ignore:.*has collapsed")

CARTPOLE = """
default:
  policy: MlpPolicy
  n_timesteps: 600
  n_envs: 2
  normalize: true
  learning_starts: 40
  learning_rate: 1e-3
  exploration_fraction: 1.0
  policy_kwargs: dict(net_arch=[8])
  callback: tests.runs.test_launch.PowerCut
"""
CARTPOLE_RUN = Path("logs/dtqn/CartPole-v1_1")


class PowerCut(BaseCallback):
    def _on_step(self):
        if str(self.num_timesteps) == os.environ.get("POWER_CUT"):
            raise SystemExit
        return True


def train_cartpole(*flags, cut_at=None):
    Path("mine.yml").write_text(CARTPOLE)
    arguments = ["train", "--algo", "dtqn", "--env", "CartPole-v1", "-conf", "mine.yml", "--save-freq", 200, *flags]
    if cut_at is None:
        return cli(*arguments)
    with patch.dict(os.environ, POWER_CUT=str(cut_at)), pytest.raises(SystemExit):
        cli(*arguments)


@pytest.mark.parametrize(("flags", "kind"), [([], "Player"), (["--vec-env", "ale", "-conf", "dtqn/conv"], "Conv")])
@pytest.mark.slow
def test_train_enjoy_and_eval_with_the_defaults(flags, kind, capsys):
    flags = [*flags, "--eval-freq", 48, "--eval-episodes", 1, "--save-replay-buffer"]
    cli("train", "--env", BREAKOUT, "-n", 48, *flags, "-params", "learning_starts:16", "n_envs:2")
    network, output = f"Network: DTQN with {kind}DTQNExtractor (small)", capsys.readouterr().out
    assert network in output and "parameters, on c" in output and "48/48" in output
    run = Path(f"logs/dtqn/{BREAKOUT}_1")
    assert {"best_model.zip", "evaluations.npz", "replay_buffer.pkl", "rl_model_48_steps.zip"} < set(os.listdir(run))

    cli("enjoy", "--env", BREAKOUT, "--no-render", "-n", 5, "--load-checkpoint", 48)
    assert network in capsys.readouterr().out

    cli("eval", run, "--eval-episodes", 2, "--held-episodes", 1, "--max-steps", 60, "--json", "scores.json")
    assert "(best held)" in (output := capsys.readouterr().out) and "score doesn't drop clearly" in output
    players = json.loads(Path("scores.json").read_text())["players"]
    (cycle,) = (name for name in players if name.startswith("cycle "))
    held = {"hold NOOP", "hold FIRE", "hold LEFT", "hold RIGHT"}
    assert set(players) == {"agent", "random", *held, cycle, "agent, unrelated screens"}
    assert players["random"]["capped"] == [True, True] and json.loads(Path("scores.json").read_text())["opening"]
    cli("eval", run, "--eval-episodes", 1, "--held-episodes", 0, "--max-steps", 1, "--no-opening", "--json", "s.json")
    assert not json.loads(Path("s.json").read_text())["opening"]


@pytest.mark.parametrize(
    ("config", "game", "action", "score"),
    [
        ("dtqn", "Asteroids", "NOOP", 140),
        ("dqn/vit", "Asteroids", "FIRE", 140),
        ("dqn/vit", "SpaceInvaders", "FIRE", 285),
    ],
)
@pytest.mark.slow
def test_a_held_action_earns_the_papers_transformer_score(config, game, action, score):
    cli("train", "--env", f"{game}NoFrameskip-v4", "-conf", config, "-n", 4, "--eval-freq", -1, "-params", "n_envs:1")
    env = RunFolder(next(Path("logs").glob("*/*"))).make_env()
    assert hold_action(env, action_names(env).index(action), n_games=1).scores == [score]


def test_one_recipe_serves_every_game_and_punishes_only_lost_lives():
    games = ["PongNoFrameskip-v4", "ALE/Adventure-v5", "AsteroidsNoFrameskip-v4", BREAKOUT]
    first, *others = (read_entry(find_config("dtqn"), game)[0] for game in games)
    assert others == [first] * 3 and first["lost_life_value"] < 0 and "terminal_value" not in first


def test_env_kwargs_of_a_config_reach_every_evaluation():
    train_cartpole("--eval-freq", 600, "-params", "env_kwargs:dict(max_episode_steps=3)")
    assert np.load(CARTPOLE_RUN / "evaluations.npz")["results"].tolist() == [[3] * 5]
    cli("eval", CARTPOLE_RUN, "--json", "scores.json")
    assert json.loads(Path("scores.json").read_text())["players"]["agent"]["scores"] == [3] * 10


def test_resume_needs_no_other_flag_and_keeps_the_logs_continuous(capsys, monkeypatch):
    train_cartpole(
        "-tb", "tb", "--eval-freq", 100, "--log-interval", 1, "--env-kwargs", "max_episode_steps:5", cut_at=380
    )
    cli("eval", CARTPOLE_RUN, "--held-episodes", 0)
    assert "rl_model_200_steps.zip" in capsys.readouterr().out
    os.remove("mine.yml")
    time.sleep(1)  # TensorBoard orders its files by the second
    monkeypatch.chdir("logs")
    cli("train", "--resume", "dtqn/CartPole-v1_1")
    monkeypatch.chdir("..")
    assert "Resuming at step 200 of 600" in capsys.readouterr().out

    model = DTQN.load(CARTPOLE_RUN / "CartPole-v1.zip")
    assert (model.num_timesteps, model._n_updates, os.listdir("logs/dtqn")) == (600, (600 - 40) // 8, ["CartPole-v1_1"])
    assert load_results(str(CARTPOLE_RUN))["l"].tolist() == [5] * 120
    times = np.loadtxt(CARTPOLE_RUN / "0.monitor.csv", delimiter=",", skiprows=2)[:, 2]
    assert (np.diff(times) > 0).all()
    assert np.load(CARTPOLE_RUN / "evaluations.npz")["timesteps"].tolist() == list(range(100, 601, 100))
    (board,) = Path("tb/CartPole-v1").iterdir()
    events = EventAccumulator(str(board)).Reload()
    assert [event.step for event in events.Scalars("eval/mean_reward")] == list(range(100, 601, 100))

    cli("train", "--resume", CARTPOLE_RUN)
    assert "finished already" in capsys.readouterr().out


def test_a_run_whose_checkpoints_were_deleted_is_not_trained_over(capsys):
    train_cartpole(cut_at=300)
    shutil.rmtree(CARTPOLE_RUN / "checkpoints")
    before = {path: path.read_bytes() for path in CARTPOLE_RUN.rglob("*.*")}
    error = refused(capsys, "train", "--resume", CARTPOLE_RUN)
    assert "checkpoints are missing" in error and "rl_model_200_steps.zip" in error
    assert before == {path: path.read_bytes() for path in CARTPOLE_RUN.rglob("*.*")}


def test_any_folder_name_works(capsys):
    for _ in range(2):
        train_cartpole("-f", "logs[a]", "-tb", "tb[a]", "-n", 8)
    assert sorted(os.listdir("tb[a]/CartPole-v1")) == ["DTQN_1", "DTQN_2"]
    cli("enjoy", "--env", "CartPole-v1", "-f", "logs[a]", "--no-render", "-n", 2, "--load-last-checkpoint")
    assert "logs[a]/dtqn/CartPole-v1_2/rl_model_8_steps.zip" in capsys.readouterr().out


def test_num_threads_limits_the_emulators_too():
    with patch("sb3_dtqn.envs.threaded.AtariVectorEnv", wraps=AtariVectorEnv) as made:
        cli(
            "train",
            "--env",
            BREAKOUT,
            "-n",
            1,
            "-conf",
            "dtqn/conv",
            "--vec-env",
            "ale",
            "--num-threads",
            1,
            "--eval-freq",
            -1,
        )
    assert made.call_args.kwargs["num_threads"] == 1


def test_track_hands_the_run_to_wandb():
    with patch.dict(sys.modules, wandb=Mock()):
        train_cartpole("-n", 8, "--track", "--wandb-project-name", "mine")
        started = sys.modules["wandb"].init.call_args.kwargs
    assert (started["project"], started["config"]["saved_hyperparams"]["n_envs"]) == ("mine", 2)
    assert any(Path("runs", started["name"]).rglob("events.*"))


def test_resume_before_the_first_checkpoint_starts_again():
    train_cartpole(cut_at=100)
    cli("train", "--resume", CARTPOLE_RUN, "--device", "cpu")
    assert DTQN.load(CARTPOLE_RUN / "CartPole-v1.zip").num_timesteps == 600


def test_a_run_begun_from_a_model_resumes_without_it(capsys):
    train_cartpole("-n", 8)
    source, run = CARTPOLE_RUN / "CartPole-v1.zip", "logs/dtqn/CartPole-v1_2"
    DQN("MlpPolicy", "CartPole-v1", buffer_size=1).save("other")
    assert main(["train", "--algo", "dtqn", "--env", "CartPole-v1", "-conf", "mine.yml", "-i", "other.zip"]) == 1
    assert "--conf-file that it was trained with" in capsys.readouterr().err
    train_cartpole("-i", source, cut_at=300)
    source.unlink()
    cli("enjoy", "--env", "CartPole-v1", "--no-render", "-n", 2)
    assert "rl_model_200_steps.zip" in capsys.readouterr().out
    cli("train", "--resume", run)
    assert DTQN.load(f"{run}/CartPole-v1.zip").num_timesteps == 600


def test_resume_with_threaded_emulators():
    flags = [
        "--env",
        BREAKOUT,
        "-conf",
        "dtqn/conv",
        "-n",
        1600,
        "--vec-env",
        "ale",
        "--save-freq",
        800,
        "--eval-freq",
        -1,
        "-params",
    ]
    with patch.dict(os.environ, POWER_CUT="1500"), pytest.raises(SystemExit):
        cli("train", *flags, "n_envs:2", "callback:'tests.runs.test_launch.PowerCut'")
    cli("train", "--resume", f"logs/dtqn/{BREAKOUT}_1")
    assert 800 < load_results(f"logs/dtqn/{BREAKOUT}_1")["l"].sum() / 4 <= 1600


@pytest.mark.parametrize(
    ("number", "vec_env", "status"), [(signal.SIGTERM, "dummy", -15), (signal.SIGINT, "subproc", 130)]
)
@pytest.mark.slow
def test_a_signal_checkpoints_first_and_a_second_process_is_refused(number, vec_env, status, capsys):
    Path("mine.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 1e9}")
    command = [sys.executable, "-m", "sb3_dtqn", "train", "--algo", "dtqn", "--env", "CartPole-v1", "-conf", "mine.yml"]
    monitor = CARTPOLE_RUN / "0.monitor.csv"
    process = subprocess.Popen(
        [*command, "--vec-env", vec_env, "--save-freq", "100000000", "--eval-freq", "-1"],
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell would have it ignored
    )
    try:
        while not (monitor.exists() and monitor.stat().st_size > 200):
            assert process.poll() is None
            time.sleep(0.05)
        assert main(["train", "--resume", str(CARTPOLE_RUN)]) == 1
        assert "Another process is training" in capsys.readouterr().err
        os.killpg(process.pid, number)  # to the whole group, as a terminal sends it
        assert process.wait(60) == status
    finally:
        process.kill()
    assert CheckpointFolder(CARTPOLE_RUN).steps()[0] >= load_results(str(CARTPOLE_RUN))["l"].sum() > 0
    assert not (CARTPOLE_RUN / "CartPole-v1.zip").exists()


@pytest.mark.slow
def test_training_survives_kill_9():
    assert "3 kills" in python(ROOT / "benchmarks/crashes.py", "--kills", 3)


def test_tuning_and_trial_0_keep_the_configs_policy_kwargs():
    Path("mine.yml").write_text(
        "default: {policy: MlpPolicy, n_timesteps: 20, policy_kwargs: dict(activation_fn=nn.Tanh)}"
    )
    common = [
        "train",
        "--algo",
        "dqn",
        "--env",
        "CartPole-v1",
        "-conf",
        "mine.yml",
        "--storage",
        "s.log",
        "--study-name",
        "s",
    ]
    cli(*common, "-optimize", "--n-trials", 1, "--no-optim-plots", "--optimization-log-path", "trials")
    cli(*common, "--trial-id", 0)
    trial, again = DQN.load("trials/trial_0/best_model.zip"), DQN.load("logs/dqn/CartPole-v1_1/CartPole-v1.zip")
    assert trial.policy.activation_fn.__name__ == "Tanh"
    assert (again.gamma, again.policy_kwargs) == (trial.gamma, trial.policy_kwargs)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_on_windows(encoding):
    Path("mine.yml").write_text(CARTPOLE, encoding=encoding, newline="\r\n")
    cli("train", "--algo", "dqn", "--env", "CartPole-v1", "-conf", "mine.yml", "-n", 8)
    assert RunFolder("logs/dqn/CartPole-v1_1").config["learning_rate"] == 0.001


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train -conf paper/vat", "paper/vit"),
        ("train -conf mine.yml", "--algo dqn or --algo dtqn"),
        ("train --algo dqn -conf mine.yml", "isn't valid YAML"),
        ("train --algo qrdqn", "give one with --conf-file"),
        ("train --env BrekoutNoFrameskip-v4", "maybe meant Breakout"),
        ("train --env breakout", "maybe meant BreakoutNoFrameskip-v4"),
        ("train -conf dqn/vit --env Acrobot-v1", "no settings for Acrobot-v1"),
        ("train -params n_envs:1 lerning_rate:1", "lerning_rate"),
        ("train -params policy:CnnPolicy", "needs inner quotes"),
        ("train --vec-env ale -params env_wrapper:'rl_zoo3.wrappers.FrameSkip'", "runs no Python wrappers"),
        ("train -n 0", "-n must be"),
        ("train --device gpu", "--device takes"),
        ("train --gym-packages nope", "nope"),
        ("train -params n_envs:1 batch_size:0", "batch_size"),
        ("train -params n_envs:1 buffer_size:0", "buffer_size"),
        ("train -params frame_stack:0", "frame_stack must be"),
        ("train -params n_envs:0", "n_envs must be"),
        ("train -params learning_rate:'fast'", "learning_rate must be"),
        ("train -params learning_rate:'cos_1e-3'", "or lin_1e-4"),
        ("train -params learning_rate:'lin_-1'", "learning_rate must be"),
        ("train --resume nowhere", "isn't a run folder"),
        ("train --resume nowhere --seed 5", "can't take: --seed 5"),
        ("eval .", "isn't a run folder"),
        ("enjoy", "no run of SpaceInvaders"),
    ],
)
def test_bad_input_gets_one_clear_error_and_leaves_no_run(arguments, message, capsys):
    Path("mine.yml").write_text("a: [")
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err
    assert not list(Path().glob("logs/*/*"))
