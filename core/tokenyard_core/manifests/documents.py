"""From YAML or JSON text to values, read as kubectl reads them, with the line of each field."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml
from yaml.constructor import SafeConstructor
from yaml.reader import Reader

from tokenyard_core.manifests.problems import ManifestError, Problem
from tokenyard_core.specs.schema import FieldPath

MAX_DEPTH = 64
MAX_VALUES = 250_000
"""For one file, with its aliases expanded. A long string counts once for each 64 characters."""

_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+")
_JSON_ESCAPE = re.compile(r"\\(?:ud[89ab]\w\w\\ud[c-f]\w\w|.)", re.IGNORECASE)
_SYNTAX_ADVICE = {
    r"^ *\t": "indent with spaces, not tabs",
    r"\xa0": "replace the no-break spaces with plain ones",
    r"^```": "remove the Markdown fence",
    r"\{\{": "render the template first",
    r"(?:[\[,]|[:-] ) *\*": "put text that begins with * in quotes, unless it is an alias",
}


@dataclass(frozen=True, slots=True)
class Document:
    file: str
    value: Any
    lines: dict[FieldPath, int]
    root: FieldPath = ()
    """Where `value` lies in `lines`, for an item of a list."""

    def problem(self, field: FieldPath, message: str) -> Problem:
        """Placed at the field, or if that is absent, at the nearest parent that is there."""
        path = self.root + field
        while path not in self.lines:
            path = path[:-1]
        return Problem(self.file, self.lines[path], field, message)

    def part(self, key: str | int) -> "Document":
        return Document(self.file, self.value[key], self.lines, (*self.root, key))


def read_documents(file: str, text: str) -> tuple[list[Document], list[Problem]]:
    """The documents that are not empty, up to any error that stops the reading."""
    reader, documents = _Reader(file), []
    text = _json_as_yaml(text)
    try:
        for node in _compose(file, text):
            lines: dict[FieldPath, int] = {(): _line(node)}
            if (value := reader.read(node, (), lines)) is not None:
                documents.append(Document(file, value, lines))
    except yaml.YAMLError as error:
        reader.problems.append(_syntax_problem(file, text, error))
    except ManifestError as error:
        reader.problems += error.problems
    return documents, reader.problems


def _json_as_yaml(text: str) -> str:
    """JSON is YAML, but for objects in a row (as jq prints them) and escaped surrogate pairs."""
    decoder, space, at = json.JSONDecoder(), re.compile(r"\s*"), 0
    parts: list[str] = []
    try:
        while (gap := space.match(text, at)) and (start := gap.end()) < len(text):
            _, at = decoder.raw_decode(text, start)
            marker = "--- " if parts and gap[0].endswith("\n") else ""
            parts += [gap[0], marker, _JSON_ESCAPE.sub(_as_one_escape, text[start:at])]
    except (ValueError, RecursionError):
        return text
    return "".join(parts)


def _as_one_escape(escape: re.Match[str]) -> str:
    if len(escape[0]) == 2:
        return escape[0]
    character = json.loads(f'"{escape[0]}"')
    return f"\\U{ord(character):08x}"


def _compose(file: str, text: str) -> Iterator[yaml.Node]:
    # libyaml builds its tree by recursion, and would crash on deep nesting. Its events are safe.
    depth = 0
    with contextlib.suppress(yaml.YAMLError):  # Met again below, after the documents before it.
        for count, event in enumerate(yaml.parse(text, _LOADER)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or count > 2 * MAX_VALUES:
                raise _too_big(file, event.start_mark.line + 1 if event.start_mark else None)
    yield from yaml.compose_all(text, _LOADER)


class _Reader:
    """Turns one file's nodes into values, and collects its problems. It lasts for that file."""

    def __init__(self, file: str) -> None:
        self.problems: list[Problem] = []
        self._file = file
        self._values_left = MAX_VALUES

    def read(
        self, node: yaml.Node, path: FieldPath, lines: dict[FieldPath, int], depth: int = 0
    ) -> Any:
        self._values_left -= 1 + len(node.value) // 64
        if self._values_left < 0 or depth > MAX_DEPTH:
            raise _too_big(self._file, _line(node))
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, lines, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            items = []
            for at, item in enumerate(node.value):
                lines[*path, at] = _line(item)
                items.append(self.read(item, (*path, at), lines, depth + 1))
            return items
        try:
            return _scalar(node)
        except (ValueError, KeyError, IndexError):
            self._report(node, path, f"cannot read {node.value[:40]!r} as {node.tag}; quote it")
            return node.value

    def _mapping(
        self, node: yaml.Node, path: FieldPath, lines: dict[FieldPath, int], depth: int
    ) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == f"{_TAG}merge":
                for base in (
                    reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]
                ):
                    if isinstance(base, yaml.MappingNode):
                        merged |= self.read(base, path, {}, depth)
                    else:
                        self._report(key, path, "<< merges only mappings")
            elif not isinstance(key, yaml.ScalarNode):
                self._report(key, path, "a key must be text; is this a template to render first?")
            elif key.value in own:
                first = lines[*path, key.value]
                advice = "remove one" if path else "remove one, or put --- between two manifests"
                self._report(key, (*path, key.value), f"is also set on line {first}; {advice}")
            else:
                lines[*path, key.value] = _line(key)
                own[key.value] = self.read(value, (*path, key.value), lines, depth)
        return merged | own

    def _report(self, node: yaml.Node, path: FieldPath, message: str) -> None:
        self.problems.append(Problem(self._file, _line(node), path, message))


def _scalar(node: yaml.Node) -> Any:
    """Where PyYAML and kubectl differ, kubectl: no dates or base 60, but `y`, `n` and `1e3`."""
    text, kind = node.value, node.tag.removeprefix(_TAG)
    plain = isinstance(node, yaml.ScalarNode) and not node.style
    if plain and text in ("y", "Y", "n", "N"):
        return text in "yY"
    if plain and _EXPONENT.fullmatch(text):
        return float(text)
    if kind in ("null", "bool", "int", "float") and ":" not in text:
        return SafeConstructor().construct_object(node)
    if not node.tag.startswith(_TAG):
        raise ValueError(node.tag)
    return text


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _too_big(file: str, line: int | None) -> ManifestError:
    message = (
        f"nests deeper than {MAX_DEPTH} levels or holds more than {MAX_VALUES:,} values, "
        "with its aliases expanded; simplify or split the file"
    )
    return ManifestError([Problem(file, line, (), message)])


def _syntax_problem(file: str, text: str, error: yaml.YAMLError) -> Problem:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        control = Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, control.start()) + 1 if control else None
        return Problem(file, line, (), "holds a control character; remove it")
    rows = text.split("\n")
    row = min(error.problem_mark.line, len(rows) - 1)
    message = f"is not valid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line < row:
        message += f" ({error.context} that begins on line {error.context_mark.line + 1})"
    # YAML takes such a comment for text, and stumbles only further on.
    if comment := re.search(r"^ *(//|/\*)", "\n".join(rows[: row + 1]), re.M):
        line = text.count("\n", 0, comment.start()) + 1
        return Problem(file, line, (), "is no comment here; begin it with #, or in JSON remove it")
    nearby = "\n".join(rows[max(0, row - 1) : row + 1])
    advice = next(
        (advice for sign, advice in _SYNTAX_ADVICE.items() if re.search(sign, nearby, re.M)),
        "check the indentation, quotes and brackets here and just above",
    )
    return Problem(file, row + 1, (), f"{message}; {advice}")
