"""What the faults do to single containers. These need no cluster, and so take seconds."""

import secrets
import time
from contextlib import contextmanager

import pytest

from lab import disks, provision
from lab.api import LabError, Stand, faults
from lab.engine import LABEL, connect
from lab.host import Host, wait_until
from lab.images import ensure_image
from lab.present import Present

HOME = "/var/lib/postgresql"
SHIM = "/opt/lab/lib/slow-disk.so"
BACKING_FILES = "cat /sys/block/loop*/loop/backing_file 2>/dev/null || :"


class Machines:
    """As much of a cluster as a fault needs: idle hosts with no network."""

    def __init__(self, docker, name, stand):
        self.docker, self.name, self.stand = docker, name, stand
        self.nodes = ["pg1"]
        self.hosts = {}
        standby = {"role": "streaming", "timeline": 1, "lsn": 5000, "t": 0}
        self.present = Present(0, {}, {"pg1": standby}, None, True)

    def __getitem__(self, name):
        return self.hosts[name]

    def add(self, image, name, **options):
        container = self.docker.containers.create(
            image,
            ["sleep", "600"],
            labels={LABEL: self.name},
            network_mode="none",
            init=True,
            cap_add=["NET_ADMIN"],
            **options,
        )
        container.start()
        self.hosts[name] = Host(name, f"10.213.0.{len(self.hosts) + 1}", container)


@pytest.fixture(scope="module")
def image():
    return ensure_image(connect(), say=print)


@contextmanager
def machines(image, power_cuts):
    docker, name = connect(), f"test-{secrets.token_hex(3)}"
    lab = Machines(docker, name, Stand(power_cuts=power_cuts))
    try:
        if power_cuts:
            disks.create(docker, name, image, lab.nodes)
        else:
            docker.volumes.create(f"{name}-pg1", labels={LABEL: name})
        lab.add(image, "client")
        lab.add(image, "pg1", volumes=[f"{name}-pg1:{HOME}"])
        yield lab
    finally:
        provision.remove(docker, name)


@pytest.fixture(scope="module")
def plain(image):
    with machines(image, power_cuts=False) as lab:
        yield lab


@pytest.fixture(scope="module")
def on_images(image):
    with machines(image, power_cuts=True) as lab:
        yield lab


def write_two_files(host):
    script = f"cd {HOME}; rm -f kept lost; echo 1 >kept; sync kept .; echo 2 >lost"
    host.run("sh", "-ec", script, user="postgres")


def read_them(host):
    return host.shell(f"cat {HOME}/kept {HOME}/lost 2>/dev/null || :").split()


@pytest.mark.parametrize("attempt", [1, 2])
def test_a_real_power_cut_keeps_only_what_was_synced(on_images, attempt):
    write_two_files(on_images["pg1"])
    fault = faults.PowerOff("pg1")
    fault.apply(on_images)
    fault.undo(on_images)
    assert fault.drops_unsynced
    assert fault.flushed == [{"node": "pg1", "position": 5000, "kept": False}]  # it has no WAL
    assert read_them(on_images["pg1"]) == ["1"]


def test_a_kill_keeps_the_page_cache_on_an_image_too(on_images):
    write_two_files(on_images["pg1"])
    faults.Kill("pg1").apply(on_images)
    faults.Kill("pg1").undo(on_images)
    assert read_them(on_images["pg1"]) == ["1", "2"]


def test_a_plain_power_off_keeps_the_page_cache_and_says_so(plain):
    write_two_files(plain["pg1"])
    fault = faults.PowerOff("pg1")
    fault.apply(plain)
    fault.undo(plain)
    assert not fault.drops_unsynced
    assert read_them(plain["pg1"]) == ["1", "2"]


def test_only_a_nodes_own_image_is_cut(on_images, image):
    """The volume has pg2's name and pg1's disk, so a missing check would harm only this lab."""
    docker, name = on_images.docker, on_images.name
    options = docker.volumes.get(f"{name}-pg1").attrs["Options"]
    docker.volumes.create(f"{name}-pg2", driver_opts=options, labels={LABEL: name})
    with pytest.raises(LabError, match="left alone"):
        disks.cut(docker, name, [Host("pg2", "", on_images["pg1"].container)])
    write_two_files(on_images["pg1"])
    assert read_them(on_images["pg1"]) == ["1", "2"]


def test_an_image_can_be_filled(on_images):
    fault, write = faults.FullDisk("pg1"), f"head -c 8M /dev/zero >{HOME}/big"
    fault.apply(on_images)
    assert not on_images["pg1"].succeeds(write)
    fault.undo(on_images)
    assert on_images["pg1"].succeeds(write)


@pytest.mark.parametrize("kind", ["plain", "on_images"])
def test_a_lost_disk_comes_back_empty_and_writable(request, kind):
    lab = request.getfixturevalue(kind)
    write_two_files(lab["pg1"])
    faults.LostDisk("pg1").apply(lab)
    faults.LostDisk("pg1").undo(lab)
    assert lab["pg1"].run("ls", "-A", HOME) == ""
    write_two_files(lab["pg1"])


def test_a_start_that_fails_halfway_leaves_no_loop_device(plain, image):
    docker, name = plain.docker, f"test-{secrets.token_hex(3)}"
    try:
        with pytest.raises(LabError, match="File exists"):
            disks.create(docker, name, image, ["pg1", "pg1"])
        assert name in plain["client"].shell(BACKING_FILES)
    finally:
        provision.remove(docker, name)
    assert name not in plain["client"].shell(BACKING_FILES)


def test_a_cpu_limit_throttles_until_it_is_healed(plain):
    fault = faults.CpuLimit("pg1", cores=0.1)
    fault.apply(plain)
    fault.undo(plain)
    assert not fault.holds(plain, plain["pg1"])


def test_a_slow_disk_delays_flushes_beside_a_faked_clock(plain):
    host, fault = plain["pg1"], faults.SlowDisk("pg1", seconds=1)
    host.put({"clock": "+3600\n"})
    measure = """
import os, time
file, began = os.open("/tmp/flushed", os.O_CREAT | os.O_WRONLY), time.monotonic()
os.fdatasync(file)
print(time.monotonic() - began, time.time())
"""

    def flush():
        command = ["/opt/images/with-fake-clock", "python", "-c", measure]
        return [float(word) for word in host.run(*command, env={"LD_PRELOAD": SHIM}).split()]

    fault.inject(plain, host)
    assert not fault.holds(plain, host), "no process of the node has the shim yet"
    agent = host.spawn(["env", f"LD_PRELOAD={SHIM}", "sleep", "60"], print, user="postgres")
    fault.apply(plain)
    seconds, clock = flush()
    assert seconds >= 1 and clock > float(host.run("date", "+%s")) + 3500
    fault.undo(plain)
    assert flush()[0] < 1
    agent.stop()


def test_a_watcher_holds_a_clone_still_until_it_is_stopped(plain):
    host, said = plain["pg1"], []
    watcher = host.spawn(["python", "-m", "lab.inside.phase", "clone", "0", HOME], said.append)
    watcher.wait(lambda: bool(said))
    host.run("pg_basebackup", "--version")
    time.sleep(0.1)
    assert said == ["armed"]

    clone = host.spawn(["bash", "-c", "exec -a pg_basebackup sleep 60"], print)
    wait_until(lambda: "caught" in said, 10, "The watcher saw no clone")
    state = "ps -o state= -p $(pgrep -f ^pg_basebackup)"
    assert host.shell(state) == "T"
    watcher.stop()
    assert host.shell(state) == "S"
    clone.stop()
