"""Training objectives. Each is a head together with its loss, so other modules needn't know which is in use."""

from abc import ABC, abstractmethod
from math import exp, inf, sinh
from typing import Any

import numpy as np
import torch as th
from torch.nn import functional as F

from sb3_dtqn.checks import check_count
from sb3_dtqn.migrations.models import SQUASHED, is_unpadded
from sb3_dtqn.nets.heads import Head, Histogram
from sb3_dtqn.sb3.torch import constant

_BLUR = 0.75  # bins; the standard deviation of the Gaussian around a target
_MARGIN = 3  # extra bins beyond each end of the user's range, to hold the Gaussian of a target at that end
_KNEE = 3.0  # squashing leaves values below about this as they are
_SQUASHED_LIMIT = 18.0  # a value of about 600


class Objective(Head, ABC):
    """Pass an instance of a subclass as ``DTQN``'s ``loss``. For a new head, override ``n_outputs`` and ``values``."""

    scales_rewards = False  # whether rewards are divided by the mean size of the non-zero rewards so far

    @abstractmethod
    def losses(self, outputs: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """The loss (...) of the taken actions' outputs (..., n_outputs), given the Q-values (...) they should have."""

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest target that it can learn."""
        return -inf, inf


class Huber(Objective):
    def losses(self, outputs: th.Tensor, targets: th.Tensor) -> th.Tensor:
        return F.smooth_l1_loss(self.values(outputs), targets, reduction="none")


class MSE(Huber):
    def losses(self, outputs: th.Tensor, targets: th.Tensor) -> th.Tensor:
        return (self.values(outputs) - targets).square()


class HLGauss(Histogram, Objective):
    """Cross-entropy to a Gaussian around each target, cut into bins (Farebrother et al., arXiv 2403.03950)."""

    def losses(self, outputs: th.Tensor, targets: th.Tensor) -> th.Tensor:
        sigma = _BLUR * (self.high - self.low) / self.n_bins
        below = th.special.ndtr((self.edges(outputs.device) - targets.clamp(self.low, self.high)[..., None]) / sigma)
        probabilities = below.diff() / (below[..., -1:] - below[..., :1])
        return -(probabilities * outputs.log_softmax(dim=-1)).sum(dim=-1)

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low, self.high


class PaddedHLGauss(HLGauss):
    """HL-Gauss for a user's ``value_range``, with extra bins, or targets near either end would be biased inwards."""

    @classmethod
    def around(cls, low: float, high: float, n_bins: int) -> "PaddedHLGauss":
        margin = _MARGIN * (high - low) / n_bins
        return cls(low - margin, high + margin, n_bins + 2 * _MARGIN)

    def losses(self, outputs: th.Tensor, targets: th.Tensor) -> th.Tensor:
        return super().losses(outputs, targets.clamp(*self.bounds))

    @property
    def bounds(self) -> tuple[float, float]:
        margin = _MARGIN * (self.high - self.low) / self.n_bins
        return round(self.low + margin, 12), round(self.high - margin, 12)


class _Squashing(HLGauss):
    """HL-Gauss on ``asinh`` of the value, so that a few bins serve small returns and large ones.

    ``low`` and ``high`` bound the squashed value. The transform is that of Pohlen et al. (arXiv 1805.11593) in spirit.
    """

    scales_rewards = True
    initial_scale = 0.01  # over so wide a range, a fresh head's noise would be as large as a reward

    def losses(self, outputs: th.Tensor, targets: th.Tensor) -> th.Tensor:
        return super().losses(outputs, _KNEE * (targets / _KNEE).asinh())

    @property
    def bounds(self) -> tuple[float, float]:
        return _KNEE * sinh(self.low / _KNEE), _KNEE * sinh(self.high / _KNEE)


class WideHLGauss(_Squashing):
    """Used for ``value_range="auto"``. It averages unsquashed values, so a rare large reward counts in full."""

    def values(self, outputs: th.Tensor) -> th.Tensor:
        prior, bin_values = self._constants(outputs.device)
        return ((outputs + prior).softmax(dim=-1) * bin_values).sum(dim=-1)

    def losses(self, outputs: th.Tensor, targets: th.Tensor) -> th.Tensor:
        return super().losses(outputs + self._constants(outputs.device)[0], targets)

    @constant
    def _constants(self, device: th.device) -> tuple[th.Tensor, th.Tensor]:
        """What is added to each bin's logit, and the value that the bin stands for."""
        centres = self.centres(device)
        # Far bins start nearly empty, since even a little probability there would swamp the gaps between actions.
        prior = -2 / _KNEE * centres.abs()
        # Blurring a target and rounding it to a bin each inflate the mean of sinh by a constant, which is divided out.
        width = (self.high - self.low) / self.n_bins / _KNEE
        inflation = exp((_BLUR * width) ** 2 / 2) * sinh(width / 2) / (width / 2)
        return prior, _KNEE / inflation * (centres / _KNEE).sinh()


class SquashedHLGauss(_Squashing):
    """``value_range="auto"`` in files of format 1. It averages before unsquashing, which undervalues rare rewards."""

    def values(self, outputs: th.Tensor) -> th.Tensor:
        return _KNEE * (super().values(outputs) / _KNEE).sinh()


_AUTOMATIC = {"auto": WideHLGauss, SQUASHED: SquashedHLGauss}
SWITCHABLE = {"huber": Huber(), "mse": MSE()}  # they share a head, so one can take over from the other


def make_objective(loss: str | Objective, value_range: Any = None, n_bins: Any = 51) -> Objective:
    """The objective that ``DTQN``'s arguments of these names ask for."""
    if loss != "hl_gauss":
        if value_range is not None:
            raise ValueError(f"only loss='hl_gauss' uses value_range: with loss={loss!r}, pass value_range=None")
        return loss if isinstance(loss, Objective) else SWITCHABLE["huber" if loss == "auto" else loss]
    check_count("n_bins", n_bins, minimum=2)
    if isinstance(value_range, str) and value_range in _AUTOMATIC:
        return _AUTOMATIC[value_range](-_SQUASHED_LIMIT, _SQUASHED_LIMIT, n_bins)
    if is_unpadded(value_range):
        return HLGauss(value_range[0], value_range[1], n_bins)
    ends = np.asarray(value_range)
    if ends.shape != (2,) or ends.dtype.kind not in "iuf" or not -inf < ends[0] < ends[1] < inf:
        raise ValueError(
            "loss='hl_gauss' needs value_range=(lowest, highest), wide enough for every discounted return: "
            f"(-10, 10) suits clipped Atari rewards, and 'auto' any. It got {value_range}"
        )
    return PaddedHLGauss.around(value_range[0], value_range[1], n_bins)
