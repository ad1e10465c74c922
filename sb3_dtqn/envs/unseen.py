"""A base class for the wrappers that we add to a user's environment automatically."""

from typing import Any

import gymnasium as gym


class UnseenWrapper(gym.Wrapper):
    """Forwards reads and writes of public attributes, so ``set_attr`` and ``envs[0].level`` reach the inner env."""

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("_"):
            raise AttributeError(name)
        return self.env.get_wrapper_attr(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "env" or name.startswith("_"):
            super().__setattr__(name, value)
            return
        layer = self.env
        while isinstance(layer, gym.Wrapper) and not hasattr(layer, name):
            layer = layer.env
        setattr(layer, name, value)
