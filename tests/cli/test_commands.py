"""`dsec run`, `exec` and `shell`."""

import random
import signal
import subprocess
import termios

import pytest


def test_run_gives_the_commands_streams_and_code_and_stops_the_sandbox(cluster, client, job):
    done = cluster.cli("run", "--job", job, "python", "--", "sh", "-c", "printf 41; echo no >&2; exit 3")
    assert (done.stdout, done.stderr, done.returncode) == ("41", "no\n", 3)
    assert client.list(job=job) == []


@pytest.mark.parametrize(
    ("args", "output"),
    [
        (["-e", "K=a=b", "python", "-w", "/tmp", "--", "echo $K $PWD"], "a=b /tmp\n"),
        (["-e", "PASSED", "-u", "nobody", "python", "echo $PASSED $(id -un)"], "on nobody\n"),
        (["python", "printf", "%s|", "-t", "--help", "--", "$HOME", "a b", ""], "-t|--help|--|$HOME|a b||"),
        (["--", "python", "echo", "-n", "x"], "x"),
    ],
)
def test_options_end_where_the_command_begins(cluster, args, output):
    assert cluster.cli("run", *args, env={"PASSED": "on"}, check=True).stdout == output


def test_piped_bytes_pass_through_unchanged(cluster, sandbox):
    data = random.Random(0).randbytes(20 << 20)
    assert cluster.cli("exec", sandbox.id, "cat", input=data, text=False, check=True).stdout == data
    assert cluster.cli("exec", "--no-stdin", sandbox.id, "wc", "-c", input="unread", check=True).stdout == "0\n"


def test_output_comes_before_the_end_and_open_input_does_not_hold_the_end_up(start, sandbox):
    process = start("exec", sandbox.id, "echo first; read word; echo $word", stdin=subprocess.PIPE, bufsize=0)
    assert process.stdout.readline() == b"first\n"
    process.stdin.write(b"second\n")
    assert process.wait(60) == 0
    assert (process.stdout.read(), process.stderr.read()) == (b"second\n", b"")


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["--timeout", "0.3", "python", "sleep", "60"], 124, "dsec: the command ran out of time\n"),
        (["-m", "64MiB", "python", "python3", "-c", "b'x' * 2**29"], 137, "dsec: the sandbox ran out of memory\n"),
        (["python", "exit 124"], 124, ""),
    ],
)
def test_a_limit_is_named(cluster, args, code, message):
    done = cluster.cli("run", *args)
    assert (done.returncode, done.stderr) == (code, message)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupting_run_stops_its_sandbox(start, client, job, number):
    process = start("run", "--job", job, "python", "echo up; sleep 600")
    assert process.stdout.readline() == b"up\n"
    process.send_signal(number)
    assert (process.wait(60), process.stderr.read()) == (128 + number, b"")
    assert client.list(job=job) == []


def assert_ends(sandbox, program):
    assert sandbox.run(f"while pgrep -x {program} >/dev/null; do sleep 0.02; done", timeout=30).ok


def test_interrupting_exec_ends_the_command_and_not_the_sandbox(start, sandbox):
    process = start("exec", sandbox.id, "setsid sleep 600 & echo up; wait")
    assert process.stdout.readline() == b"up\n"
    process.send_signal(signal.SIGINT)
    assert (process.wait(60), process.stderr.read()) == (130, b"")
    assert_ends(sandbox, "sleep")


def test_a_closed_pipe_ends_the_command_quietly(start, sandbox):
    process = start("exec", sandbox.id, "yes")
    assert process.stdout.readline() == b"y\n"
    process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (141, b"")
    assert_ends(sandbox, "yes")


def test_shell_is_a_real_terminal(terminal, sandbox):
    before = termios.tcgetattr(terminal.theirs)
    process = terminal.start("shell", sandbox.id)
    terminal.expect("# ")
    terminal.type("stty size; echo $TERM\r")
    terminal.expect("30 100\r\nxterm\r\n")

    termios.tcsetwinsize(terminal.ours, (41, 133))
    terminal.type("until [ \"$(stty size)\" = '41 133' ]; do sleep 0.02; done; echo re''sized\r")
    terminal.expect("resized")

    terminal.type('python3 -c \'import time; print("as" + "leep"); time.sleep(600)\'\r')
    terminal.expect("asleep")
    terminal.type("\x03")
    terminal.expect("KeyboardInterrupt")
    terminal.type("exit 7\r")
    assert process.wait(60) == 7
    assert termios.tcgetattr(terminal.theirs) == before
    assert sandbox.info().state == "running"


def test_shell_reads_a_piped_script(cluster, sandbox):
    done = cluster.cli("shell", sandbox.id, input="cd /tmp\npwd\nexit 4\n")
    assert (done.stdout, done.stderr, done.returncode) == ("/tmp\n", "", 4)
