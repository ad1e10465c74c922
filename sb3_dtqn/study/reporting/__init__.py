"""The parts of a report. ``sb3_dtqn.study.report`` puts them together."""
