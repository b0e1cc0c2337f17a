"""The page, in Chromium."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

import dsec
from dsec.loadgen import Simulation
from examples.grading import cheats
from tests.dashboard.conftest import Viewer

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def test_it_asks_for_a_token_and_keeps_it_out_of_the_address(page, viewer):
    expect(page.get_by_role("navigation")).to_contain_text(viewer.client.project)
    assert page.url == f"{viewer.url}#/"
    page.get_by_role("button", name="Sign out").click()
    for token in ("wrong", viewer.token[:-8] + "A" * 8):
        page.get_by_label("token").fill(token)
        with page.expect_response(lambda reply: reply.status == 401):
            page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_role("alert")).to_contain_text("does not accept this token")
    page.get_by_label("token").fill(f" {viewer.token} ")
    page.get_by_role("button", name="Sign in").click()
    expect(card(page, "Nodes").locator("tbody tr")).to_have_count(1)
    expect(page.locator(".chart svg")).to_have_count(6)


def test_how_did_this_episode_get_its_reward(page, viewer):
    with viewer.client.create(layers=["median-task"], cwd="/repo", job="rewards", key="cheat") as sb:
        sb.run(cheats.HONEST["use the library"])
        sb.run(cheats.CHEATS["empty every test from conftest.py"])
        command = "python -m pytest -q --junitxml=/tmp/report.xml"
        assert sb.grade(command, keep=["/repo"], layers=["median-tests"], junit="/tmp/report.xml").passed
    card(page, "Jobs").get_by_role("link", name="rewards").click()
    page.get_by_role("link", name=re.compile("^passed with violations")).click()
    card(page, "Sandboxes").get_by_role("link", name=sb.id).click()
    expect(card(page, "Reward")).to_contain_text(f"exited with 0. Tests: {len(cheats.REQUIRED)} passed")
    expect(card(page, "Reward").locator(".findings")).to_contain_text("/repo/conftest.py")
    expect(card(page, "Violations")).to_contain_text("/repo/conftest.py")
    expect(card(page, "Timeline")).to_contain_text("Graded: it passed")
    expect(card(page, "Trajectory")).to_contain_text("from statistics import median")
    files = card(page, "Changed files").locator(".file")
    expect(files.filter(has_text="/repo/stats.py").locator(".plus")).to_have_text("+from statistics import median")
    expect(files.filter(has_text="/repo/conftest.py")).to_contain_text("flagged change")


def test_why_is_my_job_slow(page, viewer):
    with viewer.client.create(job="slow") as sb:
        sb.run("true")
        assert sb.run("sleep 60", timeout=1).status == "timeout"
    page.goto(f"{viewer.url}#/jobs/slow")
    answer = card(page, "Where the time goes")
    expect(answer).to_contain_text("1 ran into a timeout")
    expect(answer.locator("a.mono").first).to_contain_text("sleep 60")
    expect(answer.locator(".legend li", has_text="running commands")).to_contain_text(re.compile(r"\d s"))
    expect(card(page, "Endings").locator("li", has_text="stopped")).to_contain_text("1100%")


def test_what_a_sandbox_printed_is_text(page, viewer):
    dialogs = []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
    with viewer.client.create(key=MARKUP, labels={"note": MARKUP}, secrets={"KEY": "hunter2"}) as sb:
        sb.run(f"echo '{MARKUP}' $KEY | tee '/<b>f'; printf '\\033[2J\\342\\200\\256\\377' >&2")
        page.goto(f"{viewer.url}#/sandboxes/{sb.id}")
        card(page, "Trajectory").get_by_role("button").first.click()
        expect(page.locator("pre[data-name=stdout]")).to_contain_text(MARKUP)
        expect(page.locator("pre[data-name=stderr]")).to_have_text("\u241b[2J<U+202E>\ufffd")
        page.get_by_role("button", name="Read its files now").click()
        expect(page.locator(".file", has_text="/<b>f")).to_contain_text(MARKUP)
        expect(card(page, "Sandbox")).to_contain_text(f"note={MARKUP}")
        assert "hunter2" not in page.content()
    assert (page.locator("main img, main script").count(), dialogs) == (0, [])


def test_every_kind_of_step_opens(page, viewer):
    with viewer.client.create() as sb:
        sb.shell().run("echo in-shell")
        sb.spawn(["echo", "spawned"]).wait()
        sb.files.write("/f", b"written")
        sb.files.read("/bin/ls")
        assert not sb.files.exists("/absent")
        sb.set_network([])
        sb.baseline()
        sb.diff()
        sb.record("turn", lambda: {"say": "recorded"})
        sb.fork(1, drop_processes=True)[0].stop()
        sb.run("seq 999")
        sb.grade("echo in-place", mode="in_place")
        count = len(sb.trajectory())
    page.goto(f"{viewer.url}#/sandboxes/{sb.id}")
    expect(steps := page.locator(".step > button")).to_have_count(count)
    for step in steps.all():
        step.click()
    page.locator(".step", has_text="seq 999").get_by_role("button", name="Show more").click()
    for text in ("in-shell", "spawned", "written", "recorded", "\n500\n", "[binary"):
        expect(page.locator(".step pre", has_text=text).first).to_be_visible()
    expect(card(page, "Reward")).to_contain_text("in the agent's own sandbox")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_pause_resume_and_stop(page, viewer):
    first, second = viewer.client.create_many(2, job="steered")
    page.on("dialog", lambda dialog: dialog.accept())
    for place, states in [
        (f"sandboxes/{first.id}", {"Pause": "paused running", "Resume": "running running", "Stop": "ended running"}),
        ("jobs/steered", {"Pause": "ended paused", "Resume": "ended running", "Stop": "ended ended"}),
    ]:
        page.goto(f"{viewer.url}#/{place}")
        for button, wanted in states.items():
            with page.expect_response(lambda reply: reply.request.method == "POST") as answered:
                page.get_by_role("button", name=button, exact=True).click()
            assert (answered.value.status, f"{first.info().state} {second.info().state}") == (200, wanted)
    expect(page.get_by_role("button", name="Stop", exact=True)).to_be_disabled()


def test_an_unknown_sandbox_is_named(page, viewer):
    page.goto(f"{viewer.url}#/sandboxes/00absent-0")
    expect(page.get_by_role("alert")).to_contain_text("there is no sandbox 00absent-0")


def test_a_sandbox_without_its_record_still_shows_its_steps(page, viewer):
    """A record goes after an hour, so the answer for it is a stand-in."""
    with viewer.client.create() as sb:
        sb.run("echo remembered")
    page.route(f"**/api/sandboxes/{sb.id}", lambda route: route.fulfill(status=404, json={"message": "gone"}))
    page.goto(f"{viewer.url}#/sandboxes/{sb.id}")
    expect(card(page, "Trajectory")).to_contain_text("echo remembered")
    expect(card(page, "Sandbox")).to_have_count(0)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_an_odd_job_name_in_the_address_is_named(page, viewer):
    page.goto(f"{viewer.url}#/jobs/a.b")
    expect(page.get_by_role("alert").first).to_contain_text("a name has 1 to 128 letters")
    expect(page.get_by_role("button", name="Stop", exact=True)).to_be_disabled()


def test_failures_are_counted_by_cause(page, viewer):
    for options in [{"image": "absent"}, {"image": "absent"}, {"user": "<b>nobody"}]:
        with pytest.raises(dsec.Error):
            viewer.client.create(job="Fail_ing-1", **options)
    page.goto(f"{viewer.url}#/jobs/Fail_ing-1")
    causes = [re.compile("^failed: no image 'absent'.*2$"), re.compile("^failed: .*no user '<b>nobody'1$")]
    expect(card(page, "Endings").locator(".causes li")).to_have_text(causes)


def test_a_queue_is_explained_and_a_long_list_has_pages(browser, start_cluster):
    """The node is a simulated one, with room for 70."""
    cluster = start_cluster()
    viewer = Viewer(cluster, cluster.token)
    with Simulation(1, capacity=70, home=cluster.home), ThreadPoolExecutor() as pool, browser.new_page() as page:
        pool.submit(viewer.client.create_many, 80, backend="simulated", job="big", timeout=60, return_exceptions=True)
        try:
            page.goto(f"{viewer.url}#token={viewer.token}")
            expect(page.locator(".tile", has_text="Running").locator("strong")).to_have_text("70")
            page.get_by_role("link", name="big").click()
            expect(card(page, "Queue").locator(".key b")).to_have_text("10")
            page.get_by_role("button", name="Next").click()
            expect(card(page, "Sandboxes").locator("tbody tr")).to_have_count(30)
            finding = card(page, "Where the time goes").locator(".findings li").first
            expect(finding).to_contain_text(re.compile("^10 waiting for .*at most 70"))
            finding.get_by_role("link", name="Show").click()
            expect(card(page, "Sandboxes").locator("tbody tr")).to_have_count(10)
        finally:
            viewer.client.job("big").stop()
