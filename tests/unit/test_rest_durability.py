"""What the status and the metrics say about strict mode, the gate and the archive."""

from dataclasses import replace

import pytest

from ha.clock import now
from ha.core import archive, starvation
from ha.core.cluster import Roster, Sync
from ha.core.local import WAIT_FOREVER, Role
from ha.core.turn import Turn
from ha.core.wal_files import WalFiles, history_of
from ha.rest.metrics import metrics_body
from ha.rest.status import ha_section
from tests.support.rest import StandIn, member

THREE = Roster(dict.fromkeys("abc", True))


def node_under_auto(name, directory, roster=THREE):
    node = StandIn(name, directory)
    node.settings(sync_strict_auto=True)
    node.view(roster=roster)
    return node


def own(node, after=0):
    return ha_section(node, now() + after, None)


def metric(node, name):
    [line] = (n for n in metrics_body(node, now()).splitlines() if n.startswith(f"ha_{name}{{"))
    return float(line.split()[-1])


@pytest.mark.parametrize(
    ("name", "roster", "strict", "strictness"),
    [
        ("a", THREE, True, "on"),
        ("a", None, False, "too-few-members"),
        ("a", replace(THREE, suspended=True), False, "suspended"),
        ("b", THREE, True, "unconfirmed"),  # its leader may be an older agent
        ("b", replace(THREE, suspended=True), False, "suspended"),
    ],
)
def test_only_the_leader_vouches_for_auto(tmp_path, name, roster, strict, strictness):
    node = node_under_auto(name, tmp_path, roster)
    said = own(node)
    assert (said["strict"], metric(node, "strict")) == (strict, strict)
    assert (said["strictness"], said["guarantee_level"]) == (strictness, "peer-lease")
    assert ("Strict mode is in force" in said["guarantee"]) == (strictness == "on")


def test_a_standby_knows_what_patroni_makes_of_the_setting(tmp_path):
    node = node_under_auto("b", tmp_path)
    node.state.known["a"] = member("a", is_ha=False)
    assert own(node)["strictness"] == "read-as-false"
    node.settings(sync_strict_auto=False, sync_strict=True)
    assert own(node)["strictness"] == "on"


def test_writes_wait_when_the_rules_say_so(tmp_path):
    node = node_under_auto("a", tmp_path)
    assert (own(node)["writes_wait"], metric(node, "writes_wait")) == (False, 0)
    node.view(sync=Sync("a"))
    node.local(names_in_force=WAIT_FOREVER)
    turn = Turn(node.state, now(), 0)
    starvation.note_starvation(turn, node.state.tenure)
    node.state.blocker = turn.blocker
    assert (own(node)["writes_wait"], metric(node, "writes_wait")) == (True, 1)
    assert "Writes are blocked" in own(node)["guarantee"]


def test_a_gate_counts_while_the_server_runs(tmp_path):
    node = node_under_auto("a", tmp_path)
    node.local(gated=True)
    assert (own(node)["gated"], metric(node, "gated")) == (True, 1)
    assert "Clients are kept out" in own(node)["guarantee"]
    node.local(role=Role.STOPPED, pid=None)
    assert (own(node)["gated"], metric(node, "gated")) == (False, 0)


def test_unarchived_wal_has_a_size_and_an_age(tmp_path):
    node = StandIn("a", tmp_path)
    assert own(node)["unarchived_for"] == 0
    segments = WalFiles.of([(1, 2**24, 2**25)])
    members = {**node.state.view.members, "b": member("b", unarchived=segments)}
    node.view(unarchived=segments | WalFiles.of([history_of(2)]), members=members)
    for name, size in (("unarchived_bytes", 2**24 + 1), ("archive_gap_bytes", 1)):
        assert own(node)[name] == metric(node, name) == size
    assert own(node)["unarchived_for"] is None
    node.local(archives=True)
    archive.keep_archive(Turn(node.state, now(), 0))
    assert 60 <= own(node, after=60)["unarchived_for"] < 90
