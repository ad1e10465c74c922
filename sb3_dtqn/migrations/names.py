"""Saved models, buffers and configs name classes by their module. This table lets those classes move."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

RENAMED = {
    "sb3_dtqn.nets.custom.TokenDTQNExtractor": "sb3_dtqn.nets.structured.TokenDTQNExtractor",
    "sb3_dtqn.replay.buffer._unpickle_chunk": "sb3_dtqn.replay.snapshot.restore_chunk",
}
BLANK_CONTROL = "agent, blanked screen"  # the name of the control in older score files


def _find_renamed(module: str, name: str) -> Any:
    if f"{module}.{name}" not in RENAMED:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return resolve_name(RENAMED[f"{module}.{name}"])


class _Forwarding(MetaPathFinder, Loader):
    """An import hook that forwards a moved class's old name to its new one, even if the old module is gone.

    It has to be an import hook because SB3's ``load`` does the unpickling, and accepts no custom unpickler.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if not any(old.rpartition(".")[0] == name for old in RENAMED):
            return None
        if (spec := PathFinder.find_spec(name, path)) is None:
            return ModuleSpec(name, self)
        spec.loader_state, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find_renamed, module.__name__)
        if module.__spec__ and (own := module.__spec__.loader_state):
            module.__loader__ = module.__spec__.loader = own
            own.exec_module(module)


def follow_renames() -> None:
    sys.meta_path.insert(0, _Forwarding())
