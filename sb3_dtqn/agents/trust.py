"""Checks the settings in an agent's file. The file may come from a stranger, so they must not be able to run code.

The zoo evaluates some settings and imports others, but here a file never causes an import. Each name must refer to a
class that is already loaded, has the base class that its setting requires, and comes from a module that is on our list
or that the user trusts.
"""

import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import gymnasium as gym
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnvWrapper
from torch import nn

from sb3_dtqn.migrations.names import RENAMED

_KINDS: dict[str, type] = {
    "policy": BasePolicy,
    "replay_buffer_class": ReplayBuffer,
    "env_wrapper": gym.Wrapper,
    "vec_env_wrapper": VecEnvWrapper,
    "features_extractor_class": BaseFeaturesExtractor,
    "activation_fn": nn.Module,
}
_WRAPPERS = ("env_wrapper", "vec_env_wrapper")
# No class of the kinds above in these modules opens a file, as Monitor and RecordVideo do.
_KNOWN_MODULES = (
    "sb3_dtqn",
    "gymnasium.wrappers.common",
    "gymnasium.wrappers.stateful_observation",
    "gymnasium.wrappers.stateful_reward",
    "gymnasium.wrappers.transform_observation",
    "gymnasium.wrappers.transform_reward",
    "rl_zoo3.gym_patches",
    "rl_zoo3.wrappers",
    "stable_baselines3.common.atari_wrappers",
    "stable_baselines3.common.torch_layers",
    "stable_baselines3.dqn.policies",
    "torch.nn.modules.activation",
)
_EVALUATED = re.compile(r"normalize|callback|.*_(class|kwargs)")  # keys whose string values would be evaluated
_CODE_OR_PATH = re.compile(r"[()/\\:]|\.\s*[^\W\d]")  # an environment may import or open what its arguments name


def with_trusted_classes(settings: Mapping[str, Any], env_id: str, packages: Collection[str]) -> dict[str, Any]:
    """Checks the settings and resolves their class names, so that a ``Builder`` has nothing left to evaluate.

    :param packages: the modules that the user trusts, already imported. Their classes may take any arguments.
    """
    ready: dict[str, Any] = {}
    for key, value in settings.items():
        if key in _WRAPPERS:
            ready[key] = []
            for name, arguments in _wrappers(value):
                wrapper = _find_class(key, name, packages)
                ready[key].append({wrapper: arguments})
                if not _within(wrapper.__module__, packages):
                    _check_plain(name, arguments)
        elif key == "policy_kwargs" and isinstance(value, dict):
            ready[key] = with_trusted_classes(value, env_id, packages)
        elif key in _KINDS:
            found = _find_class(key, value, packages)
            ready[key] = value if key == "policy" else found  # the zoo expects the policy as a string
        elif key == "callback" or (isinstance(value, str) and _EVALUATED.fullmatch(key)):
            raise ValueError(f"{key}={value!r} would be run as Python")
        else:
            ready[key] = value
            if key != "picks" and (key != "env_kwargs" or not _within(_home_of(env_id), packages)):
                _check_plain(key, value)
    return ready


def with_named_classes(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces classes with their dotted names, in those settings that ``with_trusted_classes`` resolves again.

    In any other setting, a name would stay a string after loading.
    """
    named = dict(settings)
    for key, value in settings.items():
        if key in _WRAPPERS and isinstance(value, list):
            named[key] = [_name(item) for item in value]
        elif key == "policy_kwargs" and isinstance(value, dict):
            named[key] = with_named_classes(value)
        elif key in _KINDS:
            named[key] = _name(value)
    return named


def _name(part: Any) -> Any:
    """Returns a class's dotted name. In a ``{class: arguments}`` dict, it replaces the key."""
    if isinstance(part, dict):
        return {_name(owner): arguments for owner, arguments in part.items()}
    return f"{part.__module__}.{part.__qualname__}" if isinstance(part, type) else part


def foreign_modules(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yields the modules that a user must trust to load these settings. Their classes must be loaded already."""
    for key, value in {**settings, **settings.get("policy_kwargs", {})}.items():
        names = [name for name, _ in _wrappers(value)] if key in _WRAPPERS else [value] if key in _KINDS else []
        for name in names:
            if (found := _loaded(name)) and not _within(found.__module__, _KNOWN_MODULES):
                named_in = name.rpartition(".")[0]
                yield from [found.__module__, *([] if _within(found.__module__, [named_in]) else [named_in])]


def _wrappers(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the name and the arguments of each wrapper in a setting."""
    for item in value if isinstance(value, list) else [value]:
        yield next(iter(item.items())) if isinstance(item, dict) and len(item) == 1 else (item, {})


def _loaded(name: Any) -> Any:
    module, _, attribute = RENAMED.get(str(name), str(name)).rpartition(".")
    if module == "sb3_dtqn":
        return getattr(sys.modules[module], attribute, None)
    # Another module's __getattr__ might import something, so only its __dict__ is read.
    return getattr(sys.modules.get(module), "__dict__", {}).get(attribute)


def _find_class(key: str, name: Any, packages: Collection[str]) -> type:
    found, module = _loaded(name), str(name).rpartition(".")[0]
    if isinstance(found, type) and issubclass(found, _KINDS[key]):
        if _within(module := found.__module__, [*_KNOWN_MODULES, *packages]):
            return found
    elif found is not None or not module.replace(".", "").isidentifier():
        raise ValueError(f"{key} names {name!r}, which is no {_KINDS[key].__name__}")
    elif _within(module, ["sb3_dtqn"]):
        raise ValueError(f"{key} names {name!r}, which this release lacks: upgrade sb3_dtqn")
    raise ValueError(f"{key} names {name!r}. If you trust that code, pass --gym-packages {module}")


def _check_plain(key: str, value: Any) -> None:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_plain(key, item)
    elif isinstance(value, str) and _CODE_OR_PATH.search(value):
        raise ValueError(
            f"{key} holds {value!r}, which may name code or a file. "
            "Only an environment or wrapper from one of --gym-packages may be given such text"
        )


def _home_of(env_id: str) -> str:
    maker = gym.registry[env_id].entry_point if env_id in gym.registry else ""
    return maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", "")


def _within(name: str, modules: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)
