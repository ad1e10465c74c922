"""Groups runs by game and config, and chooses which runs and scores represent each group."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from sb3_dtqn.evaluation.play import Games
from sb3_dtqn.report.record import FINAL, SOURCES, Record


class Cell(NamedTuple):
    """One config on one game."""

    runs: list[Record]
    scored: list[Record]  # one run for each seed: the finished runs or, if there are none, those under way
    source: str

    @property
    def means(self) -> list[float]:
        return [fmean(run.scores[self.source]) for run in self.scored if run.status == "finished"]

    @property
    def kinds(self) -> set[str]:
        """The ways in which the cell's scores were measured. Only scores of one kind are ranked together."""
        how = [f" {run.scoring}" if self.source == FINAL and run.scoring else "" for run in self.scored]
        return {self.source + each for each in how}

    @property
    def blind_players(self) -> dict[str, Games]:
        """The games of random play and of the best held action and cycle. A score file lists each kind's best first."""
        baselines = next((run.baselines for run in self.runs if run.baselines), {})
        first = {name.split()[0]: name for name in reversed(baselines)}
        return {first[kind]: baselines[first[kind]] for kind in ("random", "hold", "cycle") if kind in first}


Cells = dict[str, dict[str, Cell]]  # by game, then by config
EMPTY = Cell([], [], "")


def group(records: list[Record]) -> Cells:
    grouped: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        grouped[record.env][record.config].append(record)
    return {env: {config: _cell(runs) for config, runs in configs.items()} for env, configs in grouped.items()}


def all_cells(games: Cells) -> list[Cell]:
    return [cell for cells in games.values() for cell in cells.values()]


def scored_runs(games: Cells) -> list[Record]:
    return [run for cell in all_cells(games) for run in cell.scored]


def comparable(cells: Iterable[Cell]) -> bool:
    """Whether their finished runs were all scored in one way."""
    return len(sources_of(cell for cell in cells if cell.means)) <= 1


def sources_of(cells: Iterable[Cell]) -> set[str]:
    """Returns the cells' score sources, adding how each was measured if one source was measured in several ways."""
    cells = list(cells)
    sources, kinds = {cell.source for cell in cells if cell.source}, {kind for cell in cells for kind in cell.kinds}
    return kinds if len(kinds) > len(sources) else sources


def poolable(games: Cells) -> dict[str, bool]:
    """Maps each config to whether it can be pooled across games: its name never stands for several settings on one."""
    return {config: not cell.runs[0].ambiguous for cells in games.values() for config, cell in cells.items()}


def best_source(run: Record) -> str:
    return next((source for source in SOURCES if source in run.scores), "")


def _cell(runs: list[Record]) -> Cell:
    usable = [run for run in runs if run.scores and run.status != "failed"]
    usable = [run for run in usable if run.status == "finished"] or usable
    scored = list({run.seed: run for run in usable}.values())  # a repeated seed is no new evidence
    source = max((best_source(run) for run in scored), key=SOURCES.index, default="")
    source = next((kind for kind in SOURCES if scored and all(kind in run.scores for run in scored)), source)
    return Cell(runs, [run for run in scored if source in run.scores], source)
