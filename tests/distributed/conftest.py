import pytest
from distributed.cluster import MEMBERS, Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    ranks = Cluster(tmp_path_factory.mktemp("cluster"), 4, MEMBERS)
    yield ranks
    ranks.close()
