"""What the page asks for, and who may ask."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.waiting import eventually

LOOKS = ("", "/timeline", "/changes", "/steps/0")
ACTS = ("/pause", "/resume", "/stop")


@pytest.mark.parametrize("path", ["project", "overview", "diagnosis", "sandboxes", "sandboxes/x", "sandboxes/x/steps"])
def test_nothing_is_told_without_a_token(viewer, path):
    assert viewer.api(path, token="")[0] == viewer.api(path, token="a.b.c")[0] == 401


def test_a_token_sees_its_own_project_and_role(new_viewer):
    admin, stranger = new_viewer(), new_viewer()
    runner = new_viewer("run", admin.client.project)
    built, run = admin.client.create(job="j"), runner.client.create(job="j")
    for sandbox in (built, run):
        sandbox.run("echo private")
    for who, seen in [(stranger, []), (runner, [run]), (admin, [run, built])]:
        assert [item["id"] for item in who.api("sandboxes")[1]["items"]] == [sandbox.id for sandbox in seen]
        assert who.api("overview")[1]["tags"].get("running", 0) == len(seen)
        diagnosis = who.api("diagnosis?job=j")[1]
        assert diagnosis["sampled"] == (diagnosis["usage"] or {}).get("sandboxes", 0) == len(seen)
        for sandbox in (built, run):
            path, status = f"sandboxes/{sandbox.id}", 200 if sandbox in seen else 404
            assert [who.api(path + look)[0] for look in LOOKS] == [status] * len(LOOKS)
            assert len(who.api(f"{path}/steps")[1]["items"]) == (sandbox in seen)
            acts = ACTS if who is admin or sandbox not in seen else ACTS[:2]
            assert [who.api(path + act, "POST")[0] for act in acts] == [status] * len(acts)
        if who is stranger:
            who.api("jobs/j/stop", "POST")
        if who is not admin:
            assert built.info().state == run.info().state == "running"
    assert built.info().state == run.info().state == "ended"


def test_looking_disturbs_nothing(viewer):
    with viewer.client.create() as sb:
        sb.run("echo one >/f; head -c 9999 /dev/zero >/zeros")
        sb.pause()
        files = {file["path"]: file for file in viewer.api(f"sandboxes/{sb.id}/changes")[1]["files"]}
        assert (files["/f"]["hunks"], files["/zeros"]["note"]) == ("@@ -0,0 +1 @@\n+one", "binary, with 9,999 bytes")
        assert [viewer.api(f"sandboxes/{sb.id}{look}")[0] for look in LOOKS] == [200] * len(LOOKS)
        assert viewer.client.look.at(sb.id).info().state == "paused"
        assert (sb.info().state, len(sb.trajectory())) == ("paused", 1)


@pytest.mark.parametrize("secret", ["hunter2", "hunter2-é"])
def test_a_secret_in_a_graded_file_is_hidden_in_the_graders_steps_too(viewer, secret):
    with viewer.client.create(secrets={"KEY": secret}, cwd="/w") as sb:
        sb.run("echo $KEY >leak")
        assert sb.grade("cat leak; echo ${KEY-unset}", keep=["/w"]).stdout == f"{secret}\nunset\n"
    members = viewer.api(f"sandboxes?search={sb.id}")[1]["items"]
    assert len(members) == 2
    for member in members:
        shown = str(viewer.api(f"sandboxes/{member['id']}/steps"))
        assert "[secret KEY]\\nunset" in shown and "hunter2" not in shown


def test_a_live_graders_files_do_not_show_secrets(viewer):
    with viewer.client.create(secrets={"KEY": "hunter2"}, cwd="/w", job="peeked") as sb, ThreadPoolExecutor() as pool:
        sb.run("echo $KEY >leak")
        pool.submit(sb.grade, "sleep 60", keep=["/w"])
        eventually(lambda: viewer.client.look.members(job="peeked", tags=["grader", "running"]).items)
        (grader,) = viewer.client.look.members(job="peeked", tags=["grader"]).items
        status, body = viewer.api(f"sandboxes/{grader.id}/changes")
        viewer.client.job("peeked").stop()
    assert status == 400 and "may hold secrets" in body["message"]


def test_long_output_is_cut_and_a_record_cannot_pass_for_a_grade(viewer):
    with viewer.client.create() as sb:
        sb.run("seq 500000")
        sb.record("grade", lambda: ["no", "grade"])
    listed = viewer.api(f"sandboxes/{sb.id}/steps")[1]["items"]
    assert listed[0]["partial"] and "grade" not in listed[1]
    text = viewer.api(f"sandboxes/{sb.id}/steps/0")[1]["stdout"]
    assert text.startswith("1\n2\n") and "bytes left out]" in text and len(text) < 300_000
    assert viewer.api(f"sandboxes?search={sb.id}")[1]["items"][0]["tags"] == ["stopped", "episode"]


def test_the_diff_that_a_grade_keeps_is_bounded(viewer):
    with viewer.client.create(cwd="/w") as sb:
        sb.run("seq 100000 | sed 's/.*\\(..\\)/\\1/' >lines")
        sb.baseline()
        sb.run(
            "sort -o lines lines; mkfifo fifo; truncate -s 9G hole; touch $'\\xff' n{1..300}; ln -s /etc/shadow link"
        )
        assert sb.grade("true", keep=["/w"]).passed
    sieve = next(step for step in viewer.api(f"sandboxes/{sb.id}/steps")[1]["items"] if step["kind"] == "sieve")
    preview = viewer.api(f"sandboxes/{sb.id}/steps/{sieve['index']}")[1]["preview"]
    assert (len(preview["files"]), preview["more"]) == (200, 105)
    assert max(len(file["hunks"]) for file in preview["files"]) <= 32 * 1024
    assert not any("root:" in file["hunks"] for file in preview["files"])


def test_memory_and_cache_reads_are_charted(viewer, tmp_path):
    (tmp_path / "cold").write_text(str(tmp_path) * 9999)
    viewer.client.images.add(tmp_path, "cold", at="/data")
    with viewer.client.create(layers=["cold"]) as sb:
        assert sb.run("cksum /data/cold").ok

    def totals():
        series = viewer.api("overview")[1]["series"]
        return [sum(filter(None, series[name])) for name in ("memory", "hits", "misses")]

    eventually(lambda: (found := totals())[0] and found[1] + found[2])


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("overview?window=7", "window"),
        ("overview?job=a.b", "job"),
        ("overview?jbo=a", "jbo"),
        ("sandboxes?order=up", "order"),
        ("sandboxes?after=x", "after"),
        ("sandboxes?at=nan", "finite"),
        ("sandboxes?after=inf&after=x", "finite"),
        ("sandboxes?search=" + "x" * 600, "search"),
        ("sandboxes/a.%3E", "id"),
        ("sandboxes/a/steps?after=-1", "after"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_request_names_its_cause(viewer, path, cause):
    status, body = viewer.api(path)
    assert status == 400 and cause in body["message"]
