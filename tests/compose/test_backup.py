"""The backup that docs/operations.md describes."""

import re
import subprocess
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs/operations.md"


def test_a_restored_home_has_the_snapshots_trajectories_and_tokens(start_cluster, new_cluster, tmp_path):
    old, new = start_cluster(), new_cluster()
    with old.client().create("python") as sandbox:
        sandbox.run("echo kept >/file")
        sandbox.snapshot("saved")
    old.down()

    save, restore = re.findall(r"^sudo (tar .*)", MANUAL.read_text(), re.MULTILINE)
    new.home.mkdir(0o700)
    for line, cluster in (save, old), (restore, new):
        subprocess.run(line, shell=True, env=cluster.env, cwd=tmp_path, check=True)
    old.home.rename(old.home.with_name("gone"))
    new.up()

    client = new.client(old.token)
    assert client.create("saved").run("cat /file").stdout == "kept\n"
    assert "echo kept" in next(iter(client.trajectory(sandbox.id))).call
