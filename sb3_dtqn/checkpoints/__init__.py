"""Checkpoints: their files, and what of a model goes into them."""
