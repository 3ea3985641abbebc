"""Who can use etcd: as the doctor finds it, and as the deployment guide leaves it."""

import json
import os
import re
import shlex
import ssl
import subprocess
import time
from base64 import b64encode
from http.client import HTTPSConnection
from pathlib import Path

import pytest

from ha.config.model import Login, Tls
from ha.tls import client_context
from tests.support.certificates import make_certificates
from tests.support.etcd import EtcdCluster
from tests.support.members import ha
from tests.support.programs import free_port

GUIDE = (Path(__file__).parents[2] / "docs/deploying.md").read_text()
# One host, with no services and no other users.
STAND_INS = """
hostname() { echo localhost; }
systemctl() { :; }
ha() { :; }
install() { command install $(echo "$@" | sed -E 's/-[og] [a-z]+//g'); }
scp() { cp "$1" "$2" "${3#*:}"; }
"""


def endpoint(file):
    (only,) = json.loads(ha("-c", file, "doctor", "--json").stdout)["etcd"]
    return only


@pytest.mark.parametrize("protection", ["none", "password", "tls", "certificate", "unused login"])
def test_the_doctor_tries_etcd_as_a_stranger(tmp_path, protection):
    tls = make_certificates(tmp_path) if protection in ("tls", "certificate") else None
    etcd = EtcdCluster(tmp_path, 1, tls)
    (member,) = etcd.members
    if protection == "tls":
        member.command = [w for w in member.command if not re.match("--(trusted|client-cert)", w)]
    section = {"url": member.url}
    if tls:
        section |= {"cacert": tls.client.ca, "cert": tls.client.cert, "key": tls.client.key}
    if protection in ("password", "unused login"):
        section |= {"username": "root", "password": "x"}
    (tmp_path / "ctl.yml").write_text(json.dumps({"scope": "x", "etcd3": section}, default=str))
    with etcd:
        member.post("kv/put", {"key": b64encode(b"/service/x/initialize").decode()})
        if protection == "password":
            etcd.enable_auth(Login("root", "x"))
        found = endpoint(tmp_path / "ctl.yml")
    assert found["error"] is None
    assert found["open"] == (protection not in ("password", "certificate"))


def guide_script(root, client_port, peer_port):
    steps = GUIDE[GUIDE.index("### Make certificates") : GUIDE.index("### Connect")]
    script = "".join(re.findall(r"```sh\n(.*?)```", steps, re.DOTALL))
    for pattern, local in {
        r"[ ,]db[23](=https://db[23])?(:\d+)?": "",
        "db1": "localhost",
        r"0\.0\.0\.0": "127.0.0.1",
        ":2379": f":{client_port}",
        ":2380": f":{peer_port}",
        r"/(etc|root|var)/": rf"{root}/\1/",
    }.items():
        script = re.sub(pattern, local, script)
    return STAND_INS + script


def answers(port, tls):
    connection = HTTPSConnection("localhost", port, timeout=5, context=client_context(tls))
    try:
        connection.request("GET", "/version")
        return connection.getresponse().status == 200
    except (ssl.SSLError, ConnectionError):
        return False
    finally:
        connection.close()


def test_the_guide_ends_with_certificates_for_clients_and_peers(tmp_path):
    ports = free_port(), free_port()
    for directory in ("etc/default", "root"):
        (tmp_path / directory).mkdir(parents=True)
    subprocess.run(["bash", "-ec", guide_script(tmp_path, *ports)], check=True, cwd=tmp_path)
    settings = shlex.split((tmp_path / "etc/default/etcd").read_text())
    variables = dict(setting.split("=", 1) for setting in settings)
    ca = Path(variables["ETCD_TRUSTED_CA_FILE"])
    own = Tls(ca, Path(variables["ETCD_PEER_CERT_FILE"]), Path(variables["ETCD_PEER_KEY_FILE"]))
    etcd = subprocess.Popen(["etcd"], env=variables | {"PATH": os.environ["PATH"]})
    try:
        deadline = time.monotonic() + 30
        while not all(answers(port, own) for port in ports):
            assert etcd.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        assert not any(answers(port, Tls(ca)) for port in ports)
        node = tmp_path / "etc/ha/node.yml"
        assert ha("check", "--quiet", node).exit_code == 0
        assert "etcd holds nothing under /service/main/" in ha("-c", node, "list").output
    finally:
        etcd.kill()
        etcd.wait()
    assert {key.stat().st_mode & 0o077 for key in tmp_path.rglob("*.key")} == {0}
