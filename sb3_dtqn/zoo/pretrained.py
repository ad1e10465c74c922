"""A run that starts from a saved model trains that model's network, whatever its config says."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from sb3_dtqn.zoo.spec import RunSpec

_SET_BY_DTQN = ("dueling", "histogram", "head")


def with_its_network(spec: RunSpec, arguments: dict[str, Any], model: Any) -> RunSpec:
    """The run with the model's own ``policy`` and ``policy_kwargs`` in its settings, so that its record is true.

    :param arguments: the config's, as they would have been given to the algorithm
    """
    saved = {key: value for key, value in model.policy_kwargs.items() if spec.algo != "dtqn" or key not in _SET_BY_DTQN}
    wanted, name = arguments.get("policy_kwargs") or {}, Path(spec.trained_agent).name
    for key, value in wanted.items():
        if _named(value) != _named(own := model.policy_kwargs.get(key, getattr(model.policy, key, None))):
            raise ValueError(
                f"policy_kwargs asks for {key}={value!r}, but {name} has {own!r}, and a saved network "
                "can't be changed: leave policy_kwargs out, or train without -i"
            )
    settings = dict(spec.settings)
    if model.policy_aliases.get(arguments["policy"], arguments["policy"]) is not model.policy_class:
        settings["policy"] = _named(model.policy_class)
        warnings.warn(
            f"The network is the {model.policy_class.__name__} in {name}, not the config's {spec.settings['policy']}",
            stacklevel=2,
        )
    if saved.keys() - wanted.keys():
        settings["policy_kwargs"] = _named(saved)
    return replace(spec, settings=settings)


def _named(value: Any) -> Any:
    """As a config would have it."""
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, dict):
        return {key: _named(item) for key, item in value.items()}
    return [_named(item) for item in value] if isinstance(value, list | tuple) else value
