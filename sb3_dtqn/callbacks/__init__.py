"""Callbacks: thin adapters between SB3 and the rest of the package."""
