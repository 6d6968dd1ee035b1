"""Saved entries that a live module or container has no place for. Another rank may have, as a pipeline stage does."""

from collections.abc import Callable, Iterable, Mapping, Sequence

Keys = dict[str, list[str]]  # for each container that a rank has, by its name


def unclaimed(by_rank: Iterable[Mapping[str, Sequence[str]]]) -> Keys:
    """The keys that every rank with that container has left."""
    common: Keys = {}
    for containers in by_rank:
        for name, keys in containers.items():
            left = set(keys)
            common[name] = [key for key in common.get(name, keys) if key in left]
    return common


class Surplus:
    def __init__(self) -> None:
        self.keys: Keys = {}
        self._takers: dict[str, Callable[[list[str]], object]] = {}

    def __bool__(self) -> bool:
        return any(self.keys.values())

    def offer(self, name: str, keys: list[str], take: Callable[[list[str]], object]) -> None:
        """`take` will be given those that no rank has, if there are any."""
        self.keys[name] = keys
        self._takers[name] = take

    def settle(self, by_rank: list[Keys]) -> None:
        for name, keys in unclaimed(by_rank).items():
            if keys and name in self._takers:
                self._takers[name](keys)
