"""Reliances on private or surprising parts of other libraries. Each has a test that names it, in tests/compat."""
