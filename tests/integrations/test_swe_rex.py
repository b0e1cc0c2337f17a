"""SWE-ReX's requests and exceptions. As in SWE-agent, each call has an event loop of its own."""

import subprocess
import sys
from asyncio import run
from pathlib import Path

import pytest

from tests.waiting import eventually

rex = pytest.importorskip("swerex.runtime.abstract")
pytestmark = pytest.mark.usefixtures("connected")

from swerex import exceptions  # noqa: E402

from dsec.integrations.swe_rex import DsecDeployment  # noqa: E402


@pytest.fixture
def runtime(connected):
    deployment = DsecDeployment()
    run(deployment.start())
    yield deployment.runtime
    run(deployment.stop())


@pytest.fixture
def bash(runtime):
    run(runtime.create_session(rex.CreateBashSessionRequest()))
    return lambda command, **options: run(runtime.run_in_session(rex.BashAction(command=command, **options)))


def test_the_example(example):
    output = example("swe_rex_session.py")
    assert "$ p 6 * 7\n42\n" in output and "area: 42" in output


def test_a_deployments_life(client, job):
    deployment = DsecDeployment(job=job)
    with pytest.raises(exceptions.DeploymentNotStartedError):
        run(deployment.is_alive())
    run(deployment.start())
    assert run(deployment.is_alive())
    client.list(job=job)[0].stop()
    eventually(lambda: not run(deployment.is_alive()))
    run(deployment.stop())


def test_a_deployment_that_is_never_stopped_ends_with_its_process(client, job):
    code = f"d = DsecDeployment(job={job!r}); asyncio.run(d.start()); print(d.runtime.sandbox.id)"
    command = [sys.executable, "-c", f"import asyncio; from dsec.integrations.swe_rex import *; {code}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    eventually(lambda: client.info(done.stdout.strip()).ending == "stopped")


def test_sessions_read_their_startup_files_and_keep_their_own_state(runtime):
    for path, text in (("/root/.bashrc", "A=rc"), ("/start.sh", "B=start; echo begun")):
        run(runtime.write_file(rex.WriteFileRequest(path=path, content=text)))
    request = rex.CreateBashSessionRequest(session="one", startup_source=["/start.sh"])
    assert run(runtime.create_session(request)).output == "begun\n"
    with pytest.raises(exceptions.SessionExistsError):
        run(runtime.create_session(request))
    run(runtime.create_session(rex.CreateBashSessionRequest(session="two")))
    show = [rex.BashAction(command="echo $A $B", session=name) for name in ("one", "two")]
    assert [run(runtime.run_in_session(action)).output for action in show] == ["rc start\n", "rc\n"]
    run(runtime.close_session(rex.CloseBashSessionRequest(session="one")))
    with pytest.raises(exceptions.SessionDoesNotExistError):
        run(runtime.run_in_session(show[0]))


@pytest.mark.parametrize(
    "command, output",
    [
        ("", ""),
        ("# only\n  # comments\n", ""),
        ("echo a # note\necho b >&2", "a\nb\n"),
        ("cat <<'E'\n$x }\nE", "$x }\n"),
        ("echo a \\\n b\n", "a b\n"),
        ("true &\nwait >/dev/null 2>&1; echo done", None),
        (r"printf '\033[31mred\033[0m \377'", r"red \xff"),
    ],
)
def test_commands(bash, command, output):
    observation = bash(command)
    assert observation.exit_code == 0
    assert observation.output == output if output is not None else observation.output.endswith("done\n")


def test_failures(bash):
    with pytest.raises(exceptions.NonZeroExitCodeError, match=r"^no luck: .*exit code 2"):
        bash("ls /absent", error_msg="no luck")
    assert [bash("false", check=check).exit_code for check in ("silent", "ignore")] == [1, None]
    for broken in ("touch /ran; (", "touch /ran\necho 'open"):
        with pytest.raises(exceptions.BashIncorrectSyntaxError):
            bash(broken, check="silent")
    with pytest.raises(exceptions.CommandTimeoutError):
        bash("cd /tmp; sleep 60", timeout=0.5)
    assert bash("test ! -e /ran && pwd").output == "/tmp\n"


def test_an_interactive_program_has_the_sessions_state_and_can_be_interrupted(runtime, bash):
    bash("cd /tmp; export NAME='a b'; repl() { python -q; }")
    prompt = {"is_interactive_command": True, "expect": [">>> "], "timeout": 60}
    assert bash("repl", **prompt).expect_string == ">>> "
    assert bash("import os; print(os.getcwd(), os.environ['NAME'], os.isatty(0))", **prompt).output == "/tmp a b True"
    with pytest.raises(exceptions.CommandTimeoutError):
        bash("import time; time.sleep(60)", **prompt | {"timeout": 0.5})
    assert (
        "KeyboardInterrupt" in run(runtime.run_in_session(rex.BashInterruptAction(expect=[">>> "], timeout=30))).output
    )
    assert bash("exit(3)", check="silent").exit_code == 3
    bash("repl", **prompt)
    run(runtime.run_in_session(rex.BashInterruptAction(timeout=0.05)))  # Python takes Ctrl-C, so it is killed
    assert bash("echo $NAME").output == "a b\n"


def test_single_commands_and_files(runtime):
    def execute(command, **options):
        return run(runtime.execute(rex.Command(command=command, **options)))

    Path("tools/bin").mkdir(parents=True)
    Path("tools/bin/note").write_bytes("é\r\n".encode("latin-1"))
    run(runtime.upload(rex.UploadRequest(source_path="tools", target_path="/opt/tools")))
    assert run(runtime.read_file(rex.ReadFileRequest(path="/opt/tools/bin/note", encoding="latin-1"))).content == "é\n"
    with pytest.raises(FileNotFoundError):
        run(runtime.read_file(rex.ReadFileRequest(path="/absent")))
    assert execute(["echo", "$A"]).stdout == "$A\n"
    response = execute("echo $A; pwd >&2; exit 4", shell=True, env={"A": "a"}, cwd="/opt")
    assert (response.stdout, response.stderr, response.exit_code) == ("a\n", "/opt\n", 4)
    with pytest.raises(exceptions.NonZeroExitCodeError):
        execute("false", check=True)
    with pytest.raises(exceptions.CommandTimeoutError):
        execute(["sleep", "60"], timeout=0.1)
