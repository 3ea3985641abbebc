"""Turns YAML into a tree, within limits, and without quoting the file in any error."""

import math
import re
from pathlib import Path
from typing import Any

import yaml

from ha.config.errors import ConfigError
from ha.config.tree import MAX_DEPTH, MAX_VALUES, Node

MAX_BYTES = 256 * 1024

_TAG = "tag:yaml.org,2002:"
_TEXT_TAGS = {_TAG + name for name in ("str", "timestamp", "value", "merge")}
_TYPED_TAGS = {_TAG + name for name in ("null", "bool", "int", "float")}
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


class _Loader(yaml.SafeLoader):
    def scan_flow_scalar(self, style: str) -> yaml.ScalarToken:
        """JSON escapes an emoji as two halves, which PyYAML leaves apart. One alone raises."""
        token: yaml.ScalarToken = super().scan_flow_scalar(style)
        token.value = token.value.encode("utf-16", "surrogatepass").decode("utf-16")
        return token


def read_path(path: Path) -> Node:
    """One file, or the YAML files of a directory merged in the order of their names."""
    try:
        files = [path]
        if path.is_dir():
            files = sorted(p for p in path.iterdir() if p.suffix in (".yml", ".yaml"))
    except OSError as error:
        raise ConfigError([f"{path}: {error.strerror}"]) from None
    if not files:
        raise ConfigError([f"{path}: the directory has no .yml or .yaml file"])
    tree, problems = Node({}, str(path)), list[str]()
    for file in files:
        try:
            with file.open("rb") as stream:
                tree = tree.overlaid(parse_mapping(stream.read(MAX_BYTES + 1), str(file)))
        except OSError as error:
            problems.append(f"{file}: {error.strerror}")
        except ConfigError as error:
            problems += error.problems
    if problems:
        raise ConfigError(problems)
    return tree


def parse_mapping(content: bytes, source: str) -> Node:
    tree = parse(content, source)
    if not isinstance(tree.value, dict | None):
        raise ConfigError([f"{source}: expected `key: value` lines, with a space after the colon"])
    return Node(tree.value or {}, source)


def parse(content: bytes, source: str) -> Node:
    if len(content) > MAX_BYTES:
        raise ConfigError([f"{source}: larger than the limit of {MAX_BYTES // 1024} KiB"])
    # The causes are dropped because PyYAML's own messages quote the line, password and all.
    try:
        documents = [d for d in yaml.compose_all(content, _Loader) if d.value != ""]
    except yaml.MarkedYAMLError as error:
        raise ConfigError([_syntax_problem(error, source)]) from None
    except yaml.reader.ReaderError as error:
        cause = f"not UTF-8 text at offset {error.position} ({error.reason}); save it as UTF-8"
        raise ConfigError([f"{source}: {cause}"]) from None
    except RecursionError:
        raise ConfigError([f"{source}: {_TOO_DEEP}"]) from None
    except (ValueError, OverflowError):
        raise ConfigError([f"{source}: a backslash escape is out of range"]) from None
    builder = _Builder(source)
    if len(documents) > 1:
        raise ConfigError([f"{builder.origin(documents[1])}: a second document; remove the `---`"])
    tree = builder.build(documents[0], (), source) if documents else Node(None, source)
    if builder.problems:
        raise ConfigError(dict.fromkeys(builder.problems))
    return tree


def _syntax_problem(error: yaml.MarkedYAMLError, source: str) -> str:
    problem = error.problem or ""
    if "'\\t'" in problem:
        cause = "a tab, where YAML allows only spaces"
    elif "cannot start any token" in problem:
        cause = "something starts with a backtick, @ or %; quote it, or remove a Markdown fence"
    else:
        cause = re.sub(r"""(,? but (found|got))? ('.*'|".*")""", "", problem)
        cause = f"not valid YAML ({cause}); check the indentation, and quote values with symbols"
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if error.context_mark and error.context_mark.line + 1 < line:
        cause += f" (in what starts on line {error.context_mark.line + 1})"
    buffer = error.problem_mark.buffer if error.problem_mark else None
    before, found, _ = (buffer or "").partition("\u00a0")
    if found:
        cause += f"; line {len((before + found).splitlines())} has a non-breaking space"
    return f"{source}:{line}: {cause}"


class _Builder:
    """Expands aliases and merge keys on a budget, so that a small file cannot grow huge."""

    def __init__(self, source: str) -> None:
        self.problems: list[str] = []
        self._source = source
        self._values_left = MAX_VALUES
        self._characters_left = MAX_BYTES

    def origin(self, node: yaml.Node) -> str:
        return f"{self._source}:{node.start_mark.line + 1}"

    def build(self, node: yaml.Node, path: tuple[str, ...], origin: str) -> Node:
        if len(path) > MAX_DEPTH:
            raise ConfigError([f"{origin}: {_TOO_DEEP}"])
        self._spend(node)
        if isinstance(node, yaml.MappingNode):
            return Node(self._mapping(node, path), origin)
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return Node([self.build(n, (*path, str(i)), self.origin(n)) for i, n in items], origin)
        if node.tag not in _TEXT_TAGS | _TYPED_TAGS:
            self._problem(origin, path, "YAML tags are not supported; quote a value that has a !")
        elif not node.style and re.match("[\u2018\u201c\u201e]", node.value):  # type: ignore[attr-defined]
            self._problem(origin, path, "typographic quotes; use straight ones")
        return Node(_scalar(node), origin, node.value)

    def _spend(self, node: yaml.Node) -> None:
        self._values_left -= 1
        self._characters_left -= len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._values_left < 0 or self._characters_left < 0:
            limit = f"{MAX_VALUES} keys and values or {MAX_BYTES // 1024} KiB"
            raise ConfigError([f"{self._source}: over the limit of {limit}, aliases expanded"])

    def _mapping(self, node: yaml.MappingNode, path: tuple[str, ...]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        for key, value in node.value:
            origin = self.origin(key)
            self._spend(key)
            if not isinstance(key, yaml.ScalarNode):
                self._problem(origin, path, "a key must be text; is a {{ template }} unfilled?")
                continue
            if re.search("[\u00a0\u200b\ufeff]", key.value):
                self._problem(origin, path, "a non-breaking or invisible space; type it again")
            child = self.build(value, (*path, key.value), origin)
            if key.tag == _TAG + "merge":
                for base in child.value if isinstance(child.value, list) else [child]:
                    if isinstance(base.value, dict):
                        inherited = base.value | inherited
                    else:
                        self._problem(origin, path, "<< needs a mapping")
            elif (first := own.setdefault(key.value, child)).plain() != child.plain():
                self._problem(origin, (*path, key.value), f"already set at {first.origin}")
        return inherited | own

    def _problem(self, origin: str, path: tuple[str, ...], cause: str) -> None:
        self.problems.append(": ".join(filter(None, (origin, ".".join(path), cause))))


def _scalar(node: yaml.Node) -> Any:
    """YAML 1.1's reading, except that dates, 12:30 and what JSON cannot hold stay text."""
    if node.tag not in _TYPED_TAGS or ":" in node.value or len(node.value) > 64:
        return node.value
    try:
        value = yaml.constructor.SafeConstructor().construct_object(node)
    except (ValueError, LookupError):
        return node.value
    return node.value if isinstance(value, float) and not math.isfinite(value) else value
