"""``sb3-dtqn report``: the tables and curves as one HTML page, Markdown and CSV. Users' text stays text in each."""

import base64
import csv
import io
import re
from html import escape
from pathlib import Path
from typing import Any

from sb3_dtqn.files import atomic_write
from sb3_dtqn.study.curves import draw_curves
from sb3_dtqn.study.records import Record, read_records
from sb3_dtqn.study.tables import Row, Table, make_tables

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 84rem; margin: 2rem auto; padding: 0 1rem; color: #1c2024 }}
p {{ color: #555; max-width: 50rem }}
img {{ width: 100% }}
.scroll {{ overflow-x: auto }}
table {{ border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }}
th, td {{ padding: .25rem .6rem; text-align: left; border-bottom: 1px solid #e3e6ea }}
th {{ vertical-align: bottom }}
td {{ white-space: nowrap }}
tbody th {{ background: #f0f2f5 }}
td.prose {{ white-space: normal; min-width: 12rem }}
.number {{ text-align: right }}
.reference {{ color: #667 }}
.flagged {{ background: #fff0ed }}
</style>
<h1>{title}</h1>
<p>{summary}</p>
{body}
</html>
"""


def write_report(root: Path, out: Path) -> None:
    records = read_records(root)
    tables = make_tables(records)
    title, summary = f"Report on {root.resolve().name}", _summarise(records)
    sections = [_html_table(table) for table in tables]
    sections.insert(1, _html_curves(records))
    files = {
        "report.html": _PAGE.format(title=escape(title), summary=escape(summary), body="\n".join(sections)),
        "report.md": "\n".join([f"# {_markdown(title)}\n\n{summary}\n", *map(_markdown_table, tables)]),
        **{f"report_{table.name}.csv": _csv(table) for table in tables},
    }
    for name, text in files.items():
        with atomic_write(out / name) as file:
            file.write(text.encode())
    print(f"{summary} The report is {out / 'report.html'}, with Markdown and CSV tables beside it")


def _summarise(records: list[Record]) -> str:
    statuses = [record.status for record in records]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))
    return f"{len(records)} run{'s' * (len(records) != 1)}: {counts}."


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else value


def _heading(column: str) -> str:
    return "IQM" if column == "iqm" else column.replace("_per_second", "/s").replace("_", " ").capitalize()


def _is_numeric(table: Table, column: str) -> bool:
    return any(isinstance(row[column], int | float) for row in table.rows)


def _html_table(table: Table) -> str:
    columns = [column for column in table.rows[0] if column != "game"]
    kinds = {column: "number" if _is_numeric(table, column) else "" for column in columns}

    def line(row: Row) -> str:
        flagged = re.search("failed|collapsed|capped", row.get("flags") or row.get("status") or "")
        kind = "flagged" if flagged else "reference" if row.get("seeds", 0) is None else ""
        texts = {column: _text(row[column]) for column in columns}
        classes = {name: "prose" if len(text) > 30 and " " in text else kinds[name] for name, text in texts.items()}
        cells = (f'<td class="{classes[name]}">{escape(text)}' for name, text in texts.items())
        return f'<tr class="{kind}">{"".join(cells)}'

    lines = ["<thead><tr>" + "".join(f'<th class="{kinds[name]}">{_heading(name)}' for name in columns) + "<tbody>"]
    for game in dict.fromkeys(row.get("game") for row in table.rows):
        if game is not None:
            lines.append(f'<tr><th colspan="{len(columns)}">{escape(game)}')
        lines += [line(row) for row in table.rows if row.get("game") == game]
    rows = "\n".join(lines)
    return f'<h2>{table.title}</h2>\n<p>{table.caption}</p>\n<div class="scroll"><table>\n{rows}\n</table></div>'


def _html_curves(records: list[Record]) -> str:
    configs = list(dict.fromkeys(record.config for record in records))
    parts = ["<h2>Learning curves</h2>\n<p>One line for each run. These games include the agent's exploration.</p>"]
    for env in dict.fromkeys(record.env for record in records if len(record.curve)):
        svg = base64.b64encode(draw_curves([record for record in records if record.env == env], configs)).decode()
        parts.append(
            f'<h3>{escape(env)}</h3>\n<img alt="Curves of {escape(env)}" src="data:image/svg+xml;base64,{svg}">'
        )
    return "\n".join(parts)


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", escape(" ".join(text.split()), quote=False))


def _markdown_table(table: Table) -> str:
    columns = list(table.rows[0])
    lines = [map(_heading, columns), ("--:" if _is_numeric(table, column) else "---" for column in columns)]
    lines += [(_markdown(_text(value)) for value in row.values()) for row in table.rows]
    return f"## {table.title}\n\n{table.caption}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _csv(table: Table) -> str:
    def inert(value: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([table.rows[0], *(map(inert, row.values()) for row in table.rows)])
    return text.getvalue()
