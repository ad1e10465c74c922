"""Ways in which work was lost or a figure was wrong, which cut across the packages."""

import copy
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import optuna
import pytest
import torch as th
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_dtqn import DTQN, EpisodeEpsilonCallback, RowDTQNExtractor, load_agent, make_agent, make_atari
from sb3_dtqn.agents import layout
from sb3_dtqn.evaluation.baselines import play_baselines
from sb3_dtqn.evaluation.play import as_scored, play
from sb3_dtqn.files import atomic_write
from sb3_dtqn.runs.tuning import open_storage
from sb3_dtqn.viewing.export import export_onnx
from tests.callbacks.test_checkpoint import At
from tests.helpers import BREAKOUT, ROOT, SPACES, Toy, cli, images, refused, small, weights


def interrupt():
    raise KeyboardInterrupt


def test_exploration_falls_only_once_the_wait_for_rewards_is_over():
    env, rates = Toy(reward=0.0), {}
    model = small(DTQN, env, warm_up_rewards=1, exploration_fraction=0.5, exploration_final_eps=0.0)
    notes = [At(step, lambda step=step: rates.update({step: model.exploration_rate})) for step in (80, 111, 141)]
    model.learn(200, [At(80, lambda: setattr(env, "reward", 1.0)), *notes])
    assert list(rates.values()) == pytest.approx([1, 0.5, 0], abs=0.02)


def test_an_interruption_does_not_freeze_epsilon():
    model = small(DQN, Toy(), exploration_final_eps=0.05)
    with pytest.raises(KeyboardInterrupt):
        model.learn(100, [EpisodeEpsilonCallback(), At(30, interrupt)])
    assert model.learn(40).exploration_rate == 0.05


def test_a_deep_copy_runs_its_own_callbacks():
    model = make_agent(Toy, callback="sb3_dtqn.EpisodeEpsilonCallback", buffer_size=100)
    twin = copy.deepcopy(model)
    before = dict(vars(model))
    twin.learn(40)
    assert vars(model).keys() == before.keys() and model.exploration_schedule is before["exploration_schedule"]
    assert (model.num_timesteps, twin.num_timesteps, twin.exploration_rate) == (0, 40, 1)


@pytest.mark.parametrize(
    ("n_envs", "settings", "cause"), [(4, {}, "n_envs=1"), (1, dict(lost_life_value=-1), "without lost_life_value")]
)
def test_a_buffer_that_does_not_fit_is_refused_at_the_load(n_envs, settings, cause):
    small(DTQN, Toy()).learn(8).save_replay_buffer("buffer")
    model = small(DTQN, make_vec_env(Toy, n_envs), **settings)
    with pytest.raises(ValueError, match=cause):
        model.load_replay_buffer("buffer")
    assert model.learn(32).replay_buffer.size() == 32 // n_envs


def test_fine_tuning_starts_as_the_same_agent():
    agent = ROOT / "tests/released/91b4e64.tar.xz"
    subprocess.run(["tar", "-xf", agent, f"./{BREAKOUT}.safetensors"], check=True)
    old = load_agent(f"{BREAKOUT}.safetensors", device="cpu")
    old.q_net.habit.copy_(th.tensor([0, 0, 9, 0]))
    record, tensors = layout.read(f"{BREAKOUT}.safetensors")
    Path("right.safetensors").write_bytes(layout.encode(record, {**tensors, "q_net.habit": old.q_net.habit}))
    settings = ["n_envs:2", "n_bins:21", "learning_starts:60", "learning_rate:1e-12"]
    flags = ["-n", 100, "--eval-freq", -1, "--save-replay-buffer", "-params", *settings]
    cli("train", "--env", BREAKOUT, "-i", "right.safetensors", *flags)
    new = DTQN.load(f"logs/dtqn/{BREAKOUT}_1/{BREAKOUT}.zip", device="cpu")
    new.load_replay_buffer(f"logs/dtqn/{BREAKOUT}_1/replay_buffer.pkl")
    frames = th.from_numpy(old.env.reset())
    th.testing.assert_close(new.q_net(frames), old.q_net(frames), atol=1e-3, rtol=0)
    assert (new.replay_buffer.actions[:50] == 2).mean() > 0.9


def test_a_recurrent_policy_keeps_its_state_within_a_game_only():
    model, given = RecurrentPPO("MlpLstmPolicy", Toy(), device="cpu"), []
    predict = model.predict
    model.predict = lambda *seen, state=None, **how: given.append(state is not None) or predict(*seen, state, **how)
    play(env := make_vec_env(Toy), as_scored(model, env), 2)
    assert given == [False, True, True, True, True] * 2


def test_ppo_samples_on_atari_and_leaves_the_global_generator_alone():
    env = make_atari(BREAKOUT, observation="sprites")
    model = PPO("MlpPolicy", env, device="cpu")
    model.policy.action_net.weight.data.zero_()
    before = th.get_rng_state()
    first, second = (play(env, as_scored(model, env), 1, 0, 60).action_counts for _ in range(2))
    assert first == second and min(first) > 5 and th.equal(th.get_rng_state(), before)


def test_blind_players_that_never_finish_get_few_games(monkeypatch):
    monkeypatch.setattr("sb3_dtqn.evaluation.baselines.MAX_STEPS", 2_000)
    players = play_baselines(make_vec_env(lambda: Toy(length=-1)), 10, 3, 2_000, 0)
    assert [games.lengths for games in players.values()] == [[2_000]] * 4


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs job control")
@pytest.mark.slow
def test_a_suspension_spends_no_time():
    code = "import runpy, time; clock = runpy.run_path(%r)['CLOCKS']['wall']; start = clock(); print(flush=True)\n"
    code += "input(); time.sleep(2.5); print(clock() - start)"
    command = [sys.executable, "-c", code % str(ROOT / "sb3_dtqn/callbacks/clocks.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        start = time.perf_counter()
        process.send_signal(signal.SIGSTOP)
        time.sleep(3)
        process.send_signal(signal.SIGCONT)
        counted = float(process.communicate("\n")[0])
    assert 2.4 < counted < time.perf_counter() - start - 2


def test_any_key_may_name_an_onnx_input_and_the_file_holds_no_path():
    keys = ["view", "linear", "cat", "q_values"]
    model = small(DTQN, Toy(gym.spaces.Dict(dict.fromkeys(keys, SPACES["box"]))), "MultiInputPolicy")
    export_onnx(model, Path("q.onnx"), {"frame_stack": 4})
    session, values = onnxruntime.InferenceSession("q.onnx"), {key: th.rand(3, 2, 3) for key in keys}
    inputs = {key.replace("q_values", "q_values_input"): value.numpy() for key, value in values.items()}
    np.testing.assert_allclose(session.run(["q_values"], inputs)[0], model.q_net(values).detach(), atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"]) == {"frame_stack": 4}
    assert b".py" not in Path("q.onnx").read_bytes()


@pytest.mark.parametrize("algorithm", [DQN, DTQN])
def test_a_model_with_a_compiled_extractor_loads(algorithm):
    model = small(algorithm, Toy(SPACES["box"]), policy_kwargs=dict(features_extractor_class=RowDTQNExtractor))
    model.q_net.features_extractor = th.compile(model.q_net.features_extractor, backend="eager")
    model.set_parameters(model.get_parameters())
    model.save("model")
    assert th.equal(weights(algorithm.load("model", device="cpu")), weights(model))


def finished_run():
    cli("train", "--env", "CartPole-v1", "-n", 40, "--save-freq", 20, "--eval-freq", -1, "--no-progress")
    return Path("logs/dtqn/CartPole-v1_1")


def test_a_run_whose_final_model_is_damaged_is_extended_from_its_checkpoint():
    (final := finished_run() / "CartPole-v1.zip").write_bytes(b"torn")
    with pytest.warns(UserWarning, match=r"CartPole-v1.zip is damaged"):
        cli("train", "--resume", final.parent, "-n", 80)
    assert DTQN.load(final).num_timesteps == 80


def test_the_model_that_a_run_finished_with_outlives_a_resume_from_before_it():
    run = finished_run()
    cli("train", "--resume", run, "-n", 48)
    kept = (run / "rl_model_40_steps.zip").read_bytes()
    for name in ("CartPole-v1.zip", "checkpoints/48.json", "checkpoints/40.json"):
        (run / name).unlink()
    cli("train", "--resume", run, "-n", 100)
    assert (run / "rl_model_40_steps.zip").read_bytes() == kept


def test_scores_of_another_epsilon_are_not_ranked_and_stale_ones_are_named(capsys):
    for config, epsilon in (("dtqn", 0), ("dtqn/no-attention", 0.5)):
        cli("train", "--env", "CartPole-v1", "-conf", config, "-n", 40, "--eval-freq", -1, "--no-progress")
        run = max(Path("logs/dtqn").iterdir())
        cli("eval", run, "--epsilon", epsilon, "--held-episodes", 0, "--json", run / "scores.json")
    cli("report", "logs")
    assert "can't be ranked" in capsys.readouterr().out and "at epsilon 0.5" in Path("logs/report.md").read_text()
    cli("train", "--resume", run, "-n", 80)
    cli("report", "logs")
    assert "scores step 40: run eval again" in Path("logs/report_runs.csv").read_text()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs links and pipes")
def test_writing_goes_through_a_link_and_a_pipe():
    Path("link").symlink_to("target")
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as threads:
        piped = threads.submit(Path("pipe").read_bytes)
        for name in ("link", "pipe"):
            with atomic_write(name) as file:
                file.write(b"scores")
    assert piped.result() == Path("target").read_bytes() == b"scores"
    assert Path("link").is_symlink() and Path("pipe").is_fifo()


def test_threads_may_sample_one_buffer():
    buffer = small(DTQN, Toy(images(4, 64, 64)), learning_starts=10**6, n_steps=1).learn(40).replay_buffer
    frames = {frame.tobytes() for frame in buffer.observations[:40, 0]}
    with ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(lambda _: buffer.sample(16).observations.numpy(), range(60)))
    assert {frame.tobytes() for batch in batches for frame in batch} <= frames


def test_a_search_goes_on_after_a_torn_line_and_begins_with_the_config_itself():
    tune = ["tune", "--env", "CartPole-v1", "-n", 40, "--n-evaluations", 1, "--n-trials", 1, "--no-progress"]
    cli(*tune)
    with open(journal := "logs/dtqn/CartPole-v1-dtqn.log", "a") as file:
        file.write('{"op_code": 4, "worker')
    cli(*tune)
    first, second = optuna.load_study(study_name=None, storage=open_storage(journal)).trials
    assert first.user_attrs["config"]["learning_rate"] == "lin_2e-3" and not first.params and second.params


def test_a_failed_allocation_names_the_settings_that_take_memory(monkeypatch, capsys):
    monkeypatch.setattr(DTQN, "learn", lambda *_, **__: th.empty(2**50))
    assert "Memory ran out: lower batch_size" in refused(capsys, "train", "--env", "CartPole-v1", "-n", 8)
