"""``sb3-dtqn report``: one HTML page, with Markdown, CSV, LaTeX and PDF beside it."""

import re
from collections import Counter
from itertools import chain
from pathlib import Path

from sb3_dtqn.files import atomic_write
from sb3_dtqn.report.aggregates import iqm_figure, profile_figure
from sb3_dtqn.report.benchmarks import benchmark_tables
from sb3_dtqn.report.cells import Cell, group, scored_runs
from sb3_dtqn.report.compute import compute_picture
from sb3_dtqn.report.curves import EVALUATION, STEPS, TIME, VIEWS, curves_figure, drawn_runs
from sb3_dtqn.report.finding import read_records
from sb3_dtqn.report.formats import render, to_csv
from sb3_dtqn.report.methods import describe_methods
from sb3_dtqn.report.ranking import SCALES, Ranking, rank
from sb3_dtqn.report.record import Record
from sb3_dtqn.report.style import Looks, Picture, looks, styled, to_picture
from sb3_dtqn.report.tables import make_tables
from sb3_dtqn.report.verdict import judge
from sb3_dtqn.report.wording import budget_note

_CURVES = {STEPS: "in training, by steps", EVALUATION: "in evaluation, by steps", TIME: "in training, by time"}


def write_report(root: Path, out: Path, single_seeds: bool = False) -> None:
    """Reports on every run under ``root``, into ``out``. ``single_seeds`` adds each run's own learning curve."""
    records = read_records(root)
    games, look = group(records), looks(list(dict.fromkeys(record.config for record in records)))
    rankings, tables = rank(games), {table.name: table for table in make_tables(records)}
    leading = benchmark_tables(games) + ([tables.pop("means")] if "means" in tables else [])
    tables["runs"] = tables.pop("runs")  # the longest goes last

    verdicts, profiles = [], []
    with styled():
        compute = compute_picture(games, look)
        curves = [own for env, cells in games.items() if (own := _curves(env, cells, look, single_seeds))]
        for ranking in rankings:
            iqm = None
            if len(ranking.sources) == 1:
                iqm, profile = _aggregates(ranking, look, f"_{_slug(ranking.subject)}" if len(rankings) > 1 else "")
                profiles.append(profile)
            verdicts.append((judge(ranking, games), iqm))

    summary, methods = _summarise(records), describe_methods(games, rankings)
    content = {
        "title": f"Report on {root.resolve().name}",
        "summary": summary,
        "methods": methods,
        "verdicts": verdicts,
        "leading_tables": leading,
        "compute": compute,
        "curves": curves,
        "single_seeds": single_seeds,
        "profiles": profiles,
        "tables": list(tables.values()),
    }
    files = {name: render(name, **content) for name in ("report.html", "report.md")}
    if methods:
        files["report_methods.tex"] = render("methods.tex", methods=methods)
    for table in [*leading, *tables.values()]:
        files[f"report_{table.name}.csv"] = to_csv(table)
        files[f"report_{table.name}.tex"] = render("table.tex", table=table)
    for picture in filter(None, [compute, *chain(*curves), *profiles, *(iqm for _, iqm in verdicts)]):
        files[f"report_{picture.name}.pdf"] = picture.pdf
    for name, data in files.items():
        with atomic_write(out / name) as file:
            file.write(data)
    for verdict, _ in verdicts:
        print(f"{verdict.headline}.")
    print(f"{summary} The report is {out / 'report.html'}, with Markdown, CSV, LaTeX and PDF files beside it")


def _curves(env: str, cells: dict[str, Cell], look: Looks, single_seeds: bool) -> list[Picture]:
    pictures = []
    for by in VIEWS:
        if runs := [run for cell in cells.values() for run in drawn_runs(cell, by)]:
            figure = curves_figure(env, cells, look, by, single_seeds)
            caption = f"Scores on {env} {_CURVES[by]}.{budget_note(runs)}"
            pictures.append(to_picture(figure, f"curves_{_slug(env)}_{by}", caption))
    return pictures


def _aggregates(ranking: Ranking, look: Looks, suffix: str) -> tuple[Picture, Picture]:
    notes = SCALES[ranking.scale] + budget_note(scored_runs(ranking.games))
    iqm = f"The IQM is the mean of the middle half of the runs, and a bar is its 95% interval. {notes}"
    return (
        to_picture(iqm_figure(ranking, look), f"iqm{suffix}", iqm),
        to_picture(profile_figure(ranking, look), f"profiles{suffix}", f"Final scores on {ranking.subject}. {notes}"),
    )


def _slug(env: str) -> str:
    """Makes a name safe for a file, and for LaTeX's ``\\includegraphics``."""
    return re.sub(r"[^\w-]", "-", env)


def _summarise(records: list[Record]) -> str:
    counts = sorted(Counter(record.status for record in records).items())
    return f"{len(records)} run{'s' * (len(records) != 1)}: {', '.join(f'{n} {status}' for status, n in counts)}."
