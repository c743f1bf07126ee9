"""A Tenant's `models`: names, in which `*` stands for any text."""

import fnmatch
import re
from collections.abc import Iterable


class ModelPatterns:
    """Answers `name in patterns`. Whoever checks a Tenant's requests keeps one."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names = frozenset(patterns)
        wild = [fnmatch.translate(each) for each in self._names if "*" in each]
        self._wild = re.compile("|".join(wild)) if wild else None

    def __contains__(self, name: object) -> bool:
        return name in self._names or bool(self._wild and self._wild.match(str(name)))
