"""Results that are slow to compute and safe to lose."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sb3_dtqn.files import atomic_write


def cache_folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("SB3_DTQN_CACHE") or Path(shared, "sb3_dtqn"))


def cached(key: Any, compute: Callable[[], Any]) -> Any:
    """Returns ``compute()`` after a round trip through JSON, cached on disk. A bad cache only costs recomputing it.

    :param key: everything that determines the result
    """
    path = cache_folder() / f"{_digest(key)[:32]}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored["sha256"] == _digest([key, stored["value"]]):
            return stored["value"]
    value = json.loads(json.dumps(compute()))
    with suppress(OSError), atomic_write(path) as file:
        file.write(json.dumps(dict(key=key, value=value, sha256=_digest([key, value])), default=repr).encode())
    return value


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()
