"""Writes docs/reference.md from the typed settings. Run it after you change one."""

from pathlib import Path
from typing import Any

import sb3_dtqn
from sb3_dtqn.config.entry import ZooSettings
from sb3_dtqn.learning.settings import DTQNSettings
from sb3_dtqn.nets.extractors import DCQNSettings
from sb3_dtqn.nets.graphs import MatrixTokenizer
from sb3_dtqn.nets.grids import GridTokenizer
from sb3_dtqn.nets.history import HistoryExtractor
from sb3_dtqn.nets.picks import Picks
from sb3_dtqn.nets.pixels import PatchTokenizer, ProjectionTokenizer
from sb3_dtqn.nets.player import PlayerOptions
from sb3_dtqn.nets.rows import RowTokenizer
from sb3_dtqn.nets.sprites import SpriteLayers
from sb3_dtqn.nets.structured import VectorSettings
from sb3_dtqn.typed import Settings

PAGE = Path(__file__).parents[1] / "docs/reference.md"
INTRODUCTION = """# Settings

`scripts/reference.py` writes this page from the code. A wrong value raises a `ValueError` that says what the setting
takes. `sb3-dtqn COMMAND --help` lists the flags of a command.
"""
SECTIONS: list[tuple[str, str, list[type[Settings]]]] = [
    (
        "DTQN",
        'These are the constructor\'s defaults. With `make_agent` or `"AutoPolicy"`, the values in '
        "`hyperparams/dtqn.yml` take their place. DQN's other arguments work too.",
        [DTQNSettings],
    ),
    ("A config's entry", "Beside `policy` and the algorithm's arguments, an entry takes these.", [ZooSettings]),
    (
        "Layers",
        "The settings from here to Vectors go in `features_extractor_kwargs`. SB3's `features_dim` sets the width of "
        "the last dense layer. From this table, DCQN and vectors take only the first three settings.",
        [SpriteLayers, PlayerOptions],
    ),
    ("Images", "", [PatchTokenizer.Options, ProjectionTokenizer.Options, DCQNSettings]),
    ("Grids", "", [GridTokenizer.Options]),
    ("Tables and lists", "They also take `normalize_images` and `standardise`, as grids do.", [RowTokenizer.Options]),
    ("Matrices", 'The kind `"matrix"` reads a square table as the links of a graph.', [MatrixTokenizer.Options]),
    ("Vectors", "", [VectorSettings]),
    ("Picks", "These go in `policy_kwargs=dict(picks=dict(...))`.", [Picks]),
]
PRESETS: list[Any] = [
    getattr(sb3_dtqn, f"{name}Extractor")
    for name in ("PlayerDTQN", "SpriteDTQN", "ConvDTQN", "DTQN", "ProjectionDTQN", "DCQN")
]
PRESETS += [sb3_dtqn.GridDTQNExtractor, HistoryExtractor]


def page() -> str:
    lines, shown = [INTRODUCTION], set()
    for title, lead, kinds in SECTIONS:
        lines += [f"## {title}\n", *([f"{lead}\n"] if lead else []), "| Setting and default | Meaning |", "|---|---|"]
        for name, field in (item for kind in kinds for item in kind.model_fields.items()):
            if field.description and (name, field.description) not in shown:
                shown.add((name, field.description))
                lines.append(f"| `{name}={field.default!r}` | {' '.join(field.description.split())} |")
        lines.append("")
    lines += [
        "## Presets\n",
        "Each extractor changes these defaults. Tables, Dicts and your own tokens have the same ones as grids.\n",
    ]
    lines.append(f"- `VectorExtractor`: `dense={VectorSettings().dense}`")
    for extractor in PRESETS:
        own = ", ".join(f"`{name}={value!r}`".replace(" ", "") for name, value in extractor.presets["small"].items())
        lines.append(f"- `{extractor.__name__}`: {own}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
