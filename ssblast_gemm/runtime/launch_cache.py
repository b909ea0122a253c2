"""Keeps prepared launches for reuse, and forgets them all at once when they go stale."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_caches: list[LaunchCache[Any, Any]] = []


class LaunchCache(OrderedDict[Key, Value]):
    """A module's launches, by all that they depend on. Past its limit, the oldest are dropped."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit
        _caches.append(self)

    def keep(self, key: Key, value: Value) -> Value:
        """Stores the value unless the key has one already, and returns the one that it has."""
        kept = self.setdefault(key, value)
        if len(self) > self._limit:
            self.popitem(last=False)
        return kept


def forget_launches() -> None:
    """Makes later calls choose and prepare their kernels afresh."""
    for cache in _caches:
        cache.clear()
