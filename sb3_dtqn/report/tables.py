"""A report's tables, as lists of rows."""

from collections import defaultdict
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

from sb3_dtqn.evaluation import published as literature
from sb3_dtqn.evaluation.play import COLLAPSE_SHARE, Games
from sb3_dtqn.evaluation.statistics import (
    MIN_SEEDS,
    Estimate,
    balanced_iqm,
    bootstrap,
    probability_of_improvement,
    standard_error,
)
from sb3_dtqn.report.cells import (
    EMPTY,
    Cell,
    Cells,
    all_cells,
    best_source,
    comparable,
    group,
    poolable,
    scored_runs,
    sources_of,
)
from sb3_dtqn.report.record import FINAL, TRAINING, Record
from sb3_dtqn.report.wording import budget_note

Row = dict[str, Any]
ALL_GAMES = "all, human-normalised"
INTERVALS = (
    f"Low and High bound a 95% stratified bootstrap interval (Agarwal et al., arXiv 2108.13264). It needs {MIN_SEEDS} "
    "finished seeds on each game, and with fewer than about ten it comes out too narrow."
)


class Table(NamedTuple):
    name: str
    title: str
    caption: str
    rows: list[Row]


class Best(float):
    """A number that is printed in bold."""


def make_tables(records: list[Record]) -> list[Table]:
    games = group(records)
    tables = [
        Table(
            "scores",
            "Scores",
            "Raw scores of whole games: the worst and the best game of any seed, and the mean of the seeds' means. "
            "The random, hold and cycle players never look at the screen. "
            f"A policy has collapsed if one action takes {COLLAPSE_SHARE:.0%} of its steps. "
            "A capped game was stopped at the step limit, with the score that it had then. "
            "Steps are those of the shortest run, and steps a second the mean of all runs. "
            f"Published figures come from other budgets and protocols.{sprite_note(records)}",
            [row for env, cells in games.items() for row in _score_rows(env, cells)],
        ),
        Table(
            "iqm",
            "Interquartile mean",
            f"The mean of the middle half of the runs; of fewer than four, their plain mean. {INTERVALS}",
            _iqm_rows(games),
        ),
        Table(
            "improvement",
            "Probability of improvement",
            "How likely a run of the first config is to beat one of the second, over the games of both. "
            f"Bold marks a first config that is the likelier to win. {INTERVALS}",
            _improvement_rows(games),
        ),
        Table(
            "settings",
            "Settings",
            "Every setting that the runs' files record, as a Python value. Any other had its default.",
            _settings_rows(records),
        ),
        Table("runs", "Runs", "Every run, whatever became of it.", [_run_row(record) for record in records]),
        Table(
            "means",
            "Mean scores",
            "The mean raw score of the finished seeds, ± its standard error, with the number of seeds in brackets. "
            "The highest mean on each game is in bold. A † means that a seed collapsed onto a single action. "
            "A blind player ignores its observations. "
            "Where configs preprocess a game differently, each way has its own, named after its first config."
            + sprite_note(records),
            [row for env, cells in games.items() for row in _mean_rows(env, cells)],
        ),
        Table(
            "training",
            "Training",
            "How long the seeds trained: the steps of the shortest and the longest run, and the mean of their minutes.",
            [_training_row(cell) for cells in games.values() for cell in cells.values() if cell.scored],
        ),
    ]
    scored, every = budget_note(scored_runs(games)), budget_note(records)
    return [
        table._replace(caption=table.caption + (every if table.name == "runs" else scored))
        for table in tables
        if table.rows
    ]


def sprite_note(runs: list[Record]) -> str:
    """Returns a caveat to append to a caption if any of these agents sees sprites."""
    note = (
        " Some of these agents see sprites, which a designed program finds for them. "
        "Their scores aren't comparable with those of methods that learn from pixels alone."
    )
    return note if any(run.sprites for run in runs) else ""


def mark_best(rows: list[Row], column: str) -> list[Row]:
    """Makes the column's highest number bold, if there are several numbers and all come from the same source."""
    rivals = [row for row in rows if row.get(column) is not None]
    if len(rivals) > 1 and len({row["source"] for row in rivals}) == 1:
        best = max(row[column] for row in rivals)
        for row in rivals:
            row[column] = Best(best) if row[column] == best else row[column]
    return rows


def _spread(scores: list[list[float]]) -> Row:
    if not scores:
        return {}
    return {"lowest": min(map(min, scores)), "highest": max(map(max, scores)), "mean": fmean(map(fmean, scores))}


def _source(cell: Cell, rivals: dict[str, Cell]) -> str:
    """Names the cell's score source, adding how it was measured if that differs among the rivals."""
    return cell.source if cell.source in sources_of(rivals.values()) else ", ".join(sorted(cell.kinds))


def _capped(games: int) -> dict[str, int]:
    return {f"capped game{'s' * (games != 1)}": games}


def _flags(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {what}" for what, count in counts.items() if count)


def _score_rows(env: str, cells: dict[str, Cell]) -> list[Row]:
    columns = "game player seeds lowest highest mean flags parameters steps steps_per_second source"
    blank: Row = {**dict.fromkeys(columns.split()), "game": env}
    rows = []
    for config, (runs, scored, source) in cells.items():
        counts = {
            status: sum(run.status == status for run in runs) for status in ("failed", "unfinished", "not started")
        }
        repeats = len(runs) - len({run.seed for run in runs})
        counts = {"collapsed": sum(run.collapsed for run in scored), **counts, "with a repeated seed": repeats}
        counts.update(_capped(sum(run.capped for run in scored) if source != TRAINING else 0))
        speeds = [run.steps_per_second for run in scored if run.steps_per_second]
        rows.append(
            {
                **blank,
                "player": config,
                "seeds": len(scored),
                **_spread([run.scores[source] for run in scored]),
                "flags": _flags(counts),
                "parameters": next((run.parameters for run in runs if run.parameters), None),
                "steps": min((run.steps for run in scored), default=None),
                "steps_per_second": fmean(speeds) if speeds else None,
                "source": _source(cells[config], cells),
            }
        )
        for name in dict.fromkeys(name for run in scored for name in run.controls if source == FINAL):
            scores = [run.controls[name] for run in scored if name in run.controls]
            note = "measured" + (f" for {len(scores)} of the seeds" if len(scores) < len(scored) else "")
            rows.append({**blank, "player": f"{config}, {name}", **_spread(scores), "source": note})
    mark_best([row for row in rows if row["seeds"]], "mean")
    return [*rows, *({**blank, **row} for row in _reference_rows(env, cells))]


def _blind_players(cells: dict[str, Cell]) -> list[tuple[list[str], dict[str, Games]]]:
    """Returns each distinct set of blind players, after the configs that share it.

    Configs with different preprocessing play slightly different games, so each has blind players of its own. If there
    is only one set, its list of configs is empty.
    """
    users: dict[str, list[str]] = defaultdict(list)
    for config, cell in cells.items():
        if cell.blind_players:
            users[repr(cell.blind_players)].append(config)
    return [(names if len(users) > 1 else [], cells[names[0]].blind_players) for names in users.values()]


def _reference_rows(env: str, cells: dict[str, Cell]) -> list[Row]:
    rows: list[Row] = []
    for configs, baselines in _blind_players(cells):
        source = f"measured for {', '.join(configs)}" if configs else "measured"
        for name, games in baselines.items():
            flags = _flags(_capped(sum(games.capped)))
            rows.append({"player": name, **_spread([games.scores]), "flags": flags, "source": source})
    for column, score in literature.published(env).items():
        player, source = literature.SOURCES[column]
        rows.append({"player": f"{player} (published)", "mean": score, "source": source})
    return rows


def _interval(name: str, estimate: Estimate | None, cells: list[Cell]) -> Row:
    sources = sources_of(cells)
    note = "too few seeds" if estimate is None else "scores of different kinds" if len(sources) > 1 else ""
    values = (None, None, None) if note or estimate is None else estimate
    return {**dict(zip((name, "low", "high"), values, strict=True)), "source": ", ".join(sorted(sources)), "note": note}


def _iqm_rows(games: Cells) -> list[Row]:
    overall = []
    if len(games) > 1 and all(map(literature.published, games)):
        for config in (config for config, pooled in poolable(games).items() if pooled):
            own = {env: cells.get(config, EMPTY) for env, cells in games.items()}
            scores = [[literature.human_normalised(env, mean) for mean in own[env].means] for env in games]
            estimate = bootstrap(scores, balanced_iqm)
            overall.append({"game": ALL_GAMES, "config": config, **_interval("iqm", estimate, list(own.values()))})
    rows = mark_best(overall, "iqm") if comparable(all_cells(games)) else overall
    for env, cells in games.items():
        each = {name: _interval("iqm", bootstrap([cell.means], balanced_iqm), [cell]) for name, cell in cells.items()}
        own_rows = [{"game": env, "config": config, **row} for config, row in each.items()]
        rows += mark_best(own_rows, "iqm") if comparable(cells.values()) else own_rows
    return rows


def _improvement_rows(games: Cells) -> list[Row]:
    rows, pooled = [], poolable(games)
    for first, second in combinations(pooled, 2):
        shared = [env for env, cells in games.items() if first in cells and second in cells]
        for envs in [shared] if shared and pooled[first] and pooled[second] else [[env] for env in shared]:
            ours, theirs = ([games[env][name] for env in envs] for name in (first, second))
            estimate = probability_of_improvement([cell.means for cell in ours], [cell.means for cell in theirs])
            if estimate and estimate.value > 0.5:
                estimate = estimate._replace(value=Best(estimate.value))
            pair = {"game": ", ".join(envs), "first": first, "second": second}
            rows.append({**pair, **_interval("probability", estimate, ours + theirs)})
    return rows


def _settings_rows(records: list[Record]) -> list[Row]:
    """A config's settings appear once for all the games on which they are the same."""
    games: dict[tuple[str, tuple[tuple[str, str], ...]], list[str]] = defaultdict(list)
    for run in records:
        if run.algo:
            start = {"trained_agent": run.start, "trained_agent_steps": run.start_steps} if run.start else {}
            settings = {"algo": run.algo, **start, **run.entry}
            games[run.config, tuple(sorted((str(name), repr(value)) for name, value in settings.items()))].append(
                run.env
            )
    return [
        {"game": ", ".join(dict.fromkeys(envs)), "config": config, "setting": name, "value": value}
        for (config, written), envs in games.items()
        for name, value in written
    ]


def _run_row(run: Record) -> Row:
    source = best_source(run)
    return {
        "game": run.env,
        "config": run.config,
        "seed": None if run.seed is None else str(run.seed),
        "status": run.status + (", collapsed" if run.collapsed else ""),
        **(_spread([run.scores[source]]) if source else dict.fromkeys(("lowest", "highest", "mean"))),
        "capped_games": run.capped,
        "top_action_share": run.top_action_share,
        "loss_switches": len(run.switches),
        "steps": run.steps,
        "steps_per_second": run.steps_per_second,
        "source": source,
        "note": run.note,
        "folder": run.folder,
    }


def _mean_rows(env: str, cells: dict[str, Cell]) -> list[Row]:
    columns = "game player seeds mean standard_error source collapsed"
    blank: Row = {**dict.fromkeys(columns.split()), "game": env}
    rows = [
        {
            **blank,
            "player": config,
            "seeds": len(cell.means),
            "mean": fmean(cell.means),
            "standard_error": standard_error(cell.means),
            "source": _source(cell, cells),
            "collapsed": sum(run.collapsed for run in cell.scored),
        }
        for config, cell in cells.items()
        if cell.means
    ]
    mark_best(rows, "mean")
    for configs, players in _blind_players(cells) if rows else ():
        name = f"best blind ({configs[0]})" if configs else "best blind player"
        best = max(games.mean for games in players.values())
        rows.append({**blank, "player": name, "mean": best, "source": "measured"})
    return rows


def _training_row(cell: Cell) -> Row:
    steps, seconds = [run.steps for run in cell.scored], [run.seconds for run in cell.scored if run.seconds]
    return {
        "game": cell.runs[0].env,
        "config": cell.runs[0].config,
        "seeds": len(steps),
        "fewest_steps": min(steps),
        "most_steps": max(steps),
        "minutes": fmean(seconds) / 60 if seconds else None,
        "clock": cell.scored[0].clock,
    }
