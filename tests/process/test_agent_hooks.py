"""Users' commands and devices: callbacks, pre_promote, custom methods and the watchdog."""

import subprocess
import sys

from tests.support.agents import eventually
from tests.support.programs import postgres_bin_dir

# A plain file takes the writes, and only the ioctl that sets the timeout is stood in for.
WITH_STAND_IN = """
import fcntl
from ha.cli import main
from ha.guard.watchdog import WDIOC_SETTIMEOUT

real = fcntl.ioctl
fcntl.ioctl = lambda fd, request, *rest: (
    rest[0] if request == WDIOC_SETTIMEOUT else real(fd, request, *rest)
)
main()
"""


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return f"'{path}'"


def test_callbacks_and_before_stop_hear_of_each_change(agents, tmp_path):
    said = tmp_path / "said"
    hook = script(tmp_path / "call back", f'echo "$*" >> {said}')
    names = ("on_start", "on_stop", "on_restart", "on_reload", "on_role_change")
    cluster = agents()
    (a,) = cluster.start("a")
    hooks = {"callbacks": dict.fromkeys(names, f"{hook} '$HOME;'"), "before_stop": f"{hook} before"}
    b = cluster.add("b", postgresql=hooks).start()

    def hears(*lines):
        eventually(lambda: said.read_text().splitlines() == list(lines), f"{lines}")
        said.unlink()

    hears("$HOME; on_start replica demo")
    assert b.http("/reload", "POST", {})[0] == 202
    hears("$HOME; on_reload replica demo")
    assert b.http("/restart", "POST", {})[0] == 200
    hears("before", "$HOME; on_restart replica demo")
    cluster.wait_whole()
    assert a.http("/switchover", "POST", {"leader": "a", "candidate": "b"})[0] == 200
    hears("$HOME; on_role_change primary demo")
    b.stop()
    hears("before", "$HOME; on_stop primary demo")


def test_a_failing_pre_promote_gives_the_lead_to_another(agents, tmp_path):
    cluster = agents()
    (a,) = cluster.start("a")
    ran = tmp_path / "ran"
    refuses = {"pre_promote": script(tmp_path / "no", f"echo b >> {ran}; exit 1")}
    agrees = {"pre_promote": script(tmp_path / "yes", f"echo c >> {ran}")}
    b = cluster.add("b", postgresql=refuses, tags={"failover_priority": 9}).start()
    c = cluster.add("c", postgresql=agrees).start()
    cluster.wait_whole()
    a.stop()
    assert cluster.leader() is c
    assert ran.read_text().split() == ["b", "c"]
    assert "promoting" not in b.log


def test_custom_bootstrap_and_clone_methods_fill_the_directories(agents, tmp_path):
    bin_dir = postgres_bin_dir()
    find = "for word; do case $word in --datadir=*) data=${word#*=};; --connstring=*) source=${word#*=};; esac; done"  # noqa: E501
    create = script(tmp_path / "create", f'{find}\n{bin_dir}/initdb -N -k -U postgres -D "$data"')
    copy = (
        f'{find}\ntouch {tmp_path}/copied\n{bin_dir}/pg_basebackup -c fast -d "$source" -D "$data"'
    )
    after = script(tmp_path / "after", f'{bin_dir}/psql -d "$1" -c "CREATE TABLE seeded ()"')
    shared = {
        "bootstrap": {"method": "mine", "mine": {"command": create}, "post_bootstrap": after},
        "postgresql": {
            "create_replica_methods": ["broken", "copy"],
            "broken": {"command": "false"},
            "copy": {"command": script(tmp_path / "copy", copy)},
        },
    }
    _, b = agents(shared=shared).start("a", "b")
    assert b.sql("TABLE seeded") == [] and (tmp_path / "copied").exists()


def test_the_watchdog_is_fed_by_the_leader_and_closed_with_care(agents, tmp_path):
    device = tmp_path / "stand-in"
    device.touch()
    cluster = agents()
    a = cluster.add("a", watchdog={"mode": "required", "device": str(device)})
    a.start([sys.executable, "-c", WITH_STAND_IN, "run", a.file])
    cluster.leader()
    fed = device.stat().st_size
    eventually(lambda: device.stat().st_size > fed > 0)

    b = cluster.add("b", watchdog={"mode": "required", "device": str(tmp_path / "absent")}).start()
    cluster.wait_whole()
    assert b.status()["watchdog_failed"] is True
    a.stop()
    assert device.read_bytes().endswith(b"V")
    eventually(lambda: "watchdog is required" in b.status()["ha"]["blocker"]["reason"])
    assert b.value("SELECT pg_is_in_recovery()")


def test_a_backup_is_restored_without_a_leader_and_over_old_data(agents, tmp_path):
    cluster = agents({"synchronous_mode": False})
    (a,) = cluster.start("a")
    a.stop()
    subprocess.run(["cp", "-a", a.data, tmp_path / "backup"], check=True)
    found = tmp_path / "found"
    body = f'ls "$1" 2>/dev/null | wc -l >> {found}; rm -rf "$1"; cp -a {tmp_path}/backup "$1"'
    b = cluster.add("b", tags={"nofailover": True})
    restore = {
        "command": f"{script(tmp_path / 'restore', body)} '{b.data}'",
        **dict.fromkeys(("no_leader", "keep_data", "no_params"), True),
    }
    b.edit({"postgresql": {"create_replica_methods": ["restore"], "restore": restore}})
    b.start()
    eventually(lambda: b.value("SELECT pg_is_in_recovery()"))
    a.start()
    assert cluster.wait_whole() is a

    assert b.http("/reinitialize", "POST", {})[0] == 200
    eventually(lambda: len(found.read_text().split()) == 2)
    cluster.wait_whole()
    first, second = map(int, found.read_text().split())
    assert first == 0 < second
