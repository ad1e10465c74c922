"""Turns the runs in a folder into a verdict, tables and figures."""
