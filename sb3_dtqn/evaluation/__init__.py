"""Evaluation: whole games, and the baselines that give a score its meaning."""
