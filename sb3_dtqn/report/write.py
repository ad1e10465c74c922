"""``sb3-dtqn report``: one HTML page, with Markdown, CSV, LaTeX and PDF beside it."""

import re
from collections import Counter
from pathlib import Path

from sb3_dtqn.files import atomic_write
from sb3_dtqn.report.aggregates import iqm_figure, profile_figure
from sb3_dtqn.report.benchmarks import benchmark_tables
from sb3_dtqn.report.cells import Cells, group
from sb3_dtqn.report.curves import AXES, curves_figure
from sb3_dtqn.report.formats import render, to_csv
from sb3_dtqn.report.ranking import SCALES, Ranking, rank
from sb3_dtqn.report.records import Record, read_records
from sb3_dtqn.report.style import Looks, Picture, looks, styled, to_picture
from sb3_dtqn.report.tables import make_tables
from sb3_dtqn.report.verdict import judge


def write_report(root: Path, out: Path, single_seeds: bool = False) -> None:
    """Reports on every run under ``root``, into ``out``. ``single_seeds`` adds each run's own learning curve."""
    records = read_records(root)
    games, look = group(records), looks(list(dict.fromkeys(record.config for record in records)))
    rankings, tables = rank(games), {table.name: table for table in make_tables(records)}
    leading = benchmark_tables(games) + ([tables.pop("means")] if "means" in tables else [])
    tables["runs"] = tables.pop("runs")  # the longest goes last

    verdicts, profiles = [], []
    with styled():
        curves = _curves(games, look, single_seeds)
        for ranking in rankings:
            iqm = None
            if len(ranking.sources) == 1:
                iqm, profile = _aggregates(ranking, look, f"_{_slug(ranking.subject)}" if len(rankings) > 1 else "")
                profiles.append(profile)
            verdicts.append((judge(ranking, games), iqm))

    summary = _summarise(records)
    content = {
        "title": f"Report on {root.resolve().name}",
        "summary": summary,
        "verdicts": verdicts,
        "leading_tables": leading,
        "curves": curves,
        "single_seeds": single_seeds,
        "profiles": profiles,
        "tables": list(tables.values()),
    }
    files = {name: render(name, **content) for name in ("report.html", "report.md")}
    for table in [*leading, *tables.values()]:
        files[f"report_{table.name}.csv"] = to_csv(table)
        files[f"report_{table.name}.tex"] = render("table.tex", table=table)
    for picture in [*curves, *profiles, *(iqm for _, iqm in verdicts if iqm)]:
        files[f"report_{picture.name}.pdf"] = picture.pdf
    for name, data in files.items():
        with atomic_write(out / name) as file:
            file.write(data)
    for verdict, _ in verdicts:
        print(f"{verdict.headline}.")
    print(f"{summary} The report is {out / 'report.html'}, with Markdown, CSV, LaTeX and PDF files beside it")


def _curves(games: Cells, look: Looks, single_seeds: bool) -> list[Picture]:
    return [
        to_picture(curves_figure(env, cells, look, by, single_seeds), f"curves_{_slug(env)}_{by}", f"{env}, by {by}.")
        for env, cells in games.items()
        if any(len(run.curve) for cell in cells.values() for run in cell.runs)
        for by in AXES
    ]


def _aggregates(ranking: Ranking, look: Looks, suffix: str) -> tuple[Picture, Picture]:
    scale = SCALES[ranking.scale]
    iqm = f"The IQM is the mean of the middle half of the runs, and a bar is its 95% interval. {scale}"
    return (
        to_picture(iqm_figure(ranking, look), f"iqm{suffix}", iqm),
        to_picture(profile_figure(ranking, look), f"profiles{suffix}", f"Final scores on {ranking.subject}. {scale}"),
    )


def _slug(env: str) -> str:
    """Fit for a file's name, and for LaTeX's ``\\includegraphics``."""
    return re.sub(r"[^\w-]", "-", env)


def _summarise(records: list[Record]) -> str:
    counts = sorted(Counter(record.status for record in records).items())
    return f"{len(records)} run{'s' * (len(records) != 1)}: {', '.join(f'{n} {status}' for status, n in counts)}."
