"""Callbacks that change the loss of an unmodified DQN."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from sb3_dtqn.callbacks.epsilon import EpisodeEpsilonCallback
from sb3_dtqn.checks import check_number
from sb3_dtqn.compat.models import check_first_action, count_updates
from sb3_dtqn.compat.rollouts import lend_class
from sb3_dtqn.learning.learner import Learner
from sb3_dtqn.learning.loss_switch import LossSwitch
from sb3_dtqn.learning.objectives import SWITCHABLE

_own_classes: WeakKeyDictionary[DQN, type[Any]] = WeakKeyDictionary()  # of the models that have Learner on loan


class LossSwitchCallback(BaseCallback):
    """Trains with Huber until the loss is flat, and with MSE until it is volatile or not finite.

    The loss in use and the rule's window are saved with the model, and carry on when the callback is given again.

    :param initial_loss: ``"huber"`` or ``"mse"``, for a model that hasn't trained under the rule yet
    :param window: how many updates are judged together, as the means of ten blocks
    :param cooldown: how many updates are ignored at the start and after each switch
    :param flat_tolerance: Huber is flat when the window's halves differ by less than this share of its mean; 0: never
    :param spike_ratio: MSE is volatile when a block's mean exceeds the median block by this factor; ``inf`` for never
    """

    model: Learner

    def __init__(
        self,
        initial_loss: str = "huber",
        window: int = LossSwitch.window,
        cooldown: int = LossSwitch.cooldown,
        flat_tolerance: float = LossSwitch.flat_tolerance,
        spike_ratio: float = LossSwitch.spike_ratio,
        verbose: int = 0,
    ) -> None:
        check_number("verbose", verbose or 0)
        super().__init__(verbose)
        self.rule = LossSwitch(initial_loss, window, cooldown, flat_tolerance, spike_ratio)

    def _init_callback(self) -> None:
        if not isinstance(self.model, DQN):
            raise ValueError(
                f"LossSwitchCallback replaces DQN's loss, which {type(self.model).__name__} doesn't use: "
                "use DQN or DTQN, or leave this callback out"
            )
        check_first_action(self.model)
        # After an exception, the model still has the class that it was lent then.
        self.own_class = _own_classes.setdefault(self.model, type(self.model))
        lend_class(self.model, Learner)
        if self.model.objective not in SWITCHABLE.values():
            raise ValueError(
                f"LossSwitchCallback chooses between Huber and MSE: leave it out with loss={self.model.loss!r}"
            )
        if self.model.loss == "mse" != self.rule.loss:
            raise ValueError(
                "The model has loss='mse', but this callback would start on Huber: pass initial_loss='mse'"
            )

        rule, saved = replace(self.rule), self.model.loss_switch
        if saved is not None and (saved.updates or self.model.loss_switches):
            rule.loss, rule.updates = saved.loss, saved.updates
            rule.blocks, rule.open_block = saved.blocks, saved.open_block
        self.model.loss_switch = rule
        vars(self.model).setdefault("loss_switches", ())  # so that it outlasts the borrowed class
        self.updates_at_start = count_updates(self.model)
        vars(self.model).pop("_progress", None)

    def _on_step(self) -> bool:
        # Only Learner.train sets this attribute.
        if count_updates(self.model) > self.updates_at_start and "_progress" not in vars(self.model):
            raise ValueError(
                f"{self.own_class.__name__}.train computes its own loss, which LossSwitchCallback can't change: "
                "call super().train there, or leave this callback out"
            )
        return True

    def _on_training_end(self) -> None:
        try:
            if isinstance(self.model, Learner):  # the zoo calls this twice
                self.model.catch_up()
        finally:
            self.model.__class__ = _own_classes.pop(self.model, self.own_class)
            vars(self.model).pop("_progress", None)


class DTQNCallback(CallbackList):
    """The paper's training rules in one: :class:`LossSwitchCallback` and :class:`EpisodeEpsilonCallback`.

    :param rule: ``window``, ``cooldown``, ``flat_tolerance`` and ``spike_ratio``
    """

    def __init__(
        self,
        initial_loss: str = "huber",
        start: float = 1.0,
        end: float = 0.1,
        decay_episodes: int = 10_000,
        verbose: int = 0,
        **rule: Any,
    ) -> None:
        loss_switch = LossSwitchCallback(initial_loss, verbose=verbose, **rule)
        super().__init__([loss_switch, EpisodeEpsilonCallback(start, end, decay_episodes, verbose)])
