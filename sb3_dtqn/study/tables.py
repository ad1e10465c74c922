"""The names under which a report's tables were first released."""

from sb3_dtqn.study.reporting.cells import Cell
from sb3_dtqn.study.reporting.tables import ALL_GAMES, Row, Table, make_tables

__all__ = ["ALL_GAMES", "Cell", "Row", "Table", "make_tables"]
