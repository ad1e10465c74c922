"""What a report's figures share: a line style for each config, and export to SVG and PDF."""

import io
import textwrap
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.figure import Figure

WIDTH = 4.6  # inches: legible both on a phone and in one column of a paper
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe and Ito's, less yellow
_MARKERS = "osDXP*ph"  # one more than the colours, so that colour and marker pairs seldom repeat
_DASHES = ["-", "--", "-.", ":"]
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "figure.constrained_layout.use": True,
    "font.size": 9.5,
    "pdf.fonttype": 42,  # publishers refuse matplotlib's default, Type 3
    "svg.hashsalt": "report",  # the same runs give the same bytes
    "text.parse_math": False,
    "text.usetex": False,
}
Looks = dict[str, dict[str, Any]]  # by config, the arguments for its lines


class Picture(NamedTuple):
    name: str
    description: str
    svg: bytes
    pdf: bytes


def styled() -> AbstractContextManager[None]:
    """Returns the matplotlib context within which figures must be both drawn and saved."""
    return rc_context(_STYLE)


def looks(configs: list[str]) -> Looks:
    """Gives each config a colour, and a marker for greyscale print. Once the colours run out, lines are dashed."""
    return {
        config: {
            "color": _COLOURS[index % len(_COLOURS)],
            "marker": _MARKERS[index % len(_MARKERS)],
            "linestyle": _DASHES[index // len(_COLOURS) % len(_DASHES)],
            "markersize": 4.5,
        }
        for index, config in enumerate(configs)
    }


def wrapped(name: str) -> str:
    """Wraps a long name, which would otherwise leave no room for the axes."""
    return textwrap.fill(name, 24)


def add_legend(figure: Figure, entries: Mapping[str, Artist]) -> None:
    """Adds a legend below the axes, and makes the figure taller by the legend's height."""
    labels = [wrapped(name) for name in entries]
    columns = 3 if max(map(len, labels), default=0) <= 14 else 2
    legend = figure.legend(entries.values(), labels, loc="outside lower center", ncols=columns, frameon=False)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def to_svg(figure: Figure) -> bytes:
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()


def to_picture(figure: Figure, name: str, description: str) -> Picture:
    svg = to_svg(figure)
    figure.set_layout_engine("none")  # laying out takes as long as drawing, and once is enough
    figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return Picture(name, description, svg, pdf.getvalue())
