"""Builds a model and its environment from a ``RunSpec`` or from an agent's file."""
