"""A trap's decisions, with watchers that say what the test tells them to."""

from types import SimpleNamespace

import pytest

from lab import aiming
from lab.api import LabError, faults
from lab.faults.process import Refused
from lab.present import Present


class Scene:
    """A run and its cluster: pg2 leads, pg3 streams, and pg1 is rejoining."""

    def __init__(self, *lines, role="down"):
        self.lines, self.marks, self.active, self.stopped = lines, [], [], []
        self.cluster, self.standbys, self.status = self, ["pg1", "pg3"], "running"
        roles = {"pg1": role, "pg2": "primary", "pg3": "streaming"}
        seen = {node: {"role": role, "t": 0} for node, role in roles.items()}
        self.present = Present(0, {"leader": "pg2"}, seen, None, True)

    def __getitem__(self, name):
        return self

    def spawn(self, command, on_line):
        for line in ("armed", *self.lines):
            on_line(line)
        return SimpleNamespace(wait=lambda _: None, stop=lambda: self.stopped.append(command))

    def inject(self, fault):
        self.active.append(fault)
        if isinstance(fault, faults.Switchover):
            raise Refused("412")

    def heal(self, fault):
        self.active.remove(fault)

    def mark(self, name, node=None):
        self.marks.append(name)


@pytest.mark.parametrize(("at", "target"), [("node", "pg1"), ("source", "pg2"), ("peer", "pg3")])
def test_a_hit(at, target):
    run = Scene("caught")
    trap = aiming.Trap(run, "rewind", ["pg1"])
    assert trap.spring(faults.Kill(), at=at)
    assert run.active == [faults.Kill(target)] and len(run.stopped) == 1
    assert run.marks == ["the aim at the phase rewind hit"]
    trap.heal()
    assert not run.active


@pytest.mark.parametrize("lines", [["over"], ["caught", "escaped"]])
def test_a_late_fault_is_injected_and_counts_as_a_miss(lines):
    run = Scene(*lines)
    assert not aiming.Trap(run, "rewind", ["pg1"]).spring(faults.Kill())
    assert run.active and "missed: the fault came just after it" in run.marks[0]


@pytest.mark.parametrize(("role", "why"), [("down", "none within"), ("streaming", "had none")])
def test_no_phase_means_no_fault(monkeypatch, role, why):
    monkeypatch.setattr(aiming, "_REJOIN_BEGINS_S", 0.05)
    run = Scene(role=role)
    trap = aiming.Trap(run, "clone", ["pg1"])
    assert not trap.spring(faults.Kill())
    trap.heal()
    assert not run.active and why in run.marks[0] and run.stopped


def test_a_refused_switchover_leaves_nothing_to_heal():
    run = Scene("caught")
    assert not aiming.Trap(run, "rewind", ["pg1"]).spring(faults.Switchover(), at="source")
    assert not run.active and "412" in run.marks[0]


def test_a_watcher_that_breaks_is_an_error_and_no_miss():
    run = Scene("Traceback")
    with pytest.raises(LabError, match="The watcher on pg1 failed"):
        aiming.Trap(run, "rewind", ["pg1"]).spring(faults.Kill())
    assert not run.active and run.stopped
