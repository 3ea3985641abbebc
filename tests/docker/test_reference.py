"""The reference experiments. Those of one class share a cluster, as the figures need no new one."""

import pytest

from lab.api import Cluster, Stand
from lab.judge import judge

PUBLISHED = ["kill-leader", "rejoin-leader", "partition-leader", "etcd-quorum-loss"]
FURTHER = ["frozen-agent", "failsafe-quorum-loss", "failsafe-slow-member"]


class OnOneCluster:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        with Cluster.temporary(cls.stand) as cluster:
            yield cluster


class TestAsPublished(OnOneCluster):
    stand = Stand(profile="article")

    @pytest.mark.parametrize(
        "name", [*PUBLISHED, *(pytest.param(name, marks=pytest.mark.slow) for name in FURTHER)]
    )
    def test_experiment(self, perform, cluster, name):
        perform(name, cluster)


class TestAtTheShortestTimings(OnOneCluster):
    stand = Stand(profile="short")

    @pytest.mark.parametrize("name", FURTHER)
    def test_experiment(self, perform, cluster, name, tmp_path):
        perform(name, cluster, tmp_path)


class TestByDefault(OnOneCluster):
    stand = Stand()

    @pytest.mark.parametrize("name", [*PUBLISHED[:3], "frozen-agent"])
    def test_nothing_is_lost(self, perform, cluster, name):
        assert judge(perform(name, cluster)).safety == "safe"


@pytest.mark.slow
class TestOnPatroni(OnOneCluster):
    stand = Stand(agent="patroni", profile="article")

    @pytest.mark.parametrize("name", [*PUBLISHED, *FURTHER])
    def test_experiment(self, perform, cluster, name):
        history = perform(name, cluster)
        if name in ("frozen-agent", "partition-leader"):
            assert judge(history).safety == "unsafe"
