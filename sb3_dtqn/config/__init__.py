"""Turns a YAML file, flags or keywords into one typed and validated value, the ``RunSpec``."""
