"""Keeps older agents on version 1 of the sprite finder, which didn't ignore the palette's low bit."""

import re
from typing import Any

# Only a PAL console sets that bit, so the two finders agree in every other game.
_PAL_GAMES = re.compile(
    r"(ALE/)?(Adventure|AirRaid|KeystoneKapers|KingKong|Klax|LaserGates|MrDo|Pacman|SirLancelot|SpaceWar)"
    r"(NoFrameskip)?-v\d"
)


def upgrade_sprites(entry: dict[str, Any], env_id: str) -> dict[str, Any]:
    """Pins the first finder in a PAL game's entry, from an agent's file before format 3 or a format 1 run or study."""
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
