"""What files of an older format lack, or mean by a setting whose meaning has changed since."""

from typing import Any

from sb3_dtqn.learning.objectives import SQUASHED, SquashedHLGauss
from sb3_dtqn.learning.reward_scale import KEPT, RewardScale


def upgrade_agent_settings(settings: dict[str, Any], version: int) -> dict[str, Any]:
    return {**settings, "value_range": SQUASHED} if version < 2 and settings.get("value_range") == "auto" else settings


def own_value_range(asked: Any, stored: Any) -> Any:
    """Asking for "auto" doesn't change what a stored network's outputs stand for."""
    return SQUASHED if isinstance(asked, str) and (asked, stored) == ("auto", SQUASHED) else asked


def upgrade_model(model: dict[str, Any]) -> None:
    """Changes the attributes of a ``DTQN`` that has just been loaded."""
    if isinstance(model["policy_kwargs"].get("head"), SquashedHLGauss):
        model["value_range"] = own_value_range(model["value_range"], SQUASHED)
    if "reward_count" in model:  # format 1 counted every reward in full, and this gives the same unit
        count, total, largest = (model.pop(f"reward_{name}") for name in ("count", "total", "largest"))
        kept = min(KEPT, count)
        model["scale"] = RewardScale(count, [largest] * kept, total - kept * largest)
