"""The latest known state of one kind of object."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from tokenyard_core.kube.resources import Key, Object, key_of

T = TypeVar("T")


class ObjectStore(Generic[T]):
    """Holds what `read` makes of each object of one kind, for as long as the process runs.

    Lists, watch events and the replies to our own writes arrive in any order. The highest
    resourceVersion wins, so a pass never sees an object older than its last write. A kopf index
    takes no such replies, and keeps objects that were deleted during an outage.
    """

    def __init__(self, read: Callable[[Object], T]) -> None:
        self._read = read
        self._listed_version = 0
        self._versions: dict[Key, int] = {}
        """Also of objects deleted since the last list, so that a late event cannot revive them."""
        self.items: dict[Key, T] = {}

    def read(self, obj: Object) -> tuple[int, T]:
        return int(obj["metadata"]["resourceVersion"]), self._read(obj)

    def put(self, obj: Object) -> None:
        key = key_of(obj)
        if int(obj["metadata"]["resourceVersion"]) > self._version_of(key):
            self._versions[key], self.items[key] = self.read(obj)

    def remove(self, obj: Object) -> None:
        key, version = key_of(obj), int(obj["metadata"]["resourceVersion"])
        if version >= self._version_of(key):
            self._versions[key] = version
            self.items.pop(key, None)

    def forget(self, key: Key) -> None:
        """For one that we have deleted, until the watch says so too."""
        self.items.pop(key, None)

    def replace(self, listed: Mapping[Key, tuple[int, T]], list_version: int) -> None:
        """Take a whole list, made with `read`. Only what is newer than the list survives it."""
        if list_version < self._listed_version:
            return
        self._listed_version = list_version
        self._versions = {key: at for key, at in self._versions.items() if at > list_version}
        self.items = {key: item for key, item in self.items.items() if key in self._versions}
        for key, (version, item) in listed.items():
            if key not in self._versions:
                self._versions[key], self.items[key] = version, item

    def _version_of(self, key: Key) -> int:
        return self._versions.get(key, self._listed_version)
