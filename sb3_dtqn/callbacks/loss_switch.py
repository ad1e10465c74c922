"""Callbacks that change the loss of an unmodified DQN."""

from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from sb3_dtqn.callbacks.epsilon import EpisodeEpsilonCallback
from sb3_dtqn.checks import check_number
from sb3_dtqn.learning.dtqn import DTQN
from sb3_dtqn.learning.learner import Learner
from sb3_dtqn.learning.loss_switch import LossSwitch
from sb3_dtqn.learning.objectives import SWITCHABLE
from sb3_dtqn.learning.sampling import sample_transitions
from sb3_dtqn.learning.settings import DTQNSettings
from sb3_dtqn.sb3.models import check_first_action, count_updates
from sb3_dtqn.sb3.rollouts import WholeSteps, lend_class

_own_classes: WeakKeyDictionary[DQN, type[Any]] = WeakKeyDictionary()  # each borrowing model's original class


class _Borrower(DQN, WholeSteps):
    """The class that a stock DQN has while it trains with ``DTQN``'s update."""

    learner: Learner
    replay_buffer: Any

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        sample = partial(sample_transitions, self.replay_buffer, batch_size, self.get_vec_normalize_env(), self.gamma)
        self.learner.train(self, sample, gradient_steps)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "learner"]


class LossSwitchCallback(BaseCallback):
    """Trains with Huber until the loss is flat, and with MSE until it is volatile or not finite.

    The loss in use and the rule's window are saved with the model, and carry on when the callback is given again.

    :param initial_loss: ``"huber"`` or ``"mse"``, for a model that hasn't trained under the rule yet
    :param window: how many updates are judged together, as the means of ten blocks
    :param cooldown: how many updates are ignored at the start and after each switch
    :param flat_tolerance: Huber is flat when the window's halves differ by less than this share of its mean; 0: never
    :param spike_ratio: MSE is volatile when a block's mean exceeds the median block by this factor; ``inf`` for never
    """

    model: DQN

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

    def check(self, model: BaseAlgorithm) -> None:
        """Raises if this callback can't work with that model."""
        if not isinstance(model, DQN):
            raise ValueError(
                f"LossSwitchCallback replaces DQN's loss, which {type(model).__name__} doesn't use: "
                "use DQN or DTQN, or leave this callback out"
            )
        check_first_action(model)
        if not isinstance(model, DTQN):
            return
        if model.learner.objective not in SWITCHABLE.values():
            raise ValueError(
                f"LossSwitchCallback chooses between Huber and MSE: leave it out with loss={model.settings.loss!r}"
            )
        if model.settings.loss == "mse" != self.rule.loss:
            raise ValueError(
                "The model has loss='mse', but this callback would start on Huber: pass initial_loss='mse'"
            )

    def _init_callback(self) -> None:
        self.check(self.model)
        model: Any = self.model
        self.borrows = not isinstance(model, DTQN)
        self.learner = learner = self._lend_learner() if self.borrows else model.learner
        rule, saved = replace(self.rule), learner.switch
        if saved is not None and (saved.updates or learner.switches):
            rule.loss, rule.updates = saved.loss, saved.updates
            rule.blocks, rule.open_block = saved.blocks, saved.open_block
        learner.switch = rule
        if self.borrows:  # these stay on the model after training, and are saved with it
            vars(model).update(loss_switch=learner.switch, loss_switches=learner.switches)
        self.counts_at_start = count_updates(model), learner.metrics.updates

    def _lend_learner(self) -> Learner:
        model: Any = self.model
        # After an exception the model still has the borrowed class, so the class recorded first is kept.
        _own_classes.setdefault(model, type(model))
        lend_class(model, _Borrower)
        model.learner = learner = Learner(DTQNSettings(max_grad_norm=model.max_grad_norm), model.policy)
        learner.set_state({name: vars(model).get(name, fresh) for name, fresh in learner.get_state().items()})
        return learner

    def _on_step(self) -> bool:
        claimed, made = self.counts_at_start
        if count_updates(self.model) > claimed and self.learner.metrics.updates == made:
            raise ValueError(
                f"{type(self.model).__name__}.train computes its own loss, which LossSwitchCallback can't change: "
                "call super().train there, or leave this callback out"
            )
        return True

    def _on_training_end(self) -> None:
        try:
            self.learner.read_results(self.model)
        finally:
            if self.borrows and self.model in _own_classes:  # the zoo calls this twice
                self.model.__class__ = _own_classes.pop(self.model)
                del vars(self.model)["learner"]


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

    def check(self, model: BaseAlgorithm) -> None:
        """Raises if this callback can't work with that model."""
        for callback in self.callbacks:
            callback.check(model)  # type: ignore[attr-defined]
