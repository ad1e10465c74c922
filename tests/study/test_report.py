import ast
import csv
import json
import platform
import re
import runpy
import tarfile
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import yaml

import sb3_dtqn
from sb3_dtqn.report.finding import read_records
from sb3_dtqn.report.tables import make_tables
from sb3_dtqn.runs.folder import RunFolder
from tests.helpers import BREAKOUT, ROOT, cli, python, refused, small

HEADER = '#{"t_start": 100.0, "env_id": "x"}\nr,l,t\n'


def fake_run(name="mine", env=BREAKOUT, seed=1, scores=None, actions=(5, 5), monitor="1,400,1\n", **config):
    """A run folder as the zoo and `eval --json` leave it, but for the model."""
    args = dict(algo="dqn", env=env, seed=seed, conf_file=f"{name}.yml", n_timesteps=-1)
    env = env.replace("/", "-")
    run = Path(f"logs/dqn/{env}_{len(list(Path('logs/dqn').glob('*'))) + 1}")
    (run / env).mkdir(parents=True)
    (run / env / "args.yml").write_text(yaml.dump(OrderedDict(args)))
    (run / env / "config.yml").write_text(yaml.dump(OrderedDict(env_wrapper=["AtariWrapper"], **config)))
    (run / "0.monitor.csv").write_text(HEADER + monitor)
    if scores:
        (run / f"{env}.zip").touch()
        games = dict(scores=scores, lengths=[1] * len(scores), capped=[False], action_counts=actions)
        (run / "scores.json").write_text(json.dumps(dict(format=1, steps=100, players=dict(agent=games))))
    return run


def table(name):
    with open(f"logs/report_{name}.csv", newline="") as file:
        return list(csv.DictReader(file))


def methods():
    return Path("logs/report.md").read_text().split("## Methods\n\n")[1].splitlines()[0]


@pytest.mark.filterwarnings("ignore:Leaving .*zip")
def test_scores_flags_and_statistics():
    for seed in (1, 2, 3):
        for env, human in ((BREAKOUT, 30.5), ("PongNoFrameskip-v4", 14.6)):
            fake_run("good", env, seed, [human - seed, human + seed])
            fake_run("stuck", env, seed, [0], actions=(99, 1))
    fake_run("lonely", scores=[3])
    cli("report", "logs")
    good, stuck = table("scores")[:2]
    assert [good[name] for name in ("seeds", "lowest", "highest", "mean", "flags")] == ["3", "27.5", "33.5", "30.5", ""]
    assert stuck["flags"] == "3 collapsed"
    assert {"player": "human (published)", "mean": "30.5"}.items() <= table("scores")[6].items()
    overall = {row["config"]: row for row in table("iqm") if row["game"].startswith("all")}
    assert float(overall["dqn/good"]["iqm"]) == pytest.approx(1)
    assert (overall["dqn/lonely"]["iqm"], overall["dqn/lonely"]["note"]) == ("", "too few seeds")
    assert [row["probability"] for row in table("improvement")] == ["1.0", "", ""]
    page = Path("logs/report.html").read_text()
    assert page.count("data:image/svg+xml") == 6 and "http" not in page  # two for each game, the IQM and the profiles
    assert (
        "dqn/good leads across 2 games, and the 95% interval of its lead is above zero" in page
        and "same settings: dqn/lonely" in page
    )
    linked = {Path("logs", name) for name in re.findall(r'href="([^#].*?)"', page)}
    assert linked == set(Path("logs").glob("report_*"))
    assert Counter(path.suffix for path in linked) == {".pdf": 6, ".csv": 7, ".tex": 8}
    pdf = Path("logs/report_iqm.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


@pytest.mark.parametrize("tail", ["", "7,4", "7,400,3", "\0\0\0"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_half_written_monitor_file(tail, newline):
    run = fake_run()
    (run / "0.monitor.csv").write_text(HEADER + "1,400,1.5\n5,800,4\n" + tail, newline=newline)
    (run / "1.monitor.csv").write_text(HEADER.replace("100", "101") + "3,40,1\n")
    (run / "2.monitor.csv").write_text(HEADER[:9])
    with pytest.warns(UserWarning, match="monitor.csv"):
        (record,) = read_records(Path("logs"))
    assert record.curve.tolist() == [[100, 1.5, 1], [110, 2, 3], [310, 4, 5]]
    assert (record.status, record.steps_per_second) == ("unfinished", 3 * 300 / 4)  # three environments in step
    assert record.note.endswith("2.monitor.csv ends before its header does. ")
    assert ("left out: 5" in record.note) == tail.startswith("7")


def test_other_settings_and_repeated_seeds_are_not_pooled():
    for seed, gamma in ((1, 0.9), (1, 0.9), (2, 0.5)):
        fake_run(seed=seed, gamma=gamma)
    cli("report", "logs")
    assert [(row["player"], row["seeds"]) for row in table("scores")[:2]] == [("dqn/mine", "1"), ("dqn/mine (2)", "1")]


def test_a_name_with_several_settings_is_compared_game_by_game():
    for env, steps in ((BREAKOUT, 1), (BREAKOUT, 100), ("PongNoFrameskip-v4", 100)):
        fake_run(env=env, n_timesteps=steps)
    cli("report", "logs")
    assert {row["game"] for row in table("iqm")} == {BREAKOUT, "PongNoFrameskip-v4"}


def test_the_frames_of_resets_do_not_cost_a_run_its_final_scores():
    run = fake_run(scores=[7], monitor="1,200,1\n2,280,2\n")  # 120 steps by the monitor
    small().learn(100).save(run / f"{BREAKOUT}.zip")
    (record,) = read_records(Path("logs"))
    assert (record.scores["final model"], record.steps, record.curve[-1, 0]) == ([7], 100, 100)


def test_users_text_stays_text():
    fake_run("<img src=x onerror=f()>|$\\frac$", env="=SUM(1)")
    args = next(Path().glob("logs/*/*/*/args.yml"))
    args.with_name("config.yml").write_text("a: !!python/object/apply:os.mkdir [ran]")
    cli("report", "logs")
    assert "<img src=x" not in Path("logs/report.html").read_text()
    assert "&lt;img src=x onerror=f()&gt;\\|" in Path("logs/report.md").read_text()
    assert table("runs")[0]["game"] == "'=SUM(1)"
    assert not Path("ran").exists()
    assert "We trained dqn/&lt;img src=x onerror=f()&gt;\\|\\$\\\\frac\\$ on =SUM(1)." in methods()
    escaped = r"We trained dqn/\textless{}img src=x onerror=f()\textgreater{}\textbar{}\$\textbackslash{}frac\$ on"
    assert escaped in Path("logs/report_methods.tex").read_text()


@pytest.mark.slow
def test_a_real_run_of_the_stock_zoo():
    switching = "callback:{'sb3_dtqn.LossSwitchCallback':dict(window=10,cooldown=0,flat_tolerance=99,spike_ratio=1e30)}"
    flags = ["-n", 300, "--seed", 0, "--eval-freq", 300, "-params", "learning_starts:0", "gradient_steps:10", switching]
    python("-m", "rl_zoo3.train", "--algo", "dqn", "--env", "CartPole-v1", *flags)
    cli("report", "logs", "--out", "logs")
    (run,), (scores,) = table("runs"), table("scores")
    assert (run["status"], run["source"], run["loss_switches"]) == ("finished", "last evaluation", "1")
    assert int(scores["parameters"]) == 5 * 256 + 257 * 256 + 257 * 2
    assert "a budget of 300 steps, and took 512 steps. It used the environment's own observations." in methods()
    assert {row["setting"]: row["value"] for row in table("settings")}["n_timesteps"] == "300"
    assert "used DQN and a network of 67,586 parameters, without attention between tokens" in methods()
    assert "last evaluation in training, over 5 episodes" in methods() and "game" not in methods()
    assert (
        f"Python {platform.python_version()}, and left no record of the version of sb3\\_dtqn or ale-py." in methods()
    )
    assert Path("logs/report_curves_CartPole-v1_evaluation.pdf").exists()


def test_speed_counts_the_steps_of_unfinished_games():
    run = fake_run(monitor="")
    (run / "checkpoints").mkdir()
    (run / "checkpoints/900.json").write_text(json.dumps(dict(run=dict(steps=900, seconds=4.5))))
    assert read_records(Path("logs"))[0].steps_per_second == 200
    (run / "0.monitor.csv").write_text(HEADER + "1,400,0.1\n")
    assert read_records(Path("logs"))[0].steps_per_second == 200


@pytest.mark.filterwarnings("ignore:Leaving .*zip")
def test_capped_games_are_flagged():
    scores = fake_run(scores=[0, 0]) / "scores.json"
    scores.write_text(scores.read_text().replace("[false]", "[true, true]"))
    cli("report", "logs")
    assert table("scores")[0]["flags"] == "2 capped games"


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "1.5,400,2\n",
        '"#{""t_start"": 100.0"," ""env_id"": ""x""}",\n"r","l","t"\n"1.5","400","2"\n,,\n',
        HEADER.replace("r,l,t", "T; L; R") + "2; 400; 1.5\n",
    ],
)
def test_a_monitor_file_as_a_spreadsheet_saves_it(text):
    run = fake_run()
    (run / "0.monitor.csv").rename(run / "0.monitor.CSV").write_text(text)
    (record,) = read_records(Path("logs"))
    assert (record.curve.tolist(), record.note) == ([[100, 2, 1.5]], "")


@pytest.mark.parametrize("line", ["1,5,400,2", "1,400.5,2", "1,-4,2", "1,400", "nan,400,2"])
def test_a_line_that_is_no_game_is_named(line):
    fake_run(monitor=f"1,400,1\n{line}\n")
    with pytest.warns(UserWarning, match="0.monitor.csv has lines .* left out: 4"):
        assert read_records(Path("logs"))[0].curve.tolist() == [[100, 1, 1]]


@pytest.mark.parametrize("foreign", ['{"name": "x"}', "[1]", '{"format": 7}', '{"format": "csv"}', ""])
def test_cut_off_and_foreign_files_cost_only_themselves(foreign):
    fake_run()
    args = fake_run(seed=2) / BREAKOUT / "args.yml"
    args.write_text(args.read_text()[:70])
    Path("logs/study.json").write_text(foreign)
    with pytest.warns(UserWarning) as caught:
        whole, cut = read_records(Path("logs"))
    assert "study.json" in str(caught[0].message) and "args.yml is damaged or cut off" in cut.note
    assert whole.curve.tolist() == [[100, 1, 1]] and len(cut.curve) == 1


def test_bad_input_is_named(capsys):
    assert "There is no run" in refused(capsys, "report", ".")
    assert "isn't a folder" in refused(capsys, "report", "nowhere")
    (fake_run() / "scores.json").write_text('{"format": 99}')
    assert "upgrade" in refused(capsys, "report", "logs")


def rows(root, name):
    return next(table.rows for table in make_tables(read_records(Path(root))) if table.name == name)


def change_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_blind_players_and_the_blanked_screen():
    run = fake_run(scores=[50])
    (run / f"{BREAKOUT}.zip").unlink()
    means = {"agent": 50, "random": 1, "hold FIRE": 2, "hold UP": 9, "cycle UP FIRE": 3, "agent, blanked screen": 20}
    games = {name: dict(scores=[mean], lengths=[1], capped=[False], action_counts=[1]) for name, mean in means.items()}
    change_json(run / "scores.json", players=games)
    shown = [(row["player"], row["mean"]) for row in rows("logs", "scores")[:5]]
    assert shown[:2] == [("dqn/mine", 50), ("dqn/mine, blanked screen", 20)]
    assert shown[2:] == [("random", 1), ("hold FIRE", 2), ("cycle UP FIRE", 3)]  # the first held, not the luckiest
    assert rows("logs", "means")[1].items() >= {"player": "best blind player", "mean": 3}.items()


def test_runs_with_a_budget_of_minutes():
    for seed, steps, minutes in ((1, 100, 1), (2, 150, 1), (3, 300, 2)):
        run = fake_run(seed=seed, scores=[7], monitor="1,400,45\n2,400,90\n", n_timesteps=seed)
        (run / f"{BREAKOUT}.zip").unlink()
        args = dict(algo="dqn", env=BREAKOUT, seed=seed, conf_file="mine.yml", minutes=minutes, clock="cpu")
        (run / BREAKOUT / "args.yml").write_text(yaml.dump(args))
        change_json(run / "scores.json", steps=steps)
        (run / "time.json").write_text(json.dumps(dict(clock="cpu", steps=steps, seconds=dict(cpu=60 * minutes))))
    first = read_records(Path("logs"))[0]
    assert (first.curve.tolist(), first.steps_per_second) == ([[50, 30, 1], [100, 60, 2]], 100 / 60)
    assert first.budget == "1 minute of cpu time"
    assert [list(row.values())[1:] for row in rows("logs", "training")] == [
        ["dqn/mine", 2, 100, 150, 1, "cpu"],
        ["dqn/mine (2)", 1, 300, 300, 2, "cpu"],
    ]


def scored_run(name="mine", seed=1, **scoring):
    """Finished and scored, with the model deleted."""
    run = fake_run(name, seed=seed, scores=[seed, seed + 2], n_timesteps=100)
    (run / f"{BREAKOUT}.zip").unlink()
    change_json(run / "scores.json", epsilon=0.01, max_steps=27000, opening=True, **scoring)
    return run


def test_the_methods_come_from_the_runs_files():
    versions = {
        "sb3_dtqn": "7",
        "Stable-Baselines3": "6",
        "PyTorch": "5",
        "Gymnasium": "4",
        "ale-py": "3",
        "Python": "2",
    }
    machine = dict(versions=versions, cpu="Z80", cores=8, threads=2, device="Voodoo 2")
    for seed in (1, 2, 3):
        run = scored_run(seed=seed, env_changes={})
        (run / "time.json").write_text(json.dumps(dict(clock="cpu", steps=100, seconds=dict(cpu=6), machine=machine)))
        np.savez(run / "evaluations.npz", timesteps=[50, 100], results=[[0, 2], [4, 6 * seed]])
    cli("report", "logs")
    assert Path("logs/report_methods.tex").read_text().splitlines()[1] == (
        "We trained dqn/mine on BreakoutNoFrameskip-v4. Each configuration used seeds 1, 2 and 3. "
        "Each run had a budget of 100 steps. It observed pixels. "
        "It had no sticky actions in training and scoring. "
        "It was scored by the mean raw return of the final model over 2 games, with epsilon 0.01, "
        "a cap of 27,000 steps per game and an opening of random actions. "
        "We report means over seeds with their standard errors and, given at least 3 seeds, the interquartile mean "
        r"(IQM) with 95\% percentile intervals from a stratified bootstrap of 5,000 resamples "
        "(Agarwal et al., 2021, arXiv:2108.13264). "
        r"Each run used sb3\_dtqn 7, Stable-Baselines3 6, PyTorch 5, Gymnasium 4, ale-py 3 and Python 2. "
        "It trained on Z80 (logical cores: 8, PyTorch threads: 2) with Voodoo 2."
    )
    assert read_records(Path("logs"))[1].evaluations.tolist() == [[50, 1], [100, 8]]
    page = Path("logs/report.html").read_text()
    figures, tables = re.findall("<figcaption>(.*?) <a", page), re.findall("<p>(.*?) <a [^>]*>CSV", page)
    assert (len(figures), len(tables)) == (5, 6)
    assert all(caption.endswith(" Each run had a budget of 100 steps.") for caption in figures + tables)
    assert figures[2].startswith("Scores on BreakoutNoFrameskip-v4 in evaluation, by steps.")


def test_a_run_records_its_own_machine():
    Path("mine.yml").write_text("CartPole-v1: {policy: MlpPolicy, n_timesteps: 20}")
    cli("train", "--algo", "dqn", "--env", "CartPole-v1", "-conf", "mine.yml", "--eval-freq", -1, "--device", "cpu")
    (record,) = read_records(Path("logs"))
    assert json.loads(Path("logs", record.folder, "time.json").read_text())["format"] == 1
    assert list(record.versions) == ["sb3_dtqn", "Stable-Baselines3", "PyTorch", "Gymnasium", "ale-py", "Python"]
    assert (record.versions["sb3_dtqn"], record.versions["Python"]) == (sb3_dtqn.__version__, platform.python_version())
    assert re.fullmatch(r".+ \(logical cores: \d+, PyTorch threads: \d+\) with no GPU", record.hardware)


def test_a_model_without_system_info_and_an_empty_evaluation_file():
    run = fake_run()
    small().save("model.zip")
    with zipfile.ZipFile("model.zip") as source, zipfile.ZipFile(run / f"{BREAKOUT}.zip", "w") as copy:
        for name in ("data", "policy.pth"):
            copy.writestr(name, source.read(name))
    np.savez(run / "evaluations.npz", timesteps=[], results=[])
    (record,) = read_records(Path("logs"))
    assert (record.versions, record.hardware, record.evaluations.shape, record.note) == ({}, "", (0, 2), "")


def test_scores_from_a_changed_environment_are_not_ranked_with_others(capsys):
    for seed in (1, 2, 3):
        scored_run("plain", seed)
        scored_run("changed", seed, env_changes={"repeat_action_probability": 0.25, "mode": 4})
    cli("report", "logs")
    assert "can't be ranked" in capsys.readouterr().out and "<b>" not in Path("logs/report.html").read_text()
    assert "The runs of dqn/changed had no sticky actions in training. " in methods()
    assert (
        "The runs of dqn/changed were scored by the mean raw return of the final model over 2 games, with epsilon "
        "0.01, a cap of 27,000 steps per game and an opening of random actions, in an environment changed from that "
        r"of training by mode=4, repeat\_action\_probability=0.25."
    ) in methods()


def test_the_kind_of_observation_is_read_from_a_runs_settings():
    for config in ({}, {"env_wrapper": ["sb3_dtqn.AtariSprites"]}, {"env_kwargs": {"obs_type": "ram"}}):
        (fake_run() / BREAKOUT / "config.yml").write_text(yaml.dump(config))
    seen = [(run.atari, run.pixels, run.sprites) for run in read_records(Path("logs"))]
    assert seen == [(True, True, False), (True, False, True), (True, False, False)]


def test_a_study_reports_the_same_without_its_models():
    with tarfile.open(ROOT / "tests/released/94120ff.tar.xz") as archive:
        archive.extractall("whole", filter="data")
    runpy.run_path(ROOT / "benchmarks/keep_results.py")["keep_results"](Path("whole/study"), Path("kept/study"))
    assert {path.suffix for path in Path("kept").rglob("*.*")} == {".json", ".yml", ".csv"}
    for name in ("whole", "kept"):
        cli("report", f"{name}/study", "--out", f"{name}/report", "--single-seeds")
    whole, kept = (
        {path.name: path.read_bytes() for path in Path(name, "report").iterdir()} for name in ("whole", "kept")
    )
    # Runs of that release noted their versions in their models alone.
    versions = (
        "used Stable-Baselines3 2.9.2, PyTorch 2.13.0+cpu, Gymnasium 1.4.0 and Python 3.11.7, "
        "and left no record of the version of {} or ale-py"
    )
    for file, name in (("report.html", "sb3_dtqn"), ("report.md", r"sb3\_dtqn"), ("report_methods.tex", r"sb3\_dtqn")):
        assert versions.format(name).encode() in whole[file]
        whole[file] = whole[file].replace(
            versions.format(name).encode(), b"used software whose versions were not recorded"
        )
        assert b"67 parameters, without attention between tokens." in whole[file]  # which the weights tell
        whole[file] = whole[file].replace(b", without attention between tokens", b"")
    assert whole == kept and b"thin lines" in kept["report.html"]

    for path in Path("whole/study").rglob("*.zip"):  # deleting them loses only what the models alone know
        path.unlink()
    assert rows("whole/study", "scores") == [{**row, "parameters": None} for row in rows("kept/study", "scores")]


def test_the_agent_that_a_run_began_from_is_named():
    flags = ["-n", 4, "--eval-freq", 4, "--eval-episodes", 1, "--env-kwargs", "max_num_frames_per_episode:200"]
    cli("train", "--env", BREAKOUT, "-i", "trained/Breakout", *flags, "-params", "n_envs:1")
    cli("report", "logs")
    steps = sb3_dtqn.load_agent("trained/Breakout").num_timesteps
    began = (
        f"began from the agent trained/Breakout, whose own run took {steps:,} steps, and then had a budget of 4 steps"
    )
    assert began in methods() and began in Path("logs/report_means.tex").read_text()
    assert {row["setting"]: row["value"] for row in table("settings")}["trained_agent_steps"] == str(steps)


def test_the_methods_and_the_settings_give_the_environment_that_was_run():
    wrappers = "env_wrapper:[{'gymnasium.wrappers.ReshapeObservation':dict(shape=(4,))}]"
    settings = ["frame_stack:2", "normalize:True", "terminal_value:-0.00025", wrappers]
    cli("train", "--env", "CartPole-v1", "-n", 8, "--env-kwargs", "max_episode_steps:7", "-params", *settings)
    cli("eval", "logs/dtqn/CartPole-v1_1", "--held-episodes", 0, "--json", "logs/dtqn/CartPole-v1_1/scores.json")
    cli("report", "logs")
    said = methods().replace("\\", "")
    assert "own observations" not in said and "a cap of 7 steps per episode" in said
    assert (
        "had an environment made with max_episode_steps=7, under the wrapper ReshapeObservation(shape=(4,)), "
        "VecNormalize and a stack of the last 2 observations."
    ) in said
    shown = {row["setting"]: ast.literal_eval(row["value"]) for row in table("settings")}
    assert shown == {"algo": "dtqn", **RunFolder("logs/dtqn/CartPole-v1_1").config}


@pytest.mark.parametrize(
    ("env", "config", "scoring", "cap"),
    [
        ("CartPole-v1", {}, {}, 500),
        ("Unregistered-v0", {}, dict(registered_limit=30), 30),
        ("CartPole-v1", {}, dict(env_changes=dict(max_episode_steps=900)), 900),
        (BREAKOUT, dict(env_wrapper=["AtariWrapper"], env_kwargs=dict(max_episode_steps=400)), {}, 100),
        ("ALE/Pong-v5", dict(env_wrapper="sb3_dtqn.AtariSprites"), dict(max_steps=10**6), 27_000),
        (BREAKOUT, dict(env_wrapper=["AtariSprites", {"wrappers.TimeLimit": dict(max_episode_steps=50)}]), {}, 50),
    ],
)
def test_the_cap_is_the_lowest_that_applied(env, config, scoring, cap):
    run = fake_run(env=env, scores=[1])
    (run / f"{env.replace('/', '-')}.zip").unlink()
    next(run.rglob("config.yml")).write_text(yaml.dump(config))
    change_json(run / "scores.json", **{"max_steps": 27_000, **scoring})
    assert read_records(Path("logs"))[0].protocol["max_steps"] == cap


def test_the_scores_of_another_environment_or_a_longer_run_are_left_out():
    run = fake_run(scores=[7])
    small().learn(100).save(run / f"{BREAKOUT}.zip")
    change_json(run / "scores.json", env="PongNoFrameskip-v4")
    with pytest.warns(UserWarning, match="it scores PongNoFrameskip-v4"):
        assert "final model" not in read_records(Path("logs"))[0].scores
    change_json(run / "scores.json", env=BREAKOUT, steps=200)
    (record,) = read_records(Path("logs"))
    assert "final model" not in record.scores and "scores step 200" in record.note


@pytest.mark.parametrize("epsilon", ["N/A", float("nan")])
def test_a_score_file_with_a_bad_epsilon_costs_only_itself(epsilon):
    change_json(scored_run() / "scores.json", epsilon=epsilon)
    with pytest.warns(UserWarning, match="scores.json out of the report: at epsilon"):
        cli("report", "logs")
    assert table("runs")[0]["source"] == "last training games"


def test_a_run_whose_env_kwargs_are_text_is_named():
    fake_run(env_kwargs="mode:1")
    with pytest.warns(UserWarning, match="config.yml is damaged: env_kwargs must be arguments by name"):
        read_records(Path("logs"))
