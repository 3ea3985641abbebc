"""The operator commands against a real etcd and stand-in members."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading
import time
from base64 import b64encode
from pathlib import Path

import pytest

from ha.config.model import RestConfig
from tests.support.certificates import make_certificates
from tests.support.members import HEAD, ha, status_of
from tests.support.programs import free_port

LATER = "2999-01-01T02:00:00+02:00"


def test_list_prefers_live_positions(cluster):
    cluster.b.status = status_of("b", lag=1024, pending_restart=True, tags={"nosync": True})
    cluster.put("failover", {"leader": "a", "member": "b", "scheduled_at": LATER})
    result = cluster.ha("list")
    assert result.exit_code == 0
    row = "b 127.0.0.1:5432 quorum standby streaming 2 0/2FFFC00 1.0 kB 0/2FFF800 2.0 kB"
    for text in (row, "b: pending restart", "nosync=true", "from a to b", "on 1 of b, c"):
        assert text in " ".join(result.stdout.split())
    assert "hunter2" not in result.output + cluster.ha("list", "--json").output


def test_list_marks_silent_members_and_falls_back_on_etcd(cluster):
    cluster.b.frozen = True
    cluster.c.status = status_of("somebody else")
    result = cluster.ha("list", "--json")
    _, b, c = json.loads(result.stdout)["members"]
    assert result.exit_code == 4
    assert (b["answers"], b["replay_lsn"], b["replay_lag"]) == (False, "0/10", HEAD - 16)
    assert "somebody else" in c["error"]


@pytest.mark.parametrize("command", ["list", "why", "doctor"])
def test_reading_changes_nothing_and_prints_names_as_text(cluster, command):
    odd = cluster.add("[red]\x1b[2J\nx")
    odd.status = {"state": "odd", "xlog": [], "timeline": "2", "tags": 3, "ha": {"blocker": 1}}
    cluster.delete("leader")
    revision = cluster.etcd.status()["header"]["revision"]
    result = cluster.ha(command, color=True)
    assert result.exit_code == 1
    assert r"[red]\x1b[2J\nx" in result.stdout and "\x1b" not in result.output
    assert (cluster.etcd.status()["header"]["revision"], cluster.orders) == (revision, [])


def test_the_file_is_found_anywhere_on_the_line_or_in_a_variable(cluster):
    wrong = {"HA_CONFIG_FILE": "/nonexistent.yml"}
    assert ha("config", "show", "-c", cluster.file, env=wrong).exit_code == 0
    assert ha("config", "-c", cluster.file, "show", env=wrong).exit_code == 0
    assert ha("list", env={"PATRONICTL_CONFIG_FILE": str(cluster.file)}).exit_code == 0
    failed = ha("list", "--json", env=wrong)
    assert failed.exit_code == 2 and "nonexistent" in json.loads(failed.stdout)["error"]


def test_declaring_the_commands_imports_nothing_heavy():
    code = "import sys, ha.cli; ha.cli.main(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "click" in loaded and not {"aiohttp", "asyncio", "yaml", "psycopg"} & set(loaded)


def test_members_are_called_with_the_certificates_of_ctl(cluster, tmp_path):
    tls = make_certificates(tmp_path / "tls")
    secure = cluster.add("d", rest=RestConfig(None, None, tls=tls.server, verify_client="required"))
    secure.reply("POST /reload", 202)
    assert cluster.ha("reload", "d").exit_code == 1
    ours = tls.client
    cluster.configure(f"ctl: {{cacert: {ours.ca}, certfile: {ours.cert}, keyfile: {ours.key}}}")
    assert cluster.ha("reload", "d").exit_code == 0


def test_doctor_sees_a_real_alarm(cluster):
    assert json.loads(cluster.ha("doctor", "--json").stdout)["failover"]["possible"]
    alarm = {"memberID": cluster.etcd.status()["header"]["member_id"], "alarm": "NOSPACE"}
    cluster.etcd.post("maintenance/alarm", alarm | {"action": "ACTIVATE"})
    try:
        result = cluster.ha("doctor")
    finally:
        cluster.etcd.post("maintenance/alarm", alarm | {"action": "DEACTIVATE"})
    assert result.exit_code == 1 and "NOSPACE" in result.stdout


def test_history(cluster):
    cluster.put("history", [[1, HEAD, "no recovery target specified", LATER, "a"]])
    (line,) = json.loads(cluster.ha("history", "--json").stdout)
    assert (line["timeline"], line["position"], line["new_leader"]) == (1, "0/3000000", "a")


def test_switchover_names_the_leader_and_logs_in(cluster):
    cluster.configure("ctl:\n  authentication: {username: ops, password: pä55}\n")
    cluster.a.reply("POST /switchover", 200, then=lambda: cluster.promote("b"))
    result = cluster.ha("switchover", "--candidate", "B", "--yes", "--json")
    assert (result.exit_code, json.loads(result.stdout)) == (0, {"from": "a", "to": "b"})
    assert cluster.orders == [("a", "POST /switchover", {"leader": "a", "candidate": "b"})]
    assert cluster.a.authorization == "Basic " + b64encode("ops:pä55".encode()).decode()


def test_a_switchover_to_another_member_is_a_failure(cluster):
    cluster.a.reply("POST /switchover", 200, then=lambda: cluster.promote("c"))
    result = cluster.ha("switchover", "--candidate", "b", "--yes")
    assert (result.exit_code, result.stdout) == (1, "c became the leader, not b.\n")


@pytest.mark.parametrize(
    ("status", "text", "code"),
    [(401, "no", 1), (412, "no fit candidate", 1), (503, "Switchover status unknown", 3)],
)
def test_a_refusal_is_never_success(cluster, status, text, code):
    cluster.a.reply("POST /switchover", status, text)
    result = cluster.ha("switchover", "--yes")
    assert result.exit_code == code and f"HTTP {status}): {text}" in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("switchover", "--yes"),
        ("failover --candidate b", "--yes"),
        ("restart", "--yes"),
        ("reinit b", "--yes"),
        ("config edit --set ttl=40", "--yes"),
        ("restart z -y", "the members are a, b, c"),
        ("switchover -y --at 2999-01-01T00:00", "no time zone"),
        ("switchover -y --at 2001-01-01T00:00Z", "in the past"),
        ("config edit -y --set ttl=soon", "ttl"),
        ("config edit -y --pg work_mem=", "write null"),
        ("config edit -y --pg max_connections=3", "max_connections"),
    ],
)
def test_bad_or_unconfirmed_requests_change_nothing(cluster, line, message):
    before = cluster.get("config")
    result = cluster.ha(*line.split(), input="y\n")
    assert result.exit_code == 2 and message in result.stderr
    assert (cluster.orders, cluster.get("config")) == ([], before)


@pytest.mark.parametrize(("answer", "code"), [(b"y\n", 0), (b"\n", 1), (None, 1)])
def test_the_prompt_on_a_terminal(cluster, answer, code):
    cluster.a.reply("POST /switchover", 202)
    ours, theirs = pty.openpty()
    program = "import signal, ha.cli; signal.signal(2, signal.default_int_handler); ha.cli.main()"
    command = [sys.executable, "-c", program, "-c", cluster.file, "switchover", "--at", LATER]
    process = subprocess.Popen(command, stdin=theirs, stderr=subprocess.PIPE)
    try:
        assert process.stderr.read(6) == b"Switch"
        time.sleep(0.3)  # Python leaves a signal that comes just before the read for afterwards
        os.write(ours, answer) if answer else process.send_signal(signal.SIGINT)
        assert process.wait(10) == code
    finally:
        process.kill()
        process.communicate()
    os.close(ours)
    os.close(theirs)
    assert [body["scheduled_at"] for *_, body in cluster.orders] == ([] if code else [LATER])


def test_failover_says_what_it_loses_and_asks_the_candidate(cluster):
    cluster.delete("leader")
    cluster.a.status = {}
    cluster.b.status = status_of("b", lag=2048)
    cluster.b.reply("POST /failover", 200, then=lambda: cluster.promote("b"))
    result = cluster.ha("failover", "--candidate", "b", "--yes")
    assert "2.0 kB of WAL that c has and b lacks" in result.stderr
    assert "held only by a" in result.stderr
    assert (result.exit_code, cluster.orders) == (0, [("b", "POST /failover", {"candidate": "b"})])


def test_cancel(cluster):
    cluster.put("failover", {"leader": "a", "scheduled_at": LATER})
    assert [cluster.ha("cancel", "switchover").exit_code for _ in range(2)] == [0, 1]
    assert cluster.get("failover") == {}
    cluster.c.status["scheduled_restart"] = {"schedule": LATER}
    cluster.c.reply("DELETE /restart", 200)
    assert cluster.ha("cancel", "restart").exit_code == 0
    assert cluster.orders == [("c", "DELETE /restart", None)]


def test_restart_waits_for_each_standby_to_stream(cluster):
    def stream_again():
        cluster.orders.append(("b streams",))
        cluster.b.status = status_of("b")

    def stop_streaming():
        cluster.b.status = status_of("b", replication_state=None)
        threading.Timer(0.3, stream_again).start()

    cluster.a.reply("POST /restart", 200)
    cluster.b.reply("POST /restart", 200, then=stop_streaming)
    cluster.c.reply("POST /restart", 200)
    assert cluster.ha("restart", "a", "b", "c", "--yes").exit_code == 0
    assert [order[0] for order in cluster.orders] == ["b", "b streams", "c", "a"]


def test_restart_stops_at_a_standby_that_does_not_return(cluster):
    cluster.b.reply("POST /restart", 200, then=lambda: cluster.b.status.pop("replication_state"))
    result = cluster.ha("restart", "--yes", "--timeout", "1")
    assert result.exit_code == 3 and "b to stream" in result.stdout
    assert "a: not restarted" in result.stdout and len(cluster.orders) == 1


def test_scheduled_restarts_are_filtered_and_spread_out(cluster):
    assert cluster.ha("restart", "--pending").stdout == "No restart is pending.\n"
    for member in (cluster.a, cluster.c):
        member.status["pending_restart"] = True
        member.reply("POST /restart", 202)
    assert cluster.ha("restart", "--pending", "--at", LATER, "-y").exit_code == 0
    assert {name: body for name, _, body in cluster.orders} == {
        "c": {"schedule": LATER, "restart_pending": True},
        "a": {"schedule": "2999-01-01T02:01:00+02:00", "restart_pending": True},
    }


def test_reload_reports_each_member(cluster):
    cluster.b.reply("POST /reload", 202)
    cluster.c.reply("POST /reload", 403, "denied")
    result = cluster.ha("reload", "--role", "standby", "--json")
    codes = {member["name"]: member["code"] for member in json.loads(result.stdout)["members"]}
    assert (result.exit_code, codes) == (1, {"b": 0, "c": 1})


def test_reinit_waits_for_a_new_postmaster(cluster):
    assert cluster.ha("reinit", "a", "-y").exit_code == 1 and not cluster.orders
    cluster.b.reply("POST /reinitialize", 200)
    assert cluster.ha("reinit", "b", "-y", "--timeout", "1").exit_code == 3
    renew = {"postmaster_start_time": LATER}
    cluster.b.reply("POST /reinitialize", 200, then=lambda: cluster.b.status.update(renew))
    assert cluster.ha("reinit", "b", "-y").exit_code == 0


def test_pause_waits_for_the_lease_and_resume_for_the_members(cluster):
    for member in cluster.members.values():
        member.status["pause"] = True
    withdrawn = {"leader": "a", "sync_standby": "b,c", "quorum": 1}
    threading.Timer(0.4, cluster.put, ("sync", withdrawn)).start()
    assert cluster.ha("pause").exit_code == 0
    assert cluster.get("sync") == withdrawn and cluster.get("config")["pause"] is True
    del cluster.a.status["pause"], cluster.b.status["pause"]
    threading.Timer(0.4, cluster.c.status.pop, ("pause",)).start()
    assert cluster.ha("resume").exit_code == 0
    assert "pause" not in cluster.c.status and "pause" not in cluster.get("config")


def test_config_edit_keeps_text_as_text(cluster):
    typed = {
        "log_line_prefix": "%m [%p]: # ",
        "unix_socket_permissions": "0700",
        "auto_explain.log_analyze": "on",
        "search_path": '"$user", public',
    }
    cluster.put("config", {"ttl": 30, "x": 1, "postgresql": {"parameters": {"TimeZone": "UTC"}}})
    words = [f"--pg={name}={value}" for name, value in typed.items()]
    words += ["-p", "timezone=CET", "-p", "max_connections=200", "-s", "x=null"]
    patch = "\ufeffttl: 40\r\npostgresql:\r\n  parameters: {log_file_mode: 0600, jit: off}\r\n"
    words += ["-s", "peer_lease=0.75", "-s", "failsafe_mode=true", "--apply", "-"]
    result = cluster.ha("config", "edit", "-y", *words, input=patch)
    assert result.exit_code == 0 and "-ttl: 30" in result.stderr and "+ttl: 40" in result.stderr
    typed |= {"TimeZone": "CET", "max_connections": 200, "log_file_mode": "0600", "jit": "off"}
    expected = {"ttl": 40, "peer_lease": 0.75, "failsafe_mode": True}
    assert cluster.get("config") == expected | {"postgresql": {"parameters": typed}}


def test_the_editor_sees_no_password_and_loses_none(cluster, tmp_path):
    secrets = {
        "tool": {"password": "hunter2", "url": "s3://me:hunter2@bucket.invalid/x"},
        "pg_hba": ['host all all all ldap ldapbindpasswd="hunter2 hunter2"'],
        "parameters": {"password_encryption": "md5", "a.b": "user=x password='hunter2'"},
    }
    cluster.put("config", {"ttl": 30, "postgresql": secrets})
    editor = tmp_path / "editor"
    editor.write_text(f'#!/bin/sh\ncp "$1" {tmp_path}/seen\nsed -i s/30/40/ "$1"\n')
    editor.chmod(0o700)
    result = cluster.ha("config", "edit", "-y", "--json", env={"VISUAL": str(editor)})
    assert cluster.get("config") == {"ttl": 40, "postgresql": secrets}
    shown = result.output + cluster.ha("config", "show").output + (tmp_path / "seen").read_text()
    assert "hunter2" not in shown and "password_encryption: md5" in shown


def test_an_edit_that_loses_a_race_is_kept_and_not_written(cluster, tmp_path, monkeypatch):
    def editor(filename):
        with Path(filename).open("a") as file:
            file.write("ttl: 50\n")
        cluster.put("config", {"ttl": 40})

    monkeypatch.setattr("click.edit", editor)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    result = cluster.ha("config", "edit", "-y")
    assert (result.exit_code, cluster.get("config")) == (1, {"ttl": 40})
    (draft,) = tmp_path.glob("ha-config-*")
    assert f"--replace {draft}" in result.stderr
    assert cluster.ha("config", "edit", "-y", "--replace", draft).exit_code == 0
    assert cluster.get("config")["ttl"] == 50


def test_why_tells_the_last_takeover(cluster):
    phases = {"promote": 0.25, "detect": 2}
    takeover = {"time": LATER, "previous": "b", "cause": "b fell silent", "phases": phases}
    cluster.a.status["ha"]["last_takeover"] = takeover
    result = cluster.ha("why")
    assert result.exit_code == 0
    for text in ("from b", "because b fell silent", "self-reported", "total    2.250"):
        assert text in result.stdout


def test_why_without_etcd_finds_members_on_disk_and_in_failsafe(cluster, tmp_path):
    blocker = {"reason": "no quorum", "override": "ha failover --candidate c", "loses": "some"}
    cluster.c.status["ha"]["blocker"] = blocker
    cluster.a.status = status_of("a")
    cluster.b.reply("GET /failsafe", 200, {"c": cluster.c.url})
    (tmp_path / "data.ha").mkdir()
    (tmp_path / "data.ha/memory.json").write_text(json.dumps({"members": {"a": cluster.a.url}}))
    node = {
        "scope": cluster.scope,
        "name": "b",
        "etcd3": {"hosts": f"127.0.0.1:{free_port()}"},
        "restapi": {"listen": cluster.b.address},
        "postgresql": {
            "listen": "127.0.0.1:5432",
            "data_dir": str(tmp_path / "data"),
            "authentication": {"superuser": {"username": "s"}, "replication": {"username": "r"}},
        },
    }
    cluster.file.write_text(json.dumps(node))
    result = cluster.ha("why", "--json")
    members = {m["name"]: m["blocker"] for m in json.loads(result.stdout)["members"]}
    assert (result.exit_code, members) == (1, {"a": None, "b": None, "c": blocker})
    assert "Override: ha failover --candidate c" in ha("why", "--url", cluster.b.address).stdout
    assert ha("why", "--url", f"127.0.0.1:{free_port()}").exit_code == 3
