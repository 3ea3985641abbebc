"""Every fault takes hold and heals, on a cluster with TLS and passwords everywhere."""

import psycopg
import pytest

from lab.api import LabError, Stand, faults
from tests.support.agents import eventually

EVERY_KIND = [
    faults.Kill("standby"),
    faults.PowerOff("leader,etcd-leader"),
    faults.Freeze(),
    faults.KillProcess(process="guard"),
    faults.KillProcess(process="postmaster"),
    faults.FreezeProcess(process="agent+guard"),
    faults.StopAgent(),
    faults.Switchover(),
    faults.Disconnect("standby"),
    faults.Partition(peers="nodes", direction="out"),
    faults.Partition(peers="etcd", port=2379, refuse=True),
    faults.Loss(percent=10),
    faults.Delay("standby", seconds=0.05, jitter=0.05, port=5432),
    faults.Latency(seconds=0.05),
    faults.Busy(processes=2),
    faults.CpuLimit("standby", cores=0.3),
    faults.SlowDisk(seconds=0.02),
    faults.LostDisk(),
    faults.Reinit(),
    faults.FullDisk("standby"),
    faults.ClockStep(),
    faults.QuorumLoss(),
    faults.RevokeLease(),
    faults.Compact(),
    faults.FullQuota(),
    faults.Wipe(),
]


@pytest.fixture(scope="module")
def lab_stand():
    return Stand(profile="field", tls=True, small_disk=True, fake_clock=True)


def test_the_list_has_every_kind():
    """The archive's fault needs a production stand, which test_recoveries.py has."""
    assert {fault.NAME for fault in EVERY_KIND} == faults.FAULTS.keys() - {"archive"}


@pytest.mark.parametrize("fault", EVERY_KIND, ids=lambda fault: fault.title)
def test_a_fault_is_survived(lab_run, fault):
    lab_run.bank()
    lab_run.inject(fault)
    lab_run.sleep(2.5)
    lab_run.finish(check_replicas=True)
    lab_run.expect_safe()


def test_a_full_etcd_heals_while_its_followers_lag(lab_cluster):
    full, lag = faults.FullQuota(), faults.Delay("etcd-leader", seconds=0.3, port=2380)
    for fault in (full, lag):
        fault.aim(lab_cluster)
    full.apply(lab_cluster)
    host = lab_cluster[lag.target]
    lag.inject(lab_cluster, host)  # its own proof needs a port without TLS
    try:
        for name in lab_cluster.stand.etcd_names:  # the relay has reset their connections
            lab_cluster.etcdctl("get", "/", hosts=[name])
        for _ in range(3):  # etcdctl picks the member that it logs in at
            full.undo(lab_cluster)
    finally:
        lag.undo(lab_cluster)
    lab_cluster.wait_for_etcd()
    assert not full.holds(lab_cluster, host)
    lab_cluster.wait_healthy()


def test_a_fault_that_does_nothing_is_an_error(lab_cluster, monkeypatch):
    monkeypatch.setattr(faults.Freeze, "inject", lambda *_: None)
    monkeypatch.setattr("lab.faults.base._PROOF_TIMEOUT_S", 0.3)
    with pytest.raises(LabError, match="did not take hold"):
        faults.Freeze("pg1").apply(lab_cluster)


def test_an_application_rides_through_a_failover(lab_cluster, lab_run):
    def execute(statement):
        with psycopg.connect(lab_cluster.conninfo, connect_timeout=2) as session:
            return session.execute(statement).rowcount

    eventually(lambda: execute("CREATE TABLE orders AS SELECT 1 AS n"))
    lab_run.inject(faults.PowerOff("leader"))
    assert eventually(lambda: execute("UPDATE orders SET n = 2")) == 1
    lab_run.expect_safe()


def test_every_connection_is_protected(lab_cluster):
    leader = lab_cluster[lab_cluster.leader]
    encrypted = "SELECT ssl FROM pg_stat_replication JOIN pg_stat_ssl USING (pid)"
    assert leader.sql(encrypted).split() == ["t", "t"]
    with pytest.raises(LabError):
        lab_cluster.etcdctl("get", "/service/demo/leader", login=False)
    ask = """
import http.client, ssl, sys
context = ssl.create_default_context(cafile="/etc/lab/tls/ca.crt")
if sys.argv[2]:
    context.load_cert_chain("/etc/lab/tls/node.crt", "/etc/lab/tls/node.key")
link = http.client.HTTPSConnection("pg1", 8008, context=context)
link.request("POST", sys.argv[1], "{}")
print(link.getresponse().status)
"""
    for path in ("/ha/heartbeat", "/ha/seal", "/failsafe", "/switchover"):
        codes = [lab_cluster["pg2"].run("python", "-c", ask, path, cert) for cert in ("", "yes")]
        assert codes == ["403", "401"]
