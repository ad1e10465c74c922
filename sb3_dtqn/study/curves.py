"""The name under which a report's learning curves were first released."""

from sb3_dtqn.study.reporting.curves import draw_curves

__all__ = ["draw_curves"]
