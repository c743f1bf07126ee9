"""How the fetcher tells the supervisor of a download: by files in a folder that both mount."""

from pathlib import Path


class Download:
    """A handle on one endpoint's folder, which holds all state, and the link to its weights."""

    def __init__(self, fetched: Path, endpoint: str) -> None:
        self.folder = fetched / endpoint
        self._done, self._failure = self.folder / ".done", self.folder / ".failure"

    @property
    def is_done(self) -> bool:
        return self._done.exists()

    @property
    def failure(self) -> str | None:
        """Of the last try."""
        try:
            return self._failure.read_text(errors="replace") or None
        except OSError:
            return None

    def report_done(self) -> None:
        self._failure.unlink(missing_ok=True)
        self._done.touch()

    def report_failure(self, failure: str) -> None:
        self._failure.write_text(failure)
