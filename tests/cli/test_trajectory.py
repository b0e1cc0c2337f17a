import json

import pytest

import dsec


def test_show_and_export_by_id_or_by_an_ended_key(cluster, client, job, tmp_path):
    with client.create(job=job, key="k") as sandbox:
        sandbox.run(r"printf '\033[2J\n'; seq 30; exit 3")
        sandbox.record("reply", lambda: {"content": "hi"})
        with pytest.raises(dsec.NotFound):
            sandbox.files.read("/nope")
    shown = cluster.cli("trajectory", sandbox.id, check=True).stdout
    assert all(text in shown for text in ("exit 3, ", "21 more lines", '{"content": "hi"}', "FileNotFound"))
    assert "\033" not in shown
    cluster.cli("trajectory", "export", "--job", job, "--key", "k", "-o", tmp_path / "log", check=True)
    lines = (tmp_path / "log").read_text().splitlines()
    assert [json.loads(line) for line in lines] == [json.loads(step.to_json()) for step in sandbox.trajectory()]
    assert cluster.cli("trajectory", "export", "nobody", "-o", tmp_path / "log").returncode == 125
    assert (tmp_path / "log").read_text().splitlines() == lines


def test_a_rerun_repeats_the_parents_set_up_and_every_kind_of_step(cluster, client, job, tmp_path):
    (tmp_path / "f").write_text("one")
    client.images.add(tmp_path, job, at="/layer")
    parent = client.create(job=job, layers=[job], cwd="/w", env={"A": "a"}, secrets={"TOKEN": "hunter2"})
    parent.files.upload(tmp_path, "up")
    (child,) = parent.fork()
    parent.run("echo too late >up/f")
    (tmp_path / "f").write_text("the tag has moved")
    client.images.add(tmp_path, job, at="/layer")
    server = child.spawn("touch started; sleep 300")
    child.run("until [ -e started ]; do sleep 0.01; done")
    server.kill()
    server.wait()
    child.spawn("sleep 300")
    with child.shell() as shell:
        shell.run("x=$(cat up/f /layer/f)")
        assert shell.run("echo $x $A $TOKEN hunter2 | tee copy").stdout == "oneone a hunter2 hunter2\n"
    child.run("wc -c copy -", stdin="hunter2")
    child.files.list(".")
    child.files.exists("nope")
    child.record("reply", lambda: 1)
    child.stop()
    done = cluster.cli("trajectory", "rerun", child.id, "-e", "A=a", "-e", "TOKEN=hunter2")
    assert (done.returncode, done.stdout, done.stderr) == (0, "Steps run again: 9. Different: 0.\n", "")


def test_a_rerun_shows_the_first_difference(cluster, client, sandbox):
    for command in ("echo same", "echo same; cat /proc/sys/kernel/random/uuid", "test $HOSTNAME = $(hostname)"):
        sandbox.run(command)
    sandbox.run(f"test $(hostname) = {sandbox.run('hostname').stdout}")
    before = {info.id for info in client.list_info()}
    done = cluster.cli("trajectory", "rerun", sandbox.id)
    assert done.returncode == 1
    assert done.stdout.startswith("Step 1 differs: run('echo same; cat")
    assert f"line 2 (- logged, + now):\n      -{sandbox.trajectory()[1].result.stdout.split()[1]}" in done.stdout
    assert done.stdout.endswith("Steps run again: 2. Different: 1.\n")
    assert {info.id for info in client.list_info()} <= before
    assert "exit_code was 0, and is now 1" in cluster.cli("trajectory", "rerun", sandbox.id, "--all").stdout
