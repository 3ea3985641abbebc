"""Helpers for scripted stories on the simulator, and for making mutants of the core."""

import inspect
import textwrap
from dataclasses import replace

from ha.core.actions import Action, Note, SendHeartbeat, Write
from ha.core.cluster import LEADER, SYNC
from lab.simulator.world import DEFAULTS, World


def cluster(nodes=3, **settings):
    """A healthy cluster that `a` leads, with an empty transcript."""
    world = World(nodes, replace(DEFAULTS, **settings))
    world.settle()
    world.loop.run(0.5)
    assert world.etcd.view.leader == "a"
    world.transcript.clear()
    return world


def mutate(monkeypatch, *edits):
    """Each edit is (function, old text, new text). Swapping the code reaches every importer."""
    sources = {function: textwrap.dedent(inspect.getsource(function)) for function, _, _ in edits}
    for function, old, new in edits:
        assert old in sources[function], f"{function.__name__} no longer contains {old!r}"
        sources[function] = sources[function].replace(old, new)
    for function, source in sources.items():
        scope = {}
        exec(source.removeprefix("@property\n"), function.__globals__, scope)
        monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)


def wait_for(world, condition, seconds=10):
    assert world.loop.run(seconds, condition), "\n".join(world.story())


def tag(world, name, **tags):
    host = world.hosts[name]
    host.retag(replace(host.node.tags, **tags))


def restart_agent(world, name):
    world.hosts[name].kill_agent()
    world.hosts[name].start_agent()


def hold_writes(world, sender):
    """Keeps back a node's writes to the leader key and to /sync."""
    return world.hold(
        lambda name, action: (
            name == sender and isinstance(action, Write) and {LEADER, SYNC} & action.changes.keys()
        )
    )


def hold_heartbeats(world, *receivers):
    return world.hold(
        lambda _, action: isinstance(action, SendHeartbeat) and action.name in receivers
    )


def writers(world):
    return [name for name, host in world.hosts.items() if host.postgres.writable]


def commits_on(world, name):
    server, at = world.judge.last_commit
    return server is world.hosts[name].postgres and at == world.loop.now


def decisions(world, name):
    return [
        what
        for _, who, what in world.transcript
        if who == name and isinstance(what, Action) and not isinstance(what, Note)
    ]


def kinds(world, name):
    return [type(action) for action in decisions(world, name)]
