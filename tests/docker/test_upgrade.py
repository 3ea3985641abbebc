from lab.api import Cluster, Stand
from lab.experiment import bundled
from tests.support.release import RELEASE, REPOSITORY


def test_a_cluster_of_the_release_is_upgraded_and_all_that_it_stored_opens(perform, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    with Cluster.temporary(bundled()["upgrade"].stand_from(Stand(ha_from=RELEASE))) as cluster:
        guard = cluster[cluster.leader].shell("pgrep -af '^[^ ]*python.*guard/process.py'")
        assert "/opt/other/src/ha/guard/process.py" in guard
        perform("upgrade", cluster)
