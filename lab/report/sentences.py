"""Events in words, for the live view and for a report's timeline alike."""

import orjson

from lab.history import Event, History, ended_at
from lab.report.markup import one_line

_STORY_KINDS = (
    *("key", "role", "probe", "write", "fault", "heal", "mark", "final", "error"),
    *("data", "round", "backup", "restore"),
)
_ROLES = {
    "primary": "{node} is primary",
    "streaming": "{node} is streaming",
    "standby": "{node} is a standby and not streaming",
    "down": "{node} does not answer",
}
_MARKS = {
    "start": "figures count from here",
    "stop": "measuring stops",
    "rejoin": "{node} is brought back",
    "production": "the production workloads start",
}


class Narrator:
    """Remembers just enough to pick out the events that change something."""

    def __init__(self) -> None:
        self._keys: dict[str, str | None] = {}
        self._taking_probes: set[str] = set()
        self._acknowledging: set[str] = set()
        self._identities: dict[str, str] = {}

    def tell(self, event: Event) -> str | None:
        """The sentence for this event, if it deserves one."""
        match event["kind"]:
            case "key":
                sentence = self._key(event["key"], event["value"])
            case "probe":
                sentence = self._probe(event["node"], event["outcome"])
            case "write":
                sentence = self._write(event.get("node"), event["outcome"])
            case "data":
                sentence = self._data(event["node"], event["identity"])
            case _:
                sentence = _plain(event)
        return one_line(sentence) if sentence else None

    def _key(self, key: str, value: str | None) -> str | None:
        seen, previous = key in self._keys, self._keys.get(key)
        self._keys[key] = value
        if value == previous:
            return None
        if key == "leader":
            return f"{value} holds the leader key" if value else "the leader key is gone"
        if value is None:
            return f"/{key} is gone"
        if key == "sync":
            return _sync(value)
        if seen and previous is None:
            return f"/{key} is back"
        return f"/{key} changed" if seen and key in ("config", "failsafe") else None

    def _data(self, node: str, identity: str) -> str | None:
        before, self._identities[node] = self._identities.get(node, identity), identity
        return None if identity == before else f"{node} turns out to have been cloned"

    def _probe(self, node: str, outcome: str) -> str | None:
        if outcome == "acknowledged" and node not in self._taking_probes:
            self._taking_probes.add(node)
            return f"{node} takes local writes"
        if outcome == "failed" and node in self._taking_probes:
            self._taking_probes.remove(node)
            self._acknowledging.discard(node)
            return f"{node} refuses local writes"
        return None

    def _write(self, node: str | None, outcome: str) -> str | None:
        if outcome != "acknowledged" or node is None or node in self._acknowledging:
            return None
        self._acknowledging.add(node)
        return f"{node} acknowledges a client's write"


def _sync(value: str) -> str:
    try:
        sync = orjson.loads(value)
        voters = sync.get("sync_standby") or "no voters"
    except (orjson.JSONDecodeError, AttributeError):
        return "/sync is not a JSON object"
    if not sync.get("leader"):
        return "/sync is empty"
    lease = f", with a peer lease of {sync['peer_lease']} s" if sync.get("peer_lease") else ""
    return f"/sync lists {voters} under {sync['leader']}{lease}"


def _plain(event: Event) -> str | None:
    node = event.get("node")
    match event["kind"]:
        case "role" if event["role"] in _ROLES:
            timeline = f" on timeline {event['timeline']}" if event.get("timeline") else ""
            return _ROLES[event["role"]].format(node=node) + timeline
        case "fault":
            return f"fault: {fault_title(event)}"
        case "heal":
            return f"healed: {fault_title(event)}"
        case "mark" if event["name"] in _MARKS:
            return _MARKS[event["name"]].format(node=node or "the old leader")
        case "mark":
            return f"{event['name']} ({node})" if node else str(event["name"])
        case "round" if event["digests"]:
            first, *others = event["digests"].values()
            found = "the same" if all(other == first for other in others) else "DIFFERENT"
            return f"after round {event['number']} the nodes hold {found} rows"
        case "backup" if event["taken"]:
            return f"{node} is backed up"
        case "backup":
            return f"the backup of {node} failed: {event.get('detail')}"
        case "restore":
            return f"the restore of backup {event['backup']} ends: {event['outcome']}"
        case "final":
            return f"the final rows are read from {node}"
        case "expectation":
            return f"{'held' if event['passed'] else 'FAILED'}: {event['text']}"
        case "error":
            return f"the run broke: {event['text']}"
    return None


def fault_title(fault: Event) -> str:
    targets = ", ".join(fault["targets"])
    return f"{fault['name']} on {targets}" if targets else str(fault["name"])


def story(history: History) -> list[tuple[float, str]]:
    """The sentences of a whole run, in order, each with its time."""
    narrator = Narrator()
    events = [event for kind in _STORY_KINDS for event in history.of(kind)]
    events.sort(key=ended_at)
    return [(ended_at(e), sentence) for e in events if (sentence := narrator.tell(e))]
