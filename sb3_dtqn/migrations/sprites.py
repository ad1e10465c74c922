"""Agents that were trained before the sprite finder ignored the palette's low bit keep the table that they know."""

import re
from typing import Any

# Only a PAL console sets that bit, so the two finders agree in every other game.
_PAL_GAMES = re.compile(
    r"(ALE/)?(Adventure|AirRaid|KeystoneKapers|KingKong|Klax|LaserGates|MrDo|Pacman|SirLancelot|SpaceWar)"
    r"(NoFrameskip)?-v\d"
)


def upgrade_sprites(entry: dict[str, Any], env_id: str) -> dict[str, Any]:
    """The entry of an agent's file of format 2 or less, or of a run or study of format 1."""
    return with_first_finder(entry) if _PAL_GAMES.fullmatch(env_id) else entry


def with_first_finder(entry: dict[str, Any]) -> dict[str, Any]:
    wrappers = entry.get("env_wrapper")
    if isinstance(wrappers, list):
        return {**entry, "env_wrapper": [_pinned(wrapper) for wrapper in wrappers]}
    return {**entry, "env_wrapper": _pinned(wrappers)} if wrappers else entry


def _pinned(wrapper: Any) -> Any:
    named = wrapper if isinstance(wrapper, dict) else {wrapper: {}}
    for name, arguments in named.items():
        if "AtariSprites" in str(name):
            return {name: {"version": 1, **arguments}}
    return wrapper
