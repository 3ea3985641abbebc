"""What happened in a run, as JSON Lines: the only thing that the checkers and reports see.

The format is described in docs/measuring.md. A saved history must open in every later release,
so kinds and fields may be added but never renamed or given a new meaning.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

import orjson

from lab.errors import LabError

FORMAT = 1
HISTORY_FILE = "history.jsonl"

Event = dict[str, Any]

# Only what cannot be judged without; every other field is optional.
_REQUIRED_FIELDS = {
    "run": {"format", "experiment"},
    "write": {"end", "id", "outcome"},
    "probe": {"end", "node", "outcome"},
    "key": {"key", "value"},
    "renewal": {"node"},
    "role": {"node", "role"},
    "fault": {"name", "targets"},
    "heal": {"name", "targets"},
    "mark": {"name"},
    "snapshot": {"node", "ids"},
    "final": {"node", "ids"},
    "divergence": {"node"},
    "phases": {"node", "seconds"},
    "bank": {"node", "total", "expected"},
    "read": {"end", "node", "value"},
    "digest": {"node", "value"},
    "amcheck": {"node", "clean"},
    "round": {"number", "digests"},
    "data": {"node", "identity"},
    "poison": {"node", "rows"},
    "seen": {"node", "ids"},
    "unawaited": {"node", "id", "standbys"},
    "age": {"node", "seconds"},
    "flushed": {"node", "kept"},
    "backup": {"node", "taken"},
    "restore": {"backup", "outcome"},
    "figure": {"name", "value"},
    "expectation": {"text", "passed"},
    "error": {"text"},
}


Check = Callable[[Any], bool]


def _is(*kinds: type) -> Check:
    return lambda value: type(value) in kinds


def _number(value: Any) -> bool:
    """Small enough to add up, and to keep its fractions."""
    return type(value) in (float, int) and -1e12 < value < 1e12


def _or_null(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _list_of(check: Check) -> Check:
    return lambda value: type(value) is list and all(map(check, value))


def _object_of(check: Check) -> Check:
    return lambda value: type(value) is dict and all(map(check, value.values()))


_text, _whole = _is(str), _is(int)
_ranges = _list_of(lambda pair: _list_of(_whole)(pair) and len(pair) == 2)
_ON_NODE = {"node": _text}
_FAULT = {"name": _text, "targets": _list_of(_text)}

# The fields that are compared, added or looked up. An absent one is checked as a null.
_SHAPES: dict[str, dict[str, Check]] = {
    "run": {
        "experiment": _text,
        **dict.fromkeys(("agent", "profile", "started_at"), _or_null(_text)),
        **dict.fromkeys(("settings", "versions", "published"), _or_null(_is(dict))),
        "nodes": _or_null(_list_of(_text)),
        "production": _or_null(_object_of(_number)),
    },
    "write": {"end": _number, "id": _whole, "outcome": _text, "node": _or_null(_text)},
    "probe": {"end": _number, "node": _text, "outcome": _text},
    "key": {"key": _text, "value": _or_null(_text)},
    "renewal": _ON_NODE,
    "role": {"node": _text, "role": _text, "timeline": _or_null(_whole)},
    "fault": _FAULT | {"confirmed": _or_null(_number)},
    "heal": _FAULT,
    "mark": {"name": _text, "node": _or_null(_text)},
    "snapshot": {"node": _text, "ids": _ranges},
    "final": {"node": _text, "ids": _ranges},
    "divergence": _ON_NODE,
    "phases": {"node": _text, "seconds": _object_of(_or_null(_number))},
    "bank": _ON_NODE,
    "read": {"end": _number, "node": _text, "value": _whole},
    "digest": {"node": _text, "value": _is(str, int, type(None))},
    "amcheck": _ON_NODE,
    "round": {"number": _whole, "digests": _object_of(_object_of(_text))},
    "data": {"node": _text, "identity": _text},
    "poison": {"node": _text, "rows": _whole},
    "seen": {"node": _text, "ids": _list_of(_whole)},
    "unawaited": {"node": _text, "id": _whole, "standbys": _or_null(_whole)},
    "flushed": _ON_NODE,
    "age": {"node": _text, "seconds": _number},
    "backup": _ON_NODE,
    "restore": {
        "outcome": _text,
        "ids": _or_null(_ranges),
        "missing": _or_null(_list_of(_text)),
        "poisoned": _or_null(_whole),
    },
    "figure": {"name": _text},
    "error": {"text": _text},
}


class HistoryError(LabError):
    """A history that cannot be read or written."""


def ended_at(event: Event) -> float:
    """When an operation's outcome was known; for any other event, its time."""
    return float(event.get("end") or event["t"])


class History:
    """The events of one run, by kind. Callers must not change the lists or the events."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._by_kind: dict[str, list[Event]] = defaultdict(list)
        for event in events:
            self._by_kind[event["kind"]].append(event)
        for of_one_kind in self._by_kind.values():
            of_one_kind.sort(key=itemgetter("t"))

    @classmethod
    def load(cls, path: Path) -> "History":
        """Read a history file, or the one in a run's folder. Raises HistoryError."""
        if path.is_dir():
            path /= HISTORY_FILE
        try:
            with path.open("rb") as lines:
                history = cls(_parse(lines, path))
        except OSError as error:
            raise HistoryError(f"Cannot read {path}: {error.strerror}.") from error
        if not history.of("run"):
            raise HistoryError(f"{path} is not a history: it has no line of kind 'run'.")
        return history

    @property
    def header(self) -> Event:
        if not self.of("run"):
            raise HistoryError("The run has not started: its history has no line of kind 'run'.")
        return self.of("run")[0]

    def of(self, kind: str) -> list[Event]:
        """The events of one kind, in order of `t`."""
        return self._by_kind.get(kind, [])

    def marks(self, name: str) -> list[Event]:
        return [mark for mark in self.of("mark") if mark["name"] == name]

    def keys(self, name: str) -> list[Event]:
        """The changes of one etcd key."""
        return [change for change in self.of("key") if change["key"] == name]


def _parse(lines: Iterable[bytes], path: Path) -> Iterator[Event]:
    for number, line in enumerate(lines, start=1):
        try:
            event = orjson.loads(line)
        except orjson.JSONDecodeError as error:
            # A line with no end is the last one, torn when the lab was killed.
            if line.isspace() or not line.endswith(b"\n"):
                continue
            raise HistoryError(f"{path}, line {number}: not JSON ({error.msg}).") from error
        if problem := _problem_with(event) or _misshapen(event):
            raise HistoryError(f"{path}, line {number}: {problem}.")
        yield event


def _problem_with(event: object) -> str | None:
    if not isinstance(event, dict) or not isinstance(kind := event.get("kind"), str):
        return "an event must be an object with a 'kind'"
    if kind == "run" and event.get("format", FORMAT) != FORMAT:
        return (
            f"the history has format {event['format']!r} and this lab reads format {FORMAT};"
            " upgrade pg-ha-lab to open it"
        )
    if not _number(event.get("t")):
        return f"the {kind} event has no time 't'"
    required = _REQUIRED_FIELDS.get(kind)
    if required and not event.keys() >= required:
        return f"the {kind} event lacks {', '.join(sorted(required - event.keys()))}"
    return None


def _misshapen(event: Event) -> str | None:
    for field, fits in _SHAPES.get(event["kind"], {}).items():
        if not fits(event.get(field)):
            return f"the {event['kind']} event's {field!r} has the wrong type or size"
    return None


class Recorder:
    """Writes a new history as it happens. Any thread may call any method."""

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Unbuffered, so that a killed lab leaves all but its last line.
            self._file = path.open("xb", buffering=0)
        except OSError as error:
            raise HistoryError(f"Cannot create {path}: {error.strerror}.") from error
        self._events: list[Event] = []
        self._subscribers: list[Callable[[Event], None]] = []
        self._lock = threading.RLock()

    def record(self, event: Event) -> None:
        """Save an event. One that arrives after `close`, from a slow reader, is dropped."""
        if problem := _problem_with(event):
            raise HistoryError(f"Cannot record an event: {problem}.")
        line = orjson.dumps(event, option=orjson.OPT_APPEND_NEWLINE)
        with self._lock:
            if self._file.closed:
                return
            self._file.write(line)
            self._events.append(event)
            for subscriber in self._subscribers:
                subscriber(event)

    def history(self) -> History:
        """Everything recorded so far."""
        with self._lock:
            events = self._events.copy()
        return History(events)

    def subscribe(self, callback: Callable[[Event], None]) -> Callable[[], None]:
        """Pass every event, past and future, to `callback`; returns a function that ends this.

        Callbacks run one at a time on the recording thread, so they must be quick.
        """
        with self._lock:
            for event in self._events:
                callback(event)
            self._subscribers.append(callback)

        def unsubscribe() -> None:
            with self._lock:
                self._subscribers.remove(callback)

        return unsubscribe

    def close(self) -> None:
        with self._lock:
            self._file.close()
