from contextlib import closing

import pytest

from tests.support.etcd import EtcdCluster
from tests.support.members import FakeCluster


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with EtcdCluster(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def cluster(etcd, tmp_path):
    with closing(FakeCluster(etcd, tmp_path)) as cluster:
        yield cluster
