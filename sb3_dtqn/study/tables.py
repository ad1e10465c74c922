"""A report's tables, as lists of rows."""

from collections import defaultdict
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

from sb3_dtqn.evaluation import published as literature
from sb3_dtqn.evaluation.play import COLLAPSE_SHARE
from sb3_dtqn.evaluation.statistics import MIN_SEEDS, Estimate, interquartile_mean, probability_of_improvement
from sb3_dtqn.study.records import SOURCES, TRAINING, Record

Row = dict[str, Any]
ALL_GAMES = "all, human-normalised"


class Table(NamedTuple):
    name: str
    title: str
    caption: str
    rows: list[Row]


class Cell(NamedTuple):
    """One config on one game."""

    runs: list[Record]
    scored: list[Record]  # the finished ones, or failing any, those under way; one for each seed
    source: str

    @property
    def means(self) -> list[float]:
        return [fmean(run.scores[self.source]) for run in self.scored if run.status == "finished"]


def make_tables(records: list[Record]) -> list[Table]:
    grouped: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        grouped[record.env][record.config].append(record)
    games = {env: {config: _cell(runs) for config, runs in configs.items()} for env, configs in grouped.items()}
    intervals = (
        f"With 95% stratified bootstrap intervals (Agarwal et al., arXiv 2108.13264), withheld below {MIN_SEEDS} "
        "finished seeds on each game. With fewer than about ten, the intervals come out too narrow."
    )
    tables = [
        Table(
            "scores",
            "Scores",
            "Raw scores of whole games: the lowest and highest over all seeds, and the mean of the seeds' means. "
            f"A policy has collapsed if one action takes {COLLAPSE_SHARE:.0%} of its steps. "
            "A capped game was stopped at the step limit, with the score that it had then. "
            "Published figures come from other budgets and protocols.",
            [row for env, cells in games.items() for row in _score_rows(env, cells)],
        ),
        Table(
            "iqm",
            "Interquartile mean",
            f"The mean of the middle half of the runs; of fewer than four, their plain mean. {intervals}",
            _iqm_rows(games),
        ),
        Table(
            "improvement",
            "Probability of improvement",
            f"How likely a run of the first config is to beat one of the second, over the games of both. {intervals}",
            _improvement_rows(games),
        ),
        Table("runs", "Runs", "Every run, whatever became of it.", [_run_row(record) for record in records]),
    ]
    return [table for table in tables if table.rows]


def _cell(runs: list[Record]) -> Cell:
    usable = [run for run in runs if run.scores and run.status != "failed"]
    usable = [run for run in usable if run.status == "finished"] or usable
    scored = list({run.seed: run for run in usable}.values())  # a repeated seed is no new evidence
    source = max((_best_source(run) for run in scored), key=SOURCES.index, default="")
    source = next((kind for kind in SOURCES if scored and all(kind in run.scores for run in scored)), source)
    return Cell(runs, [run for run in scored if source in run.scores], source)


def _best_source(run: Record) -> str:
    return next((source for source in SOURCES if source in run.scores), "")


def _spread(scores: list[list[float]]) -> Row:
    if not scores:
        return {}
    return {"lowest": min(map(min, scores)), "highest": max(map(max, scores)), "mean": fmean(map(fmean, scores))}


def _collapsed(run: Record) -> bool:
    return (run.top_action_share or 0) >= COLLAPSE_SHARE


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
        counts = {"collapsed": sum(map(_collapsed, scored)), **counts, "with a repeated seed": repeats}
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
                "source": source,
            }
        )
    return [*rows, *({**blank, **row} for row in _reference_rows(env, cells))]


def _reference_rows(env: str, cells: dict[str, Cell]) -> list[Row]:
    # Configs with other preprocessing play a slightly different game, and have baselines of their own.
    users: dict[str, list[str]] = defaultdict(list)
    measured = {}
    for config, cell in cells.items():
        if baselines := next((run.baselines for run in cell.runs if run.baselines), None):
            users[repr(baselines)].append(config)
            measured[repr(baselines)] = baselines
    rows: list[Row] = []
    for key, baselines in measured.items():
        source = "measured" + (f" for {', '.join(users[key])}" if len(measured) > 1 else "")
        best_held = max((name for name in baselines if name != "random"), key=lambda name: baselines[name].mean)
        for name in ("random", best_held):
            flags = _flags(_capped(sum(baselines[name].capped)))
            rows.append({"player": name, **_spread([baselines[name].scores]), "flags": flags, "source": source})
    for column, score in literature.published(env).items():
        player, source = literature.SOURCES[column]
        rows.append({"player": f"{player} (published)", "mean": score, "source": source})
    return rows


def _interval(name: str, estimate: Estimate | None, cells: list[Cell]) -> Row:
    sources = {cell.source for cell in cells if cell.source}
    note = "too few seeds" if estimate is None else "scores of different kinds" if len(sources) > 1 else ""
    values = (None, None, None) if note or estimate is None else estimate
    return {**dict(zip((name, "low", "high"), values, strict=True)), "source": ", ".join(sorted(sources)), "note": note}


def _configs(games: dict[str, dict[str, Cell]]) -> dict[str, bool]:
    """Each config, and whether its name means the same on every game."""
    return {config: not cell.runs[0].ambiguous for cells in games.values() for config, cell in cells.items()}


def _iqm_rows(games: dict[str, dict[str, Cell]]) -> list[Row]:
    rows = []
    if len(games) > 1 and all(map(literature.published, games)):
        for config in (config for config, pooled in _configs(games).items() if pooled):
            own = {env: cells.get(config, Cell([], [], "")) for env, cells in games.items()}
            scores = [[literature.human_normalised(env, mean) for mean in own[env].means] for env in games]
            estimate = interquartile_mean(scores)
            rows.append({"game": ALL_GAMES, "config": config, **_interval("iqm", estimate, list(own.values()))})
    for env, cells in games.items():
        for config, cell in cells.items():
            rows.append({"game": env, "config": config, **_interval("iqm", interquartile_mean([cell.means]), [cell])})
    return rows


def _improvement_rows(games: dict[str, dict[str, Cell]]) -> list[Row]:
    rows, pooled = [], _configs(games)
    for first, second in combinations(pooled, 2):
        shared = [env for env, cells in games.items() if first in cells and second in cells]
        for envs in [shared] if shared and pooled[first] and pooled[second] else [[env] for env in shared]:
            ours, theirs = ([games[env][name] for env in envs] for name in (first, second))
            estimate = probability_of_improvement([cell.means for cell in ours], [cell.means for cell in theirs])
            pair = {"game": ", ".join(envs), "first": first, "second": second}
            rows.append({**pair, **_interval("probability", estimate, ours + theirs)})
    return rows


def _run_row(run: Record) -> Row:
    source = _best_source(run)
    return {
        "game": run.env,
        "config": run.config,
        "seed": None if run.seed is None else str(run.seed),
        "status": run.status + (", collapsed" if _collapsed(run) else ""),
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
