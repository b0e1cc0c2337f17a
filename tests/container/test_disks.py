from pathlib import Path

from tests import host
from tests.waiting import eventually


def test_a_stopped_sandboxs_disk_gives_its_room_back_while_its_neighbours_live(start_cluster):
    cluster = start_cluster()
    full, neighbour = cluster.client().create_many(2)
    neighbour.run("echo kept >/f; sync /f")
    (keeper,) = host.processes(cluster, "dsec_nodeagent.keeper")

    def image_bytes():
        images = [fd for fd in Path(f"/proc/{keeper}/fd").iterdir() if fd.is_file() and fd.stat().st_size > 2**33]
        return sum(fd.stat().st_blocks * 512 for fd in images)

    assert full.run("dd if=/dev/zero of=/big bs=1M count=64 oflag=direct").ok
    assert image_bytes() > 60 << 20
    full.stop()
    eventually(lambda: image_bytes() < 8 << 20)
    assert neighbour.run("cat /f").stdout == "kept\n"
