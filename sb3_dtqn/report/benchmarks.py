"""The tables of a study that has all the games of Atari-5 or Atari-100k."""

from sb3_dtqn.evaluation.benchmarks import BENCHMARKS, Benchmark
from sb3_dtqn.evaluation.published import game_name, human_normalised
from sb3_dtqn.evaluation.statistics import bootstrap
from sb3_dtqn.report.cells import EMPTY, Cell, Cells, comparable, poolable, sources_of
from sb3_dtqn.report.formats import span
from sb3_dtqn.report.record import STICKY, Record
from sb3_dtqn.report.tables import INTERVALS, Row, Table, mark_best, sprite_note
from sb3_dtqn.report.wording import budget_note

_BOLD = "The best of the configs here is in bold."
_ASPECTS = {
    "sticky": "chance of a sticky action",
    "steps": "training steps",
    "n_envs": "environments at once",
    "games": "games in a run's score",
    "epsilon": "epsilon in a scored game",
    "max_steps": "step limit of a scored game",
}


def benchmark_tables(games: Cells) -> list[Table]:
    tables = []
    for benchmark in BENCHMARKS:
        games_by_config = entrants(benchmark, games)
        if not games_by_config:
            continue
        rows = [score_row(benchmark, config, cells) for config, cells in games_by_config.items()]
        cells = [cell for own in games_by_config.values() for cell in own.values()]
        if comparable(cells):
            for column in benchmark.measures:
                mark_best(rows, column)
        for method in benchmark.published():
            row = {column: method.get(column) for column in _blank(benchmark)}
            rows.append({**row, "player": f"{method['player']} (published)"})
        runs = [run for cell in cells for run in cell.scored]
        protocol = _protocol_rows(benchmark, runs)
        budget = budget_note(runs)
        caption = f"{benchmark.explanation} {_BOLD} {INTERVALS}{sprite_note(runs)}"
        tables += [
            Table(benchmark.name, benchmark.title, caption + budget, rows),
            Table(
                f"{benchmark.name}_protocol",
                f"{benchmark.title} protocol",
                _caption(benchmark, protocol) + budget,
                protocol,
            ),
        ]
    return [table for table in tables if table.rows]


def entrants(benchmark: Benchmark, games: Cells) -> Cells:
    """Returns the benchmark's cells by config and then by game, or nothing unless the study has all of its games."""
    envs = _find_games(benchmark, games)
    configs = [config for config, pooled in poolable({env: games[env] for env in envs}).items() if pooled]
    return {config: {env: games[env].get(config, EMPTY) for env in envs} for config in configs}


def _find_games(benchmark: Benchmark, games: Cells) -> list[str]:
    """Finds the benchmark's games under one kind of id, since ``ALE/*-v5`` and ``*NoFrameskip-v4`` play differently."""
    for env in games:
        envs = [env.replace(game_name(env), game) for game in benchmark.games]
        if all(each in games for each in envs):
            return envs
    return []


def _blank(benchmark: Benchmark) -> Row:
    main, *others = benchmark.measures
    return dict.fromkeys(["player", "seeds", main, "low", "high", *others, "source", "note"])


def score_row(benchmark: Benchmark, config: str, cells: dict[str, Cell]) -> Row:
    scores = [[human_normalised(env, mean) for mean in cell.means] for env, cell in cells.items()]
    sources = sorted(sources_of(cell for cell in cells.values() if cell.means))
    row = {**_blank(benchmark), "player": config, "seeds": min(map(len, scores)), "source": ", ".join(sources)}
    if not all(scores):
        return {**row, "note": f"no finished run on {scores.count([])} of the games"}
    if len(sources) > 1:
        return {**row, "note": "scores of different kinds"}
    row.update({name: float(measure(scores)) for name, measure in benchmark.measures.items()})
    if estimate := bootstrap(scores, next(iter(benchmark.measures.values()))):
        return {**row, "low": estimate.low, "high": estimate.high}
    return {**row, "note": "too few seeds for an interval"}


def _protocol_rows(benchmark: Benchmark, runs: list[Record]) -> list[Row]:
    rows, protocols = [], [{**run.protocol, "steps": run.steps} for run in runs]
    protocols += [{"sticky": run.env_changes[STICKY]} for run in runs if STICKY in run.env_changes]
    for aspect, theirs in benchmark.protocol.items():
        if ours := [protocol[aspect] for protocol in protocols if aspect in protocol]:
            here = span(ours, "{:,.12g}".format)
            differs = "yes" if any(value != theirs for value in ours) else ""
            rows.append({"setting": _ASPECTS[aspect], "published": f"{theirs:,}", "here": here, "differs": differs})
    return rows


def _caption(benchmark: Benchmark, protocol: list[Row]) -> str:
    sticky = any(row["differs"] for row in protocol if row["setting"] == _ASPECTS["sticky"])
    return (
        "With sticky actions, the game sometimes repeats the last action in place of the chosen one, which makes it "
        "harder. "
        + (
            "Runs here have them, unlike the published ones. "
            if sticky
            else "Like the published runs, these have none. "
        )
        + f"The published settings are {benchmark.protocol_source}; the other methods vary in details. "
        "Also, our standard preprocessing presses FIRE for the agent at the start of each life."
    )
