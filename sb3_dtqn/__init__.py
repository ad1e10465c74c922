"""Transformer Q-networks for Stable-Baselines3. ``__init__.pyi`` lists the public names."""

import ale_py  # noqa: F401  # registers the Atari games
import lazy_loader

from sb3_dtqn.migrations.names import follow_renames

__version__ = "0.3.0"

# Each name is imported on first use, because PyTorch and the zoo take seconds to import and would delay `--help`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
follow_renames()
