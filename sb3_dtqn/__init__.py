"""Transformer Q-networks for Stable-Baselines3."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Importing loads PyTorch and registers the Atari games, which takes seconds. A bare --help needn't wait for that.
if TYPE_CHECKING or sys.argv[1:] not in (["--help"], ["-h"], ["--version"]):
    from sb3_dtqn.api import *  # noqa: F403
    from sb3_dtqn.api import __all__ as __all__
else:

    def __getattr__(name: str) -> Any:
        return getattr(import_module("sb3_dtqn.api"), name)
