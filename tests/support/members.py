"""Stand-in members for the operator commands: keys in a real etcd, and small REST servers."""

import json
import threading
from base64 import b64decode, b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from click.testing import CliRunner

from ha.cli import main
from ha.tls import server_context

HEAD = 0x3000000


def status_of(name, primary=False, lag=0, **more):
    """A healthy member's `/patroni`."""
    status = {"state": "running", "timeline": 2, "patroni": {"name": name}, "ha": {}}
    if primary:
        return status | {"role": "primary", "xlog": {"location": HEAD}} | more
    xlog = {"received_location": HEAD - lag, "replayed_location": HEAD - 2 * lag}
    return status | {"role": "replica", "replication_state": "streaming", "xlog": xlog} | more


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        member, request = self.server.member, f"{self.command} {self.path}"
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        if member.frozen:
            member.closed.wait(10)
            return
        if self.command != "GET":
            member.orders.append((member.name, request, body))
            member.authorization = self.headers["Authorization"]
        code, reply = member.routes.get(request, lambda _: (404, "no such thing"))(body)
        content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


class FakeMember:
    def __init__(self, name, status, orders, rest=None):
        self.name, self.status, self.orders = name, status, orders
        self.frozen, self.closed = False, threading.Event()
        self.routes = {"GET /patroni": lambda _: (200, self.status)}
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.member = self
        if rest:
            self.server.socket = server_context(rest).wrap_socket(self.server.socket, True)
        self.address = f"127.0.0.1:{self.server.server_port}"
        self.url = f"{'https' if rest else 'http'}://{self.address}/patroni"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def reply(self, request, code, text="", then=lambda: None):
        def route(_):
            then()
            return code, text

        self.routes[request] = route

    def close(self):
        self.closed.set()
        self.server.shutdown()
        self.server.server_close()


class FakeCluster:
    """`a` leads, and `b` and `c` vote."""

    def __init__(self, etcd, directory):
        self.etcd, self.scope = etcd.members[0], directory.name
        self.file = directory / "ctl.yml"
        self.file.write_text(f"scope: {self.scope}\netcd3:\n  hosts: {self.etcd.url}\n")
        self.orders, self.members = [], {}
        self.a, self.b, self.c = (self.add(name, primary=name == "a") for name in "abc")
        self.put("leader", "a")
        self.put("config", {"synchronous_mode": "quorum", "peer_lease": 2})
        self.put("sync", {"leader": "a", "sync_standby": "b,c", "quorum": 1, "peer_lease": 2})

    def add(self, name, primary=False, rest=None):
        member = self.members[name] = FakeMember(name, status_of(name, primary), self.orders, rest)
        key = {"api_url": member.url, "conn_url": "postgres://user:hunter2@127.0.0.1:5432/db"}
        old = {"state": "running", "role": member.status["role"], "xlog_location": 16}
        self.put(f"members/{name}", key | old | {"replay_lsn": 16, "agent": "ha 0"})
        return member

    def _key(self, key):
        return {"key": b64encode(f"/service/{self.scope}/{key}".encode()).decode()}

    def put(self, key, value):
        text = value if isinstance(value, str) else json.dumps(value)
        self.etcd.post("kv/put", self._key(key) | {"value": b64encode(text.encode()).decode()})

    def get(self, key):
        return json.loads(b64decode(self.etcd.post("kv/range", self._key(key))["kvs"][0]["value"]))

    def delete(self, key):
        self.etcd.post("kv/deleterange", self._key(key))

    def promote(self, name):
        for member in self.members.values():
            member.status = status_of(member.name, primary=member.name == name)
        self.put("leader", name)

    def configure(self, text):
        self.file.write_text(self.file.read_text() + text)

    def ha(self, *words, **options):
        return ha("-c", self.file, *words, **options)

    def close(self):
        for member in self.members.values():
            member.close()


def ha(*words, **options):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False, **options)
