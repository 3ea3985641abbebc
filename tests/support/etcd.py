"""Real etcd members on loopback: `with EtcdCluster(tmp_path, size=3) as etcd: etcd.config`."""

import json
import signal
import subprocess
import time
import urllib.request

from ha.config.model import EtcdConfig, Tls
from ha.tls import client_context
from tests.support.programs import free_port


class EtcdMember:
    def __init__(self, directory, name, certificates):
        self.name = name
        self.url = f"{'https' if certificates else 'http'}://127.0.0.1:{free_port()}"
        self.peer_url = f"http://127.0.0.1:{free_port()}"
        self.log = directory / f"{name}.log"
        self.process = None
        self.command = [
            "etcd",
            f"--name={name}",
            f"--data-dir={directory / name}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={self.peer_url}",
            f"--initial-advertise-peer-urls={self.peer_url}",
        ]
        self._context = None
        if certificates:
            self._context = client_context(certificates.client)
            self.command += [
                f"--cert-file={certificates.server.cert}",
                f"--key-file={certificates.server.key}",
                f"--trusted-ca-file={certificates.server.ca}",
                "--client-cert-auth",
            ]

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def post(self, path, body=None):
        """Calls the JSON gateway without the client that is under test."""
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._context)
        )
        with opener.open(f"{self.url}/v3/{path}", json.dumps(body or {}).encode(), 5) as response:
            return json.load(response)

    def status(self):
        return self.post("maintenance/status")

    def wait_until_ready(self):
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline and self.process.poll() is None:
            try:
                if "leader" in self.status():
                    return
            except OSError:
                pass
            time.sleep(0.02)
        raise RuntimeError(f"etcd did not start:\n{self.log.read_text()[-2000:]}")


class EtcdCluster:
    """`certificates` turns on TLS with client certificates, and `login` (of root) passwords."""

    def __init__(self, directory, size=1, certificates=None, login=None, flags=()):
        directory.mkdir(parents=True, exist_ok=True)
        self.members = [EtcdMember(directory, f"etcd{n}", certificates) for n in range(size)]
        peers = ",".join(f"{member.name}={member.peer_url}" for member in self.members)
        # A lone member has nobody to wait for. Larger clusters keep etcd's real timing.
        timing = ["--heartbeat-interval=20", "--election-timeout=100"] if size == 1 else []
        for member in self.members:
            member.command += [f"--initial-cluster={peers}", *timing, *flags]
        urls = tuple(member.url for member in self.members)
        self.config = EtcdConfig(urls, certificates.client if certificates else Tls(), login)

    def __enter__(self):
        try:
            for member in self.members:
                member.start()
            for member in self.members:
                member.wait_until_ready()
            if self.config.login:
                self.enable_auth(self.config.login)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for member in self.members:
            member.kill()

    def enable_auth(self, login):
        post = self.members[0].post
        post("auth/user/add", {"name": login.username, "password": login.password})
        post("auth/role/add", {"name": "root"})
        post("auth/user/grant", {"user": login.username, "role": "root"})
        post("auth/enable")

    def leader(self):
        """The Raft leader. Every member must be running."""
        for member in self.members:
            status = member.status()
            if status.get("leader") == status["header"]["member_id"]:
                return member
        raise RuntimeError("etcd has no leader")
