"""Handwritten histories: the start of measuring is at 100 s, and pg1 leads."""

from lab.history import HISTORY_FILE, History, Recorder


class Script:
    def __init__(self, **header):
        self.events = []
        self.kept = []
        self._last_id = 0
        defaults = {
            "format": 1,
            "experiment": "power-off",
            "agent": "ha",
            "profile": "default",
            "nodes": ["pg1", "pg2", "pg3"],
            "settings": {"ttl": 30},
            "versions": {"PostgreSQL": "17.2"},
            "hardware": "2 cores",
            "command": "lab experiment power-off",
            "started_at": "2027-01-01T00:00:00+00:00",
        }
        self.add("run", 100, **{**defaults, **header})
        self.leader(99, "pg1")

    def add(self, kind, t, **fields):
        self.events.append({"kind": kind, "t": t, **fields})
        return self

    def leader(self, t, node):
        return self.add("key", t, key="leader", value=node, revision=len(self.events))

    def role(self, t, node, role, timeline=None):
        return self.add("role", t, node=node, role=role, timeline=timeline)

    def fault(self, t, name="power-off", node="pg1", freezes=False):
        return self.add("fault", t, name=name, targets=[node], confirmed=t + 0.05, freezes=freezes)

    def heal(self, t, name="power-off", node="pg1"):
        return self.add("heal", t, name=name, targets=[node])

    def probe(self, t, node, outcome="acknowledged", end=None):
        return self.add("probe", t, end=end or t + 0.001, node=node, outcome=outcome)

    def probes(self, node, first, last):
        for t in _every(0.01, first, last):
            self.probe(t, node)
        return self

    def write(self, t, node, outcome="acknowledged", kept=None, end=None, client="outside"):
        self._last_id += 1
        if outcome == "acknowledged" if kept is None else kept:
            self.kept.append([self._last_id, self._last_id])
        fields = {"client": client, "id": self._last_id, "node": node, "outcome": outcome}
        return self.add("write", t, end=end or t + 0.002, **fields)

    def writes(self, node, first, last, **options):
        for t in _every(0.02, first, last):
            self.write(t, node, **options)
        return self

    def serves(self, node, first, last):
        return self.probes(node, first, last).writes(node, first, last)

    def finish(self, t, node="pg2", passed=True):
        self.add("mark", t, name="stop").add("final", t + 1, node=node, ids=self.kept)
        return self.add("expectation", t + 1, text="a leader remains", passed=passed, detail=node)

    def history(self):
        return History(self.events)

    def save(self, run_dir):
        recorder = Recorder(run_dir / HISTORY_FILE)
        for event in self.events:
            recorder.record(event)
        recorder.close()
        return run_dir


def _every(step, first, last):
    return [first + index * step for index in range(round((last - first) / step) + 1)]


def failover(outage=2.0, **header):
    """pg1 loses power at 101 s; pg2 acknowledges writes `outage` seconds later."""
    back = 101 + outage
    script = Script(**header).role(100, "pg1", "primary", 1).add("renewal", 100.25, node="pg1")
    script.role(100, "pg2", "streaming", 1).role(100, "pg3", "streaming", 1)
    script.serves("pg1", 100, 101).fault(101.01).role(101.1, "pg1", "down")
    script.writes(None, 101.02, back - 0.02, outcome="failed")
    script.leader(back - 0.2, "pg2").role(back - 0.05, "pg2", "primary", 2)
    script.add("phases", back, node="pg2", seconds={"detect": outage - 0.3, "promote": 0.1})
    return script.probes("pg2", back - 0.1, back + 2).writes("pg2", back, back + 2).finish(back + 2)


def split_brain(**header):
    """pg1 is cut off at 101 s and takes writes until 106 s; pg2 takes them from 104 s."""
    script = Script(**header).role(100, "pg1", "primary", 1).role(100, "pg2", "streaming", 1)
    script.probes("pg1", 100, 106).probe(106.01, "pg1", "failed").writes("pg1", 100, 101)
    script.fault(101, "partition").writes("pg1", 102, 102.08, client="inside", kept=False)
    script.leader(103.5, None).leader(103.9, "pg2").role(104, "pg2", "primary", 2)
    return script.serves("pg2", 104, 108).heal(107, "partition").finish(108)
