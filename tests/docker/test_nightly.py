"""The long runs: mixed clusters, other versions and sizes, fresh seeds, and the noise."""

import json
import secrets
import subprocess
from pathlib import Path

import pytest

from lab.api import Cluster, Stand
from lab.history import History
from lab.judge import judge
from tests.support.agents import BIN

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3 * 3600)]

FAILOVERS = ["kill-leader", "rejoin-leader", "partition-leader", "frozen-agent"]
WITHOUT_ETCD = ["failsafe-quorum-loss", "failsafe-slow-member", "etcd-quorum-loss"]


def lab(*arguments):
    subprocess.run([BIN / "lab", *arguments], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize("leader", ["pg1", "pg3"], ids=["ha-leads", "patroni-leads"])
@pytest.mark.parametrize("ha_nodes", [1, 2])
def test_a_mixed_cluster(perform, ha_nodes, leader):
    with Cluster.temporary(Stand("mixed", "tuned", ha_nodes=ha_nodes, leader=leader)) as cluster:
        for name in [*FAILOVERS, *WITHOUT_ETCD]:
            perform(name, cluster)


@pytest.mark.parametrize("agent", ["ha", "patroni"])
def test_as_published_on_postgresql_18(perform, agent):
    with Cluster.temporary(Stand(agent, "article", postgres=18)) as cluster:
        for name in [*FAILOVERS[:3], "etcd-quorum-loss"]:
            perform(name, cluster)


@pytest.mark.parametrize(
    "stand",
    [
        *(Stand(postgres=version) for version in (15, 16, 18)),
        *(Stand(nodes=nodes) for nodes in (2, 5, 7)),
        Stand(etcd_apart=False),
    ],
    ids=lambda stand: stand.title,
)
def test_other_versions_and_shapes(perform, stand):
    with Cluster.temporary(stand) as cluster:
        for name in FAILOVERS:
            perform(name, cluster)


@pytest.mark.parametrize("name", ["timings-small", "timings-large"])
def test_timings(name):
    lab("experiment", name)


def test_every_field_failure():
    lab("field")


@pytest.mark.parametrize("attempt", [1, 2])
def test_a_fresh_chaos_seed(attempt):
    lab("chaos", "--production", "--power-cuts", "--minutes", "20")


def test_power_cuts_tell_a_cluster_without_fsync(tmp_path):
    config = tmp_path / "config.yml"
    defaults = {"synchronous_mode": "quorum", "synchronous_mode_strict": "auto", "peer_lease": 2}
    postgresql = {"use_pg_rewind": True, "parameters": {"fsync": "off"}}
    config.write_text(json.dumps(defaults | {"failsafe_mode": True, "postgresql": postgresql}))
    options = ["--power-cuts", "--seed=109", "--minutes=4", "--config", config, "--runs", tmp_path]
    with pytest.raises(subprocess.CalledProcessError):
        lab("chaos", *options)
    [run] = tmp_path.glob("*-chaos-*")
    assert judge(History.load(run)).safety == "unsafe"


def test_the_simulator_on_fresh_seeds():
    lab("simulate", "--minutes", "15", "--seed", str(secrets.randbelow(2**31)))


def test_calm_for_ten_minutes_of_each_noise():
    lab("bench", "--only", "calm-*/ha/default", "--calm-minutes", "10")
