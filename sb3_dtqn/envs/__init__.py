"""Environments: Atari preprocessing and optional wrappers."""
