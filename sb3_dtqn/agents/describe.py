"""Finds and describes a model's network."""

from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn


def q_network(model: BaseAlgorithm) -> Any:
    """The network that acts, without its target."""
    return getattr(model, "q_net", getattr(model, "quantile_net", model.policy))


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def describe(model: BaseAlgorithm) -> str:
    """Which network is in use, how large it is and where it runs."""
    extractor, parameters = q_network(model).features_extractor, count_parameters(q_network(model))
    size = f" ({extractor.size})" if hasattr(extractor, "size") else ""
    return f"{type(model).__name__} with {type(extractor).__name__}{size}, {parameters:,} parameters, on {model.device}"
