"""DQN policies, each of which brings its own network.

The zoo can't resolve our classes inside ``policy_kwargs``, and its tuner replaces ``policy_kwargs`` altogether.
So a YAML file names one of these classes instead, which sets the architecture, the size and the optimizer.
"""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn

from sb3_dtqn.actions import Choices
from sb3_dtqn.checks import check_count, check_flag
from sb3_dtqn.migrations.models import upgrade_policy_arguments
from sb3_dtqn.nets.choices import ChoiceNetwork
from sb3_dtqn.nets.extractors import ConvDTQNExtractor, DCQNExtractor, DTQNExtractor, ProjectionDTQNExtractor
from sb3_dtqn.nets.history import HistoryExtractor
from sb3_dtqn.nets.limits import check_weights, dense_weights
from sb3_dtqn.nets.picking import PickingNetwork
from sb3_dtqn.nets.player import PlayerDTQNExtractor
from sb3_dtqn.nets.q_network import HEAD_ARGUMENTS, HistoryQNetwork, QHeadNetwork
from sb3_dtqn.nets.sprites import SpriteDTQNExtractor
from sb3_dtqn.sb3.models import network_arguments
from sb3_dtqn.sb3.torch import accept_compiled_names, all_modules
from sb3_dtqn.spaces import MASK, as_stored


class QPolicy(DQNPolicy):
    """SB3's ``DQNPolicy`` with fused AdamW, and no hidden layers after an extractor that has its own.

    :param picks: whether action ``i`` picks token ``i``, and takes its value from it: True, a Dict's key, or ``Picks``
    :param choices: the sizes that a ``ChoiceNetwork`` is built for, which ``DTQN`` sets
    :param kwargs: the other arguments of ``DQNPolicy``, and those of ``QHeadNetwork``, which ``DTQN`` sets
    """

    extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    extractor_kwargs: ClassVar[dict[str, Any]] = {}
    network: ClassVar[type[QHeadNetwork]] = QHeadNetwork
    adam_eps: ClassVar[float] = 1.5e-4  # Rainbow's; steadier than PyTorch's 1e-8 on batches of 32
    adam_kwargs: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        optimizer_class: type[th.optim.Optimizer] = th.optim.AdamW,
        optimizer_kwargs: dict[str, Any] | None = None,
        picks: Any = False,
        choices: Any = None,
        **kwargs: Any,
    ) -> None:
        extractor = features_extractor_class or self.extractor
        if net_arch is None:
            net_arch = [64, 64] if extractor in (FlattenExtractor, CombinedExtractor) else []
        if isinstance(net_arch, dict | str) or not isinstance(net_arch, Iterable):
            raise ValueError(f"net_arch must be a list of layer widths, such as [64, 64], not {net_arch!r}")
        for width in net_arch:
            check_count("each width in net_arch", width)
        check_flag("normalize_images", kwargs.get("normalize_images"))
        if optimizer_class is th.optim.AdamW:
            optimizer_kwargs = {"fused": True, "eps": self.adam_eps, **self.adam_kwargs, **(optimizer_kwargs or {})}
        kwargs = upgrade_policy_arguments(kwargs)
        self.head_kwargs = {name: kwargs.pop(name) for name in HEAD_ARGUMENTS if name in kwargs}
        self.head_kwargs |= {"picks": picks} if picks else {}
        self.head_kwargs |= {"choices": choices} if choices else {}
        super().__init__(
            observation_space,
            action_space,
            lr_schedule,
            net_arch,
            features_extractor_class=extractor,
            features_extractor_kwargs={**self.extractor_kwargs, **(features_extractor_kwargs or {})},
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            **kwargs,
        )
        accept_compiled_names(self)

    def make_q_net(self, plain: bool = False) -> QNetwork:
        """:param plain: give the network one output for each action, whatever head the policy has"""
        arguments = network_arguments(self)
        widths = [arguments["features_dim"], *arguments["net_arch"], Choices(self.action_space).n_columns]
        check_weights(f"net_arch={arguments['net_arch']} with {widths[-1]} actions", dense_weights(widths))
        head = {name: value for name, value in self.head_kwargs.items() if name not in HEAD_ARGUMENTS or not plain}
        if "choices" in head:
            return ChoiceNetwork(**arguments, **head, plain=plain).to(self.device)
        network = PickingNetwork if "picks" in head else self.network
        return network(**arguments, **head).to(self.device)

    def set_training_mode(self, mode: bool) -> None:
        # SB3 calls this at every step, and Module.train takes a tenth as long as a small network's forward pass.
        if mode != self.q_net.training:
            modules = all_modules(self.q_net)
            if all(type(module).train is nn.Module.train for module in modules):
                for module in modules:
                    vars(module)["training"] = mode
            else:
                self.q_net.set_training_mode(mode)
        self.training = mode

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(self._as_trained(observation), *args, **kwargs)

    def is_vectorized_observation(self, observation: Any) -> bool:
        return super().is_vectorized_observation(self._as_trained(observation))

    def obs_to_tensor(self, observation: Any) -> tuple[PyTorchObs, bool]:
        return super().obs_to_tensor(self._as_trained(observation))

    def _as_trained(self, observation: Any) -> Any:
        """Converts a raw observation as ``usable_observations`` does in training, so that ``predict`` accepts it."""
        return as_stored(self.observation_space, observation)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), **self.head_kwargs}


class MultiInputPolicy(QPolicy):
    extractor = CombinedExtractor


class HistoryPolicy(QPolicy):
    extractor = HistoryExtractor
    network = HistoryQNetwork
    adam_eps = 1e-8  # its rewards aren't clipped to 1, and may give gradients far below Rainbow's epsilon

    def _as_trained(self, observation: Any) -> Any:
        if not isinstance(observation, tuple) and not (isinstance(observation, dict) and MASK in observation):
            raise ValueError("HistoryPolicy acts on a window: step an environment under HistoryWrapper, as in training")
        return observation  # a tuple is the (observation, info) from reset, for which SB3 has its own error


class ViTPolicy(QPolicy):
    extractor = DTQNExtractor


class ProjectionPolicy(QPolicy):
    extractor = ProjectionDTQNExtractor


class StandardisedProjectionPolicy(ProjectionPolicy):
    extractor_kwargs: ClassVar = {"standardise": True}


class ConvPolicy(QPolicy):
    extractor = ConvDTQNExtractor


class DCQNPolicy(QPolicy):
    extractor = DCQNExtractor


class SpritePolicy(QPolicy):
    extractor = SpriteDTQNExtractor


class PlayerPolicy(QPolicy):
    extractor = PlayerDTQNExtractor
    adam_eps = 1e-5
    adam_kwargs: ClassVar = {"weight_decay": 0.2}


class PaperPolicy(QPolicy):
    extractor_kwargs: ClassVar = {"size": "paper"}
    adam_eps = 1e-8


class PaperViTPolicy(PaperPolicy):
    extractor = DTQNExtractor


class PaperProjectionPolicy(PaperPolicy):
    extractor = ProjectionDTQNExtractor


class PaperConvPolicy(PaperPolicy):
    extractor = ConvDTQNExtractor


class PaperDCQNPolicy(PaperPolicy):
    extractor = DCQNExtractor
