"""Writes tables as CSV and, through the templates, as HTML, Markdown and LaTeX. Users' text is escaped in each."""

import base64
import re
from collections.abc import Callable, Iterable
from html import escape
from typing import Any, NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from sb3_dtqn.evaluation.published import game_name
from sb3_dtqn.evaluation.statistics import number
from sb3_dtqn.report.tables import Best, Row, Table

_PROSE = 60  # characters, above which a text may wrap
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[*"},  # LaTeX's \\ before a row would read these as options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
}


class Entry(NamedTuple):
    text: str = ""
    numeric: bool = False
    bold: bool = False

    @property
    def prose(self) -> bool:
        return len(self.text) > _PROSE and " " in self.text and not self.numeric


class Line(NamedTuple):
    entries: list[Entry]
    game: str = ""  # the heading that it stands under
    kind: str = ""  # "", "flagged" or "reference"


class Layout(NamedTuple):
    """A table as readers see it."""

    headings: list[Entry]
    lines: list[Line]


def render(template: str, **values: Any) -> bytes:
    return _TEMPLATES.get_template(template).render(values).encode()


def to_csv(table: Table) -> bytes:
    def inert(value: Any) -> Any:
        """Prefixes a quote to text that starts like a formula, which a spreadsheet would otherwise run."""
        if not isinstance(value, str) or re.fullmatch(r"-[\d.]+(e[-+]\d+)?", value):
            return value
        return f"'{value}" if value.lstrip().startswith(tuple("=+-@")) else value

    # Without dtype=object, a column of integers with a missing value would turn into floats.
    frame = pd.DataFrame([map(inert, row.values()) for row in table.rows], columns=list(table.rows[0]), dtype=object)
    return frame.to_csv(index=False, lineterminator="\n").encode()


def span(values: Iterable[float], show: Callable[[float], str] = number) -> str:
    """Formats the values' range as "lowest to highest", or as one number if both print the same."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(show, (ordered[0], ordered[-1]))))


def latex(text: str) -> str:
    printable = "".join(filter(str.isprintable, " ".join(text.split())))
    return re.sub("-(?=-)", "-{}", printable.translate(str.maketrans(_LATEX)))  # two hyphens would join into a dash


def markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", escape(" ".join(text.split()), quote=False))


def lay_out(table: Table, compact: bool = True) -> Layout:
    """Arranges a table for display. ``compact`` drops empty columns, and turns the column of games into headings."""
    if table.name == "means":
        return _crossed(table.rows)
    columns = list(table.rows[0])
    if compact:
        columns = [name for name in columns if name != "game" and any(_entry(row[name]).text for row in table.rows)]
    lines = [Line([_entry(row[name]) for name in columns], row.get("game", ""), _kind(row)) for row in table.rows]
    if compact:
        games = [line.game for line in lines]
        lines.sort(key=lambda line: games.index(line.game))
    numeric = [any(_entry(row[name]).numeric for row in table.rows) for name in columns]
    return Layout(list(map(Entry, map(_heading, columns), numeric)), lines)


def _crossed(rows: list[Row]) -> Layout:
    """Lays out the means as papers do, players against games. Whichever are more numerous become the rows."""
    frame = pd.DataFrame(rows)
    players = frame.sort_values("seeds", key=pd.isna, kind="stable").player.unique()  # the blind player comes last
    crossed = frame.assign(row=frame.index).pivot_table("row", "player", "game", aggfunc="first")
    crossed = crossed.reindex(index=players, columns=frame.game.unique()).rename_axis(index="player", columns="game")
    if (short := crossed.columns.map(game_name)).is_unique:  # whole ids would make it wider than a page
        crossed.columns = short
    crossed = crossed if len(crossed) >= len(crossed.columns) else crossed.T
    headings = [Entry(_heading(crossed.index.name)), *(Entry(name, numeric=True) for name in crossed.columns)]
    lines = [
        Line([Entry(name), *(Entry() if pd.isna(row) else _mean_entry(rows[int(row)]) for row in line)])
        for name, line in crossed.iterrows()
    ]
    return Layout(headings, lines)


def _mean_entry(row: Row) -> Entry:
    mean, error, seeds = row["mean"], row["standard_error"], row["seeds"]
    decimals = sum(abs(mean) < limit for limit in (1000, 10, 1))
    text = " ± ".join(f"{value:,.{decimals}f}" for value in (mean, error) if value is not None)
    text += f" ({seeds}){'†' if row['collapsed'] else ''}" if seeds else ""
    return Entry(text, numeric=True, bold=isinstance(mean, Best))


def _entry(value: Any) -> Entry:
    if isinstance(value, int | float):
        return Entry(number(value), numeric=True, bold=isinstance(value, Best))
    return Entry(value or "")


def _heading(column: str) -> str:
    return column.replace("_per_second", "/s").replace("_", " ").capitalize().replace("Iqm", "IQM")


def _kind(row: Row) -> str:
    if re.search("failed|collapsed|capped", row.get("flags") or row.get("status") or "") or row.get("differs"):
        return "flagged"
    return "reference" if row.get("seeds", 0) is None else ""


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=select_autoescape(["html"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(
    latex=latex, markdown=markdown, lay_out=lay_out, base64=lambda data: base64.b64encode(data).decode()
)
