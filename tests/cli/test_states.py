import json


def states(client, job):
    return [info.state for info in client.list_info(job=job)]


def test_pause_and_resume_by_id_key_and_job(cluster, client, job):
    first, _ = client.create_many(2, job=job, key="k")
    for arguments, expected in [
        (["pause", first.id], ["paused", "running"]),
        (["job", "pause", job], ["paused", "paused"]),
        (["resume", "--job", job, "--key", "k/1"], ["paused", "running"]),
        (["job", "resume", job], ["running", "running"]),
        (["stop", "--job", job, "--key", "k/0"], ["running"]),
    ]:
        assert cluster.cli(*arguments, check=True).stdout.startswith("Freed") == ("pause" in arguments)
        assert sorted(states(client, job)) == expected
    (row,) = [row for row in json.loads(cluster.cli("job", "ls", "--json").stdout) if row["job"] == job]
    assert (row["running"], row["paused"]) == (1, 0)
    cluster.cli("job", "stop", job, check=True)
    assert states(client, job) == []
    assert (cluster.cli("pause").returncode, cluster.cli("pause", "nobody").returncode) == (2, 125)


def test_diff_snapshot_and_fork(cluster, client, job):
    sandbox = client.create(job=job, key="parent")
    sandbox.run(r"echo one >/new; touch /skip $'/a\033b'; rm /etc/issue")
    listing = cluster.cli("diff", "--job", job, "--key", "parent", "--exclude", "/skip", check=True).stdout
    assert sorted(listing.splitlines()) == [r"A /a\x1bb", "A /new", "D /etc/issue"]
    image = cluster.cli("snapshot", sandbox.id, f"{job}:v1", check=True).stdout.strip()
    children = [client.attach(one) for one in cluster.cli("fork", sandbox.id, "-n", 2, check=True).stdout.split()]
    assert [one.files.read("/new") for one in (*children, client.create(image, job=job))] == [b"one\n"] * 3
    refused = cluster.cli("fork", "--key", "parent")
    assert (refused.returncode, "add --job" in refused.stderr) == (125, True)
