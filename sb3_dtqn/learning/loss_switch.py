"""A rule for switching between the Huber and MSE losses, which the paper's author did by eye."""

from dataclasses import dataclass, field
from math import isfinite
from statistics import fmean, median

from sb3_dtqn.checks import check_choice, check_count, check_number
from sb3_dtqn.learning.objectives import SWITCHABLE

BLOCKS = 10  # single losses are too noisy to judge, so a window is judged by the means of this many blocks


@dataclass
class LossSwitch:
    """Watches the loss of each update and says which loss to use.

    :param loss: the loss in use, ``"huber"`` or ``"mse"``
    :param window: how many updates are judged together
    :param cooldown: how many updates are ignored at the start and after a switch, before a fresh window opens
    :param flat_tolerance: the Huber loss is flat when the means of the window's two halves differ by less than this
        share of the window's mean
    :param spike_ratio: the loss is volatile when a block's mean exceeds the window's median block by this factor
    """

    loss: str = "huber"
    window: int = 5_000
    cooldown: int = 5_000
    flat_tolerance: float = 0.05
    spike_ratio: float = 3.0
    updates: int = field(default=0, init=False)  # since the last switch
    blocks: list[float] = field(default_factory=list, init=False)
    open_block: list[float] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        check_choice("the loss", self.loss, SWITCHABLE)
        check_count("window", self.window, minimum=BLOCKS)
        check_count("cooldown", self.cooldown, minimum=0)
        check_number("flat_tolerance", self.flat_tolerance, low=0)
        check_number("spike_ratio", self.spike_ratio)
        if self.spike_ratio <= 1:
            raise ValueError(f"Need spike_ratio > 1, not {self.spike_ratio}")

    def observe(self, value: float) -> str | None:
        """Takes one update's loss. Returns the reason if that made it switch."""
        self.updates += 1
        if not isfinite(value):
            return self._switch("huber", "the loss is not finite") if self.loss == "mse" else None
        if self.updates <= self.cooldown:
            return None
        self.open_block.append(value)
        if len(self.open_block) < self.window // BLOCKS:
            return None
        self.blocks, self.open_block = [*self.blocks, fmean(self.open_block)][-BLOCKS:], []
        return self._judge() if len(self.blocks) == BLOCKS else None

    def _judge(self) -> str | None:
        # Halves are compared, not single blocks, since each sync of the target network makes the loss jump and sink.
        early, late = fmean(self.blocks[: BLOCKS // 2]), fmean(self.blocks[BLOCKS // 2 :])
        high, middle = max(self.blocks), median(self.blocks)
        volatile = high > self.spike_ratio * middle
        if self.loss == "huber" and not volatile and abs(late - early) < self.flat_tolerance * fmean(self.blocks):
            return self._switch(
                "mse", f"the loss is flat, going from {early:.3g} to {late:.3g} in {self.window} updates"
            )
        if self.loss == "mse" and volatile:
            return self._switch("huber", f"the loss is volatile, reaching {high:.3g} against a median of {middle:.3g}")
        return None

    def _switch(self, loss: str, reason: str) -> str:
        self.loss, self.updates, self.blocks, self.open_block = loss, 0, [], []
        return reason
