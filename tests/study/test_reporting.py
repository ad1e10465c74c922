"""The parts of a report, on records made by hand. test_report.py reads real folders."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from sb3_dtqn.evaluation.benchmarks import ATARI_5, ATARI_100K
from sb3_dtqn.evaluation.play import Games
from sb3_dtqn.evaluation.published import published
from sb3_dtqn.report import compute
from sb3_dtqn.report.aggregates import iqm_figure, profile_figure
from sb3_dtqn.report.benchmarks import benchmark_tables
from sb3_dtqn.report.cells import group
from sb3_dtqn.report.curves import EVALUATION, STEPS, TIME, curves_figure, mean_curve
from sb3_dtqn.report.formats import latex, render
from sb3_dtqn.report.methods import describe_methods
from sb3_dtqn.report.ranking import rank
from sb3_dtqn.report.reading import _sticky_actions
from sb3_dtqn.report.record import DURING, FINAL, TRAINING, Record
from sb3_dtqn.report.style import looks
from sb3_dtqn.report.tables import make_tables
from sb3_dtqn.report.verdict import judge
from sb3_dtqn.report.wording import budget_note

ODD = "a_b&c%"


def runs(config, means, env="Toy-v0", source=FINAL, **more):
    return [
        Record(config, env, seed, "", "finished", scores={source: [mean]}, steps=100, **more)
        for seed, mean in enumerate(means)
    ]


def verdicts(records):
    games = group(records)
    return [judge(ranking, games) for ranking in rank(games)]


@pytest.mark.parametrize(
    ("first", "second", "headline", "reason"),
    [
        (
            [10, 11, 12],
            [1, 2, 3],
            "a leads on Toy-v0, and the 95% interval of its lead is above zero",
            "11.0, which is 9.00 above b at 2.00",
        ),
        (
            [1, 2, 3],
            [9, 11, 11, 12],
            "b leads on Toy-v0, and the 95% interval of its lead is above zero",
            "wholly above zero",
        ),
        ([4, 5, 12], [1, 2, 3], "a leads on Toy-v0, but the seeds can't tell that it is best", "may be luck"),
        ([100, 101], [1, 2, 3], "a leads on Toy-v0, but the seeds can't tell that it is best", "at least 3"),
        ([5, 5, 5], [5], "a and b are level on Toy-v0", "is 5.00"),
        ([5], [], "a is the only config to rank on Toy-v0", "is 5.00"),
    ],
)
def test_the_verdict(first, second, headline, reason):
    (verdict,) = verdicts(runs("a", first) + runs("b", second))
    assert verdict.headline == headline and reason in " ".join(verdict.reasons)


def test_a_winner_must_be_clear_of_every_rival():
    (verdict,) = verdicts(runs("a", [10, 11, 12]) + runs("b", [5, 6, 7]) + runs("c", [-20, 0, 30]))
    assert verdict.headline.startswith("a leads") and "ahead of b, but can't tell it from c" in verdict.reasons[1]


def test_scores_of_different_kinds_are_not_ranked():
    records = runs("a", [9, 9, 9]) + runs("b", [1, 1, 1], source=DURING)
    assert verdicts(records)[0].headline == "The runs on Toy-v0 can't be ranked"
    assert not any(b"textbf" in render("table.tex", table=table) for table in make_tables(records))


def test_the_verdict_warns_of_a_blind_player():
    (verdict,) = verdicts(runs("a", [3], baselines={"cycle A B": Games([4], [1], [False], [1])}))
    assert "never looks at the screen does at least as well as a on Toy-v0" in verdict.cautions[1]


@pytest.mark.parametrize(
    ("field", "harmless", "doubtful", "caution"),
    [
        (
            "controls",
            {"c": [7, 9]},
            {"c": [7.2, 9.2]},
            "Some runs of a don't do clearly worse when kept from seeing the game, on Toy-v0.",
        ),
        ("top_action_share", 0.89, 0.9, "Some runs of a have collapsed onto a single action."),
        ("steps", 150, 151, "Some seeds of a had over 1.5 times the steps of others on one game."),
    ],
)
def test_the_verdict_warns_of_doubtful_runs(field, harmless, doubtful, caution):
    records = runs("a", [11, 11]) + runs("b", [1, 1])
    records[0].scores[FINAL] = [10, 12]
    for value, cautions in ((harmless, []), (doubtful, [caution])):
        setattr(records[0], field, value)
        assert verdicts(records)[0].cautions[1:] == cautions


def test_each_preprocessing_has_its_own_best_blind_player():
    def blind(*means):
        return {kind: Games([mean], [1], [False], [1]) for kind, mean in zip(("random", "hold A"), means, strict=True)}

    records = runs("a", [9], baselines=blind(1, 2)) + runs("b", [9], baselines=blind(1, 2))
    records += runs("c", [9], baselines=blind(5, 3))
    (means,) = (table for table in make_tables(records) if table.name == "means")
    best = {row["player"]: row["mean"] for row in means.rows[3:]}
    assert best == {"best blind (a)": 2, "best blind (c)": 5}


def test_what_is_ranked_when_runs_are_missing():
    records = [run for env in "XY" for run in runs("a", [10, 30], env) + runs("b", [20, 50], env)]
    (ranking,) = rank(group(records + runs("a", [1], "Z")))
    assert ranking.scores == {"b": [[0.25, 1]] * 2, "a": [[0, 0.5]] * 2}  # from the worst run to the best
    assert verdicts(records + runs("a", [1], "Z"))[0].cautions[-1].endswith("settings: Z.")
    assert [ranking.subject for ranking in rank(group(records + runs("c", [1], "Z")))] == ["X", "Y"]
    assert rank(group([Record("a", "X", 1, "")])) == []


def test_a_mean_curve_covers_what_all_seeds_do():
    x, mean, low, high = mean_curve([np.array([[0, 100], [0, 100]]), np.array([[10, 50], [30, 150]])])
    assert (x[0], x[-1]) == (10, 50)
    np.testing.assert_allclose([mean, low, high], [2 * x, x, 3 * x])
    assert mean_curve([np.array([[0, 1], [0, 0]]), np.array([[2, 3], [0, 0]])]).shape == (4, 0)


def test_a_config_keeps_its_colour_and_single_seeds_come_on_request():
    curve = np.array([[10, 60, 1], [20, 120, 2.0]])
    records = runs("worse", [1, 2, 3], curve=curve, clock="cpu") + runs("better", [4, 5], curve=curve, clock="cpu")
    games, look = group(records), looks(["absent", "worse", "better"])
    worse, better = (look[config]["color"] for config in ("worse", "better"))

    def colours(figure):
        return [line.get_color() for line in figure.axes[0].lines]

    assert colours(curves_figure("", games["Toy-v0"], look, STEPS, False)) == [worse, better]
    by_time = curves_figure("", games["Toy-v0"], look, TIME, True)
    assert colours(by_time) == [worse] * 4 + [better] * 3
    assert (by_time.axes[0].get_xlabel(), by_time.axes[0].lines[0].get_xdata()[-1]) == ("minutes of cpu time", 2)
    for draw in (iqm_figure, profile_figure):
        assert colours(draw(rank(games)[0], look)) == [better, worse]
    assert len({tuple(each.values()) for each in looks(list(range(50))).values()}) == 50


def test_evaluation_curves_are_not_smoothed_and_skip_runs_without_any():
    records = runs("a", [1, 2], evaluations=np.array([[10, 0], [20, 8.0]])) + runs("b", [1], curve=np.ones((2, 3)))
    records[1].evaluations = np.array([[10, 2], [20, 4.0]])
    records += runs("once", [1], evaluations=np.array([[15, 3.0]]))
    figure = curves_figure("", group(records)["Toy-v0"], looks(["a", "b", "once"]), EVALUATION, False)
    (axes,) = figure.axes
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["a", "once"]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("steps", "score in evaluation")
    assert axes.lines[0].get_xydata()[[0, -1]].tolist() == [[10, 1], [20, 6]]
    assert (axes.lines[-1].get_xydata().tolist(), axes.lines[-1].get_marker()) == ([[15, 3]], ".")


def methods(records):
    games = group(records)
    return describe_methods(games, rank(games))


def test_the_methods_give_both_sides_of_a_difference():
    shared = dict(algo="dtqn", parameters=9, attends=True)
    records = runs("a", [1], entry=dict(gamma=0.9, n_steps=3), **shared) + runs(
        "b", [1], entry=dict(gamma=0.9, n_steps=1), **shared
    )
    assert (
        "Each run used DTQN and a network of 9 parameters, with attention between tokens. "
        "The run of a had n_steps=3. The run of b had n_steps=1. "
    ) in methods(records)


def test_the_methods_where_runs_differ():
    protocol = dict(sticky=0.25, epsilon=0.05, max_steps=500)
    records = runs("a", [1, 2, 3], "X", budget="2 minutes of cpu time", protocol=protocol, atari=True, sprites=True)
    records += runs("b", [1, 2], "Y", TRAINING, budget="100 steps", protocol=dict(sticky=0))
    records[0].steps, records[0].hardware, records[0].versions = 1500, "an abacus", {"Python": "3.1"}
    assert methods([*records, Record("b", "Y", 2, "", "failed")]) == (
        "We trained a on X; b on Y. The runs of a used seeds 0, 1 and 2. The runs of b used seeds 0 and 1. "
        "The runs of a had a budget of 2 minutes of cpu time, and took 100 to 1,500 steps. "
        "The runs of b had a budget of 100 steps. "
        "We left out 1 further run that failed, had yet to finish, had no score or repeated a seed. "
        "The runs of a observed sprites, which a designed program extracts from the screen, so these scores are not "
        "comparable with those of agents that learn from pixels. "
        "The runs of b used the environment's own observations. "
        "The runs of a had sticky actions with probability 0.25 in training and scoring. "
        "The runs of a were scored by the mean raw return of the final model over 1 game, with epsilon 0.05, "
        "a cap of 500 steps per game and no opening of random actions. "
        "The runs of b were scored by the mean raw return of the last 20 training episodes (or all, if fewer), "
        "exploration included. "
        "We report means over seeds with their standard errors and, given at least 3 seeds, the interquartile mean "
        "(IQM) with 95% percentile intervals from a stratified bootstrap of 5,000 resamples "
        "(Agarwal et al., 2021, arXiv:2108.13264). "
        "The run of a on X with seed 0 used Python 3.1, and left no record of the version of sb3_dtqn, "
        "Stable-Baselines3, PyTorch, Gymnasium or ale-py. "
        "The runs of a on X with seeds 1 and 2 and of b on Y used software whose versions were not recorded. "
        "The run of a on X with seed 0 trained on an abacus. "
        "The runs of a on X with seeds 1 and 2 and of b on Y trained on hardware that was not recorded."
    )


def test_the_methods_name_only_the_statistics_that_were_used():
    assert methods([Record("a", "X", 1, "")]) == ""
    few = methods(runs("a", [1]))
    assert "With fewer than 3 finished seeds, we give no confidence intervals" in few and "We report" not in few
    many = methods([run for env in "XY" for config in "ab" for run in runs(config, [1, 2, 3], env)])
    assert "(IQM) and the probability of improvement" in many and "A lead in IQM has a 95% Welch interval" in many
    assert "the worst run on each is 0 and the best is 1" in many and "game" not in many


def test_a_caption_says_who_had_which_budget():
    records = [
        run for env in "XY" for config in "ab" for run in runs(config, [1], env, budget=f"{1 + (env == 'Y')}0 steps")
    ]
    assert budget_note([*records, Record("a", "X", 1, "")]) == (
        " The runs on X had a budget of 10 steps. The runs on Y had a budget of 20 steps."
    )


def test_a_benchmark_has_no_best_among_scores_of_different_kinds():
    records = atari(ATARI_5, "a", [[1]] * 5, budget="100 steps") + atari(ATARI_5, "b", [[2]] * 5, budget="100 steps")
    for scoring, bold in (("", True), ("with mode=4", False)):
        for run in records[5:]:
            run.scoring = scoring
        scores, _ = benchmark_tables(group(records))
        assert (b"textbf" in render("table.tex", table=scores)) == bold
    assert scores.caption.endswith(" Each run had a budget of 100 steps.")


def test_latex_is_escaped():
    assert latex(ODD) == r"a\_b\&c\%"
    assert latex("[x]\\{~}\n--#$\x1b") == r"{[}x]\textbackslash{}\{\textasciitilde{}\} -{}-\#\$"


def test_the_latex_table_of_means():
    records = runs(ODD, [1, 3, 8]) + runs("b", [-2000], top_action_share=0.95)
    (means,) = (table for table in make_tables(records) if table.name == "means")
    assert render("table.tex", table=means).decode().splitlines()[2:] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Player & Toy \\",
        r"\midrule",
        r"a\_b\&c\% & \textbf{4.00 $\pm$ 2.08 (3)} \\",
        r"b & $-$2,000 (1)$^\dagger$ \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def atari(benchmark, config, levels, pattern="{}NoFrameskip-v4", **more):
    """Runs with these human-normalised scores on each game."""
    records = []
    for game, seeds in zip(benchmark.games, levels, strict=True):
        random, human = published(game)["random"], published(game)["human"]
        records += runs(config, [random + level * (human - random) for level in seeds], pattern.format(game), **more)
    return records


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX, with booktabs")
def test_the_latex_compiles():
    records = atari(ATARI_5, ODD, [[1, 2, 3]] * 5) + atari(ATARI_5, '[*]\\end{é}^~<|>`"#$', [[-1, 0, 1]] * 5)
    records.append(Record("*", f"{ODD}-v0", 1, "x_1", "failed", note="Traceback:\n\n\x1b[31m" + "a_b " * 2000))
    records[0].algo, records[0].entry = "dtqn", dict(env_kwargs={ODD: [(1, -2)]})
    tables = [*make_tables(records), *benchmark_tables(group(records))]
    for table in tables:
        Path(f"{table.name}.tex").write_bytes(render("table.tex", table=table))
    Path("methods.tex").write_bytes(render("methods.tex", methods=methods(records)))
    body = r"\input{methods}" + "".join(rf"\input{{{table.name}}}\clearpage" for table in tables)
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    result = subprocess.run(["pdflatex", "-halt-on-error", "paper"], input=b"", capture_output=True, timeout=120)
    assert len(tables) == 9 and result.returncode == 0, result.stdout.decode(errors="replace")


def test_the_atari_5_table():
    records = atari(ATARI_5, "a", [[0.09], [0.99], [9.99], [-1], [0.09]]) + atari(ATARI_5, "b", [[1], [], [], [], []])
    scores, _ = benchmark_tables(group(records))
    ours, unfinished, *theirs = scores.rows
    assert (ours["score"], ours["low"]) == (pytest.approx(32.938, abs=1e-3), None)  # worked out in test_statistics.py
    assert (unfinished["score"], unfinished["note"]) == (None, "no finished run on 4 of the games")
    assert theirs[-1]["player"] == "Rainbow (published)" and all(list(row) == list(ours) for row in theirs)
    records[1].env = "ALE/DoubleDunk-v5"
    assert benchmark_tables(group(records)) == []


def test_the_atari_100k_tables():
    protocol = dict(sticky=0.25, n_envs=1, epsilon=0.01)
    records = atari(ATARI_100K, "a", [[0.1, 0.2, 0.3]] * 25 + [[2.8] * 3], "ALE/{}-v5", protocol=protocol)
    scores, differences = benchmark_tables(group(records))
    ours = scores.rows[0]
    # Of 78 runs, 19 go from each end, which leaves 6 at 0.1, 25 at 0.2 and 9 at 0.3.
    assert [ours[name] for name in ("iqm", "median", "mean")] == pytest.approx([8.3 / 40, 0.2, 0.3])
    assert ours["low"] < ours["iqm"] < ours["high"] and all(row["source"] for row in scores.rows)
    assert [list(row.values())[1:] for row in differences.rows] == [
        ["0", "0.25", "yes"],
        ["100,000", "100", "yes"],
        ["1", "1", ""],
        ["0.001", "0.01", "yes"],
    ]
    assert "Runs here have them" in differences.caption


def test_atari_100k_is_drawn_against_compute_beside_the_published_methods(monkeypatch):
    figures = []
    monkeypatch.setattr(compute, "to_picture", lambda figure, _, caption: figures.append(figure) or caption)
    records = atari(ATARI_100K, "a", [[0.1, 0.2, 0.3]] * 25 + [[2.8] * 3], seconds=300.0, sprites=True)
    caption = compute.compute_picture(group(records), looks(["a"]))
    points = [line.get_xydata()[0].tolist() for line in figures[0].axes[0].lines]
    assert points[0] == pytest.approx([5, 8.3 / 40]) and [600, 1.03] in points  # BBF takes ten hours
    assert "learn from pixels" in caption and "see sprites" in caption
    assert compute.compute_picture(group(records[3:]), looks(["a"])) is None

    for record in records:  # which shared their cores
        record.cpu_seconds = 120.0
    assert "timed in CPU time" in compute.compute_picture(group(records), looks(["a"]))
    assert figures[1].axes[0].lines[0].get_xdata() == [2]


@pytest.mark.parametrize(
    ("env", "config", "chance"),
    [
        ("PongNoFrameskip-v4", {}, 0),
        ("ALE/Pong-v5", {}, 0.25),
        ("ALE/Pong-v5", {"env_kwargs": {"repeat_action_probability": 0}}, 0),
        ("PongNoFrameskip-v4", {"env_wrapper": [{"AtariWrapper": {"action_repeat_probability": 0.5}}]}, 0.5),
    ],
)
def test_sticky_actions_are_read_from_a_runs_settings(env, config, chance):
    assert _sticky_actions({"env": env}, config) == chance
