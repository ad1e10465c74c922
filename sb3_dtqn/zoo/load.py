"""A downloaded agent, for Python programs."""

from collections.abc import Collection
from pathlib import Path
from typing import Any


def load_agent(path: str | Path, device: str = "auto", seed: int = 0, gym_packages: Collection[str] = ()) -> Any:
    """The model in a ``.safetensors`` file that ``sb3-dtqn export`` wrote. Its ``get_env()`` is the game that it plays.

    Nothing in the file is unpickled, evaluated or imported.

    :param seed: seeds the game and the global random generators, as a model's ``seed`` does in SB3
    :param gym_packages: modules that you trust, for an agent whose environment, wrappers or network they define
    """
    from sb3_dtqn.zoo.agent_file import AgentFile  # importing the zoo takes a second, which others needn't wait for

    return AgentFile(path, [gym_packages] if isinstance(gym_packages, str) else gym_packages).make_model(device, seed)
