"""Replay: compressed storage, sampling and priorities."""
