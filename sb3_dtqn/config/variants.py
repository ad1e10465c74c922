"""A config that carries its own overrides, as in ``dtqn,gamma=0.9,policy_kwargs.net_arch=[8]``."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from os.path import isfile
from pathlib import Path
from typing import Any

from sb3_dtqn.config.entry import apply_flags, as_meant
from sb3_dtqn.config.file import read_value
from sb3_dtqn.config.lookup import read_entry, shows_ram
from sb3_dtqn.typed import copied

_NEXT = re.compile(r",(?=[A-Za-z_][\w.]*=)")
_LONGEST_NAME = 120  # it becomes a folder's name


@dataclass(frozen=True)
class Variant:
    config: str | None
    overrides: dict[str, str] = field(default_factory=dict)  # the text of each value, by dotted key
    label: str = ""  # the value of the override `name=`

    @classmethod
    def parse(cls, given: Any) -> "Variant":
        if not isinstance(given, str) or isfile(given):
            return cls(given)
        config, *pieces = _NEXT.split(given)
        items: list[str] = []
        for piece in pieces:
            if items and sum(map(items[-1].count, "([{")) > sum(map(items[-1].count, ")]}")):
                items[-1] += f",{piece}"  # within a value such as dict(a=1,b=2)
            else:
                items.append(piece)
        overrides = dict(item.split("=", 1) for item in items)
        if len(overrides) < len(items) or "" in overrides.values():
            raise ValueError(f"{given}: give each override once, and with a value, as in dtqn,gamma=0.9,n_steps=3")
        if "," in config and not isfile(config):
            raise ValueError(f"There is no config file {config!r}. Overrides are written as in dtqn,gamma=0.9")
        label = overrides.pop("name", "")
        if label and not label.strip(". "):
            raise ValueError(f"{given}: a name needs more than dots and spaces")
        return cls(config, overrides, label)

    def name(self, base: str) -> str:
        """The label if there is one, or else the config's name ``base`` followed by the overrides.

        A dotted key is shortened to its last part.
        """
        overrides = (f"{key.rpartition('.')[2]}={text}" for key, text in self.overrides.items())
        name = self.label or ",".join([base, *overrides])
        if len(name.encode()) > _LONGEST_NAME and name != base:
            raise ValueError(f"{name} is too long for a name: add a short one, as in {base},name=mine,...")
        return name

    def read(self, config: Path, env_id: str, flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """The file's settings for one environment with all overrides applied, and where each was written."""
        ram = shows_ram(env_id, self.apply({}, flags))
        entry, places = read_entry(config, env_id, ram)
        if not ram and shows_ram(env_id, self.apply(entry, flags)):  # the config file itself sets obs_type to "ram"
            entry, places = read_entry(config, env_id, ram=True)
        places.update(dict.fromkeys(flags.get("hyperparams") or {}, "Among the overrides"))
        places.update({key.split(".")[0]: f"Among the overrides of {self.config}" for key in self.overrides})
        return self.apply(entry, flags), places

    def apply(self, entry: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
        """Applies the command's flags to the entry, and then these overrides, which win as the more specific."""
        if flags.get("minutes") and "n_timesteps" in {*self.overrides, *(flags.get("hyperparams") or ())}:
            raise ValueError("n_timesteps and --minutes are two ways to give the budget: leave one out")
        entry = copied(apply_flags(entry, flags))
        for key, text in self.overrides.items():
            *parents, last = (int(part) if part.isdecimal() else part for part in key.split("."))
            inner: Any = entry
            for parent in parents:
                inner[parent] = inner.get(parent) or {}
                if not isinstance(inner := inner[parent], dict):
                    raise ValueError(
                        f"{key} can't be set, since {self.config} gives {parent} as {inner!r} and not as a mapping. "
                        f"Override the whole of {parent}"
                    )
            inner[last] = copied(read_value(key, text))
        return as_meant(entry)
