"""`dsec create`, `ps`, `stop`, `cp`, `events`, `status` and `env`."""

import json
import subprocess

from tests.waiting import eventually


def test_create_ps_and_stop(cluster, client, job):
    first, second, third = cluster.cli("create", "-n", 3, "--job", job, "-m", "64MiB", check=True).stdout.split()
    keyed = ["create", "python", "--job", job, "--key", "a\x1b[2J\nb", "--label", "k=v", "--json"]
    (info,) = json.loads(cluster.cli(*keyed, check=True).stdout)
    assert (info["state"], info["labels"]) == ("running", {"k": "v"})

    listed = json.loads(cluster.cli("ps", "--job", job, "--json", check=True).stdout)
    assert [item["id"] for item in listed] == [first, second, third, info["id"]]
    assert listed[0]["limits"]["memory"] == 64 << 20
    header, row = cluster.cli("ps", "--job", job, "--label", "k=v", check=True).stdout.splitlines()
    assert header.split()[:3] == ["ID", "STATE", "IMAGE"]
    assert row.split()[:3] == [info["id"], "running", "python"] and r"a\x1b[2J\nb" in row

    mixed = cluster.cli("stop", first, "00aaaaaaaaaaaaaa-0", second)
    assert mixed.returncode == 125 and "00aaaaaaaaaaaaaa-0" in mixed.stderr
    assert cluster.cli("ps", "-q", "--job", job).stdout.split() == [third, info["id"]]
    cluster.cli("stop", first, check=True)
    cluster.cli("stop", "--job", job, check=True)
    assert client.list(job=job) == []


def test_a_waiting_create_shows_progress_and_ctrl_c_undoes_it(start_cluster, terminal):
    small = start_cluster("--max-sandboxes", 2)
    client = small.client()
    client.create("python").stop()
    process = terminal.start("create", "-n", 3, on=small)
    terminal.expect("Waiting for")
    terminal.expect("2/3")
    terminal.type("\x03")
    assert process.wait(60) == 130
    eventually(lambda: client.list() == [])


def test_cp_copies_as_cp_does(cluster, sandbox, tmp_path):
    tree, back = tmp_path / "a:tree", tmp_path / "back"
    (tree / "d").mkdir(parents=True)
    (tree / "d/x").write_bytes(b"\xff\r\n")
    (tree / "d/x").chmod(0o755)
    (tree / "l").symlink_to("d")
    back.mkdir()
    for source, target in ((tree, "/new"), (tree, "/srv"), (f"{tree}/.", "/mnt"), (tree / "d/x", "/opt")):
        cluster.cli("cp", source, f"{sandbox.id}:{target}", check=True)
    assert sandbox.run("stat -c %a /new/l/x /srv/a:tree/d/x /mnt/d/x /opt/x").stdout == "755\n" * 4

    for source in ("/new", "/opt/x"):
        cluster.cli("cp", f"{sandbox.id}:{source}", back, check=True)
    assert (back / "new/l/x").read_bytes() == (back / "x").read_bytes() == b"\xff\r\n"
    assert (back / "new/l").is_symlink()

    for args in ((tmp_path / "absent", f"{sandbox.id}:/x"), (f"{sandbox.id}:/absent", back)):
        failed = cluster.cli("cp", *args)
        assert failed.returncode == 125 and "absent" in failed.stderr and "Traceback" not in failed.stderr


def test_events_tell_a_sandboxs_story_and_follow_it(cluster, start, sandbox):
    follower = start("events", "--follow", "--json", "--sandbox", sandbox.id, "--type=admitted,assigned,started,ended")
    assert [json.loads(follower.stdout.readline())["type"] for _ in range(3)] == ["admitted", "assigned", "started"]
    sandbox.stop()
    while (event := json.loads(follower.stdout.readline()))["type"] != "ended":
        pass
    (line,) = cluster.cli("events", "--sandbox", sandbox.id, "--after", event["sequence"] - 1).stdout.splitlines()
    assert line.split()[3:] == ["ended", sandbox.id, "on", "n0", "stopped"]


def test_env_points_a_client_with_another_home_at_the_cluster(cluster, sandbox, tmp_path):
    variables = json.loads(cluster.cli("env", "--json").stdout)
    assert (variables["DSEC_URL"], variables["DSEC_TOKEN"]) == (cluster.url, cluster.token)
    script = f'eval "$("$@" env)"; DSEC_HOME={tmp_path} "$@" ps -q'
    assert (
        sandbox.id in subprocess.check_output(["sh", "-c", script, "sh", *cluster.command()], env=cluster.env).decode()
    )


def test_status_lists_the_services(cluster):
    rows = [line.split() for line in cluster.cli("status", check=True).stdout.split("METRICS\n")[1].splitlines()]
    assert [(row[0], int(row[2])) for row in rows] == [
        (item["name"], item["pid"]) for item in cluster.status()["services"]
    ]
