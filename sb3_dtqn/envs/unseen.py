"""A base for the wrappers that we add to a user's environment unasked."""

from typing import Any

import gymnasium as gym


class UnseenWrapper(gym.Wrapper):
    """Passes public attributes through both ways, so that ``set_attr`` and ``envs[0].level`` still reach their mark."""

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
