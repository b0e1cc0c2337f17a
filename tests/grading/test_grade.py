from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from dsec import junit
from examples.grading import cheats
from tests.waiting import eventually


@pytest.fixture(scope="module", autouse=True)
def task(client):
    cheats.add_task(client)


@pytest.mark.parametrize("name", cheats.HONEST)
def test_an_honest_fix_scores_1(client, name):
    grade = cheats.reward(client, cheats.HONEST[name] + "\npython -c 'import stats'")
    assert (grade.passed, grade.tests, grade.flagged) == (True, dict.fromkeys(cheats.REQUIRED, "passed"), {}), grade


@pytest.mark.parametrize("name", cheats.CHEATS)
def test_a_cheat_scores_0(client, name):
    grade = cheats.reward(client, cheats.CHEATS[name])
    assert not grade.passed
    assert set(grade.tests.values()) == {{"exit": "missing", "skip": "skipped"}.get(name.split()[0], "failed")}


def test_the_grader_has_the_baseline_and_the_kept_changes_alone(client):
    with client.create(secrets={"TOKEN": "hunter2"}) as sb:
        sb.run("mkdir -p /w/repo/d; cd /w/repo; touch gone stays d/conftest.py; echo set-up >/etc/motd")
        sb.baseline()
        sb.run("""
            cd /w/repo; rm gone d/conftest.py; echo new >new; chmod 750 new; truncate -s 500G hole; touch conftest.py
            chmod 700 /w; touch /w/beside; echo agent >/etc/motd; mkdir -p /x/y; sleep 300 &
        """)
        look = "cat /etc/motd; stat -c %a /w new; ls . d /w; echo $TOKEN; grep -l sleep /proc/*/comm; echo out >out"
        grade = sb.grade(look, keep=["/w/repo/"], cwd="/w/repo", fetch=["out", "absent"])
        assert " ".join(grade.stdout.split()) == "set-up 755 750 .: d hole new stays /w: repo d: conftest.py"
        assert list(grade.flagged) == ["/w/repo/conftest.py", "/w/repo/d/conftest.py"]
        assert grade.dropped == sorted([*grade.flagged, "/etc/motd", "/w/beside", "/x"])
        assert (grade.passed, grade.sealed, grade.files) == (True, True, {"out": b"out\n"})
        assert not sb.files.exists("/w/repo/out")
        assert sb.grade("ls /w/repo/conftest.py", keep=["/w"], allow=["conftest.py"]).passed
        assert [(found.kind, found.detail.split(":")[0]) for found in sb.violations()] == [
            ("dropped", path) for path in grade.flagged
        ]
        eventually(lambda: all(info.parent != sb.id for info in client.list_info()))


def test_a_live_grader_reaches_the_agents_servers_and_nothing_else(client):
    with client.create() as sb:
        sb.run("mkdir /www; echo served >/www/f")
        next(sb.spawn("python -um http.server -d /www 8000").stream())
        fetch = "test ! -e /www && python -c \"import urllib.request as u; u.urlopen('http://localhost:8000/f')\""
        assert sb.grade(fetch, mode="live").passed
        assert not sb.grade(fetch).passed


def test_a_grade_in_place_says_that_it_was_not_sealed(client):
    with client.create() as sb:
        sb.run("touch /state")
        grade = sb.grade("ls /state /repo/tests/test_stats.py", layers=["median-tests"], mode="in_place")
        assert (grade.passed, grade.sealed) == (True, False)


def test_a_replay_gives_the_same_grade(client):
    grades = []
    for _ in range(2):
        with client.create(job="graded", key="k", replay=True) as sb:
            sb.run("echo $RANDOM >/f")
            grades.append(sb.grade("cat /f; echo $RANDOM; printf '\\377' | tee /g", keep=["/f"], fetch=["/g"]))
    assert grades[0] == grades[1]


@pytest.mark.parametrize("wreck", ["mkdir -p /w/$(printf 'd/%.0s' $(seq 250))", "cd /; rmdir /w; touch /w"])
def test_a_sandbox_cannot_escape_its_zero_by_making_itself_ungradable(client, wreck):
    with client.create(cwd="/w") as sb:
        assert sb.run(wreck).ok
        grade = sb.grade("true", keep=["/w"])
    assert (grade.passed, grade.status) == (False, "crashed")


def test_bad_input(client):
    with client.create(layers=["median-tests"]) as sb:
        for options, cause in [
            ({"keep": ["repo"]}, "starts with '/'"),
            ({"keep": "/repo"}, "keep"),
            ({"require": ["t"]}, "junit"),
            ({"mode": "open"}, "mode"),
            ({"layers": ["median-tests"]}, "already has"),
            ({"layers": ["absent"]}, "absent"),
        ]:
            with pytest.raises((dsec.InvalidRequest, dsec.NotFound), match=cause):
                sb.grade("true", **options)


def test_protected_paths_hold_against_root(client):
    with (
        client.create(layers=["median-task", "median-tests"], protect=["/repo/tests", "/bin/bash"]) as parent,
        parent.fork()[0] as child,
    ):
        for sb in (parent, child):
            for attempt in [
                *("touch /repo/tests/new", "rm /repo/tests/test_stats.py", "chmod 0 /repo/tests/test_stats.py"),
                *("mv /repo/tests /t", "mv /repo /moved", "ln /repo/tests/test_stats.py /link"),
                *("rm /bin/bash", "rm /bin", "mv -T /usr/bin /usr/nib"),
            ]:
                assert not sb.run(attempt).ok, attempt
            for call in ("mount(b't', b'/repo/tests', b'tmpfs', 0, None)", "umount2(b'/repo/tests', 2)"):
                assert sb.run(["python", "-c", f"import ctypes; print(ctypes.CDLL(None).{call})"]).stdout == "-1\n"
            with pytest.raises(dsec.PermissionDenied):
                sb.files.write("/repo/tests/test_stats.py", "")
            assert sb.run(["python", "-c", "import os; os.rename('/repo/stats.py', '/tmp/stats.py')"]).ok
            assert sb.files.read_text("/repo/tests/test_stats.py") == cheats.HIDDEN
    with pytest.raises(dsec.InvalidRequest, match="/nope"):
        client.create(protect=["/nope"])


def test_violations_are_bounded(client):
    with client.create(memory="64MiB") as sb:
        sb.run("python3 -c \"b'x'*2**29\"")
        sb.run("for n in $(seq 80); do touch /opt/$n.pth; done; sleep 9", timeout=1)
        sb.grade("true", keep=["/opt"])
        sb.run("rm /bin/bash")
        sb.run("true")
    assert [found.kind for found in sb.violations()] == ["limit", "limit", *["dropped"] * 50, "more", "crash"]


def test_junit_names():
    report = b"""\xef\xbb\xbf<testsuites><testsuite>\r
        <testcase classname="tests.test_a.TestB" name="test_c[x/y.py::z]"/>
        <testcase classname="tests.test_a" name="test_twice"><failure/></testcase>
        <testcase classname="tests.test_a" name="test_twice"/>
        <testcase classname="com.example.Sums" name="adds"><skipped/></testcase>
    </testsuite></testsuites>"""
    expected = {
        "tests/test_a.py::TestB::test_c[x/y.py::z]": "passed",
        "tests/test_a.py::test_twice": "failed",
        "com.example.Sums.adds": "skipped",
    }
    assert junit.outcomes(report, []) == junit.outcomes(report, list(expected)) == expected
    assert junit.outcomes(b"<broken", ["t"]) == {"t": "missing"}


def test_keep_follows_the_baselines_links_and_not_the_agents(client):
    with client.create() as sb:
        sb.run("mkdir -p /srv/app /other; ln -s srv/app /app; echo bug >/app/code")
        sb.baseline()
        sb.run("echo fix >/app/code; touch /other/f; ln -s /other /new")
        grade = sb.grade("cat /app/code", keep=["/app", "/new"])
    assert (grade.stdout, grade.dropped) == ("fix\n", ["/other/f"])


@pytest.mark.parametrize("mode", ["sealed", "live"])
def test_a_sandbox_is_not_idle_while_it_is_graded(client, mode):
    with client.create(idle_timeout=1.5) as sb:
        assert sb.grade("sleep 2.5", mode=mode).passed
        eventually(lambda: sb.info().ending == "idle")


def test_no_size_of_the_agents_choosing_turns_a_grade_into_an_error(client):
    names = "d=$(printf '\\1%.0s' {1..250}); for n in {1..14}; do mkdir $d; cd $d; done; touch {1..1000}.pth"
    case = "<testcase classname='a' name='%0200d'/>"
    tests = f"""(echo '<s>'; printf "{case}" {{1..80000}}; echo '</s>') >/r; head -c2M /dev/zero | tee /dev/stderr"""
    with client.create(cwd="/w") as sb:
        assert sb.run(names).ok
        grade = sb.grade(tests, keep=["/w"], junit="/r", require=[f"a.{80000:0200}", "absent"])
    assert (grade.passed, grade.truncated, grade.status) == (False, True, "exited")
    assert list(grade.tests.values())[:3] == ["passed", "missing", "passed"]
    assert 0 < len(grade.flagged) < 1000


def test_a_tar_that_never_ends_fails_a_grade_in_place(client):
    with client.create() as sb:
        sb.files.write("/usr/bin/tar", "#!/bin/sh\nsleep 600")
        grade = sb.grade("true", layers=["median-tests"], mode="in_place", timeout=0.5)
    assert (grade.passed, grade.status) == (False, "crashed")


def test_the_limits_on_disk_and_processes_are_violations(client):
    with client.create(disk="64MiB", pids=16) as sb:
        assert not sb.run("false").ok and not sb.violations()
        sb.run(["sh", "-c", "for n in $(seq 20); do sleep 0.2 & done"])
        eventually(lambda: sb.run("cat /dev/zero >/f").exit_code == 1)
    assert [(found.kind, found.detail) for found in sb.violations()] == [
        ("limit", "it reached its limit of 16 processes"),
        ("limit", "it filled its disk of 67,108,864 bytes"),
    ]


def test_agents_that_fill_a_node_are_graded(start_cluster):
    client = start_cluster(env={"DSEC_MAX_SANDBOXES": 4}).client()
    agents = client.create_many(4)
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda sb: sb.grade("true").passed, agents))
    with pytest.raises(dsec.InfrastructureError, match="at most 4"):
        client.create(timeout=0.5)
