"""The adapters on one replica: those that are loaded, and those that its requests are using."""

from collections.abc import Iterable

USUAL_LOAD_S = 0.3


class Adapters:
    """A `Replica` owns one for its whole life."""

    __slots__ = ("background", "load_s", "loaded", "running")

    def __init__(self) -> None:
        self.loaded: set[str] = set()
        """Also those on their way in for a request."""
        self.running: dict[str, int] = {}
        """Online requests by adapter. An engine's batch has room for only so many adapters."""
        self.background: dict[str, int] = {}
        """Flex and batch requests by adapter. They give up their places to online ones."""
        self.load_s = USUAL_LOAD_S

    def report(self, loaded: Iterable[str], load_s: float | None) -> None:
        self.loaded = {*loaded, *self.running, *self.background}
        if load_s is not None:
            # A first load includes its download, which says little about the next.
            self.load_s += 0.1 * (min(load_s, 4 * self.load_s) - self.load_s)

    def start(self, adapter: str, is_background: bool) -> None:
        self.loaded.add(adapter)
        counts = self.background if is_background else self.running
        counts[adapter] = counts.get(adapter, 0) + 1

    def stop(self, adapter: str, is_background: bool) -> None:
        counts = self.background if is_background else self.running
        if left := counts.pop(adapter) - 1:
            counts[adapter] = left
