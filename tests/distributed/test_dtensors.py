from distributed.cluster import needs_loopback
from optional import require

pytestmark = needs_loopback


def test_shards_of_batch_and_heads_equal_the_whole(cluster):
    require("torch")
    cluster.run(require("distributed.dtensors").attend_on_a_mesh, [()] * 4)
