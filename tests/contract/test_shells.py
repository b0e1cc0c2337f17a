import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture(params=["bash", "dash", "busybox"])
def sh(request, create, client, tmp_path_factory):
    """A shell in the python image; in an image whose sh is dash; and in one of busybox alone."""
    if request.param == "bash":
        return create().shell()
    tree = tmp_path_factory.mktemp("image")
    (tree / "bin").mkdir()
    (tree / "tmp").mkdir()
    shutil.copy(shutil.which("busybox"), tree / "bin/busybox")
    for name in ["cat", "sleep", "touch", "setsid", "yes", "true", "false"]:
        (tree / "bin" / name).symlink_to("busybox")
    if request.param == "dash":
        for path in ["/bin/dash", *libraries("/bin/dash")]:
            (tree / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, tree / path[1:])
    (tree / "bin/sh").symlink_to(request.param)
    client.images.add(tree, f"only-{request.param}")
    return create(f"only-{request.param}").shell()


def libraries(program):
    listing = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    return [word for word in listing.split() if word.startswith("/")]


def test_state_lasts(sh):
    sh.run("cd /tmp; x=1; export Y=2; f() { echo f$1; }; exec 3>/tmp/three")
    r = sh.run("echo $PWD $x $Y; f 3; echo kept >&3; cat three; echo e >&2; false")
    assert (r.stdout, r.stderr, r.exit_code, r.fresh_shell) == ("/tmp 1 2\nf3\nkept\n", "e\n", 1, False)
    assert sh.run("echo $?").stdout == "1\n"
    assert sh.run("").ok
    assert sh.run("echo 1; echo 2 >&2; printf 'a!b'", merge_stderr=True).stdout == "1\n2\na!b"


def test_a_here_document(sh):
    r = sh.run("cat <<'Z'\n$x\nZ")
    assert (r.stdout, r.exit_code) == ("$x\n", 0)


@pytest.mark.parametrize("broken", ["echo 'open", "if true; then", "echo $(", "}"])
def test_a_syntax_error(sh, broken):
    sh.run("x=kept")
    r = sh.run(broken, timeout=10)
    assert (r.status, r.exit_code) == ("exited", 2)
    assert r.stderr
    assert sh.run("echo ok $x").stdout == "ok kept\n"


def test_exit_gives_a_fresh_shell(sh):
    r = sh.run("x=1; echo bye; exit 7")
    assert (r.stdout, r.stderr, r.status, r.exit_code, r.fresh_shell) == ("bye\n", "", "exited", 7, False)
    r = sh.run("echo ok$x")
    assert (r.stdout, r.fresh_shell) == ("ok\n", True)
    assert not sh.run("true").fresh_shell


CHANGES = [
    *("cat", "read x", "exec >/dev/null 2>&1", "exec 0<&- 1>&- 2>&-", "exec </dev/zero", "exec sh", "exec true"),
    *("set -e", "set -e; false", "set -u; echo $nope", "set -x", "set -v", "set -n", "set -t", "set -a", "set -C"),
    *("set -o posix", "set -o pipefail", "set -m", "set -r", "PATH=", "IFS=0123456789", "PS1='> '; PS2=; PS4=x"),
    *("trap 'echo t >&2' EXIT", "trap '' INT TERM", "trap : DEBUG", "PROMPT_COMMAND='echo p'", "cd /tmp; umask 777"),
    *("builtin() { :; }; command() { :; }", "alias builtin=: command=: .=:", "enable -n builtin", "readonly PATH"),
    *("ulimit -n 20", "break", "continue", "return 4", "kill -9 $$", "sleep 100 &", "echo \\", "echo ${x?}"),
    'i=3; while [ $i -lt 10 ]; do eval "exec $i>&-"; i=$((i+1)); done',
    'for fd in /proc/$$/fd/*; do eval "exec ${fd##*/}>&-"; done',
]


def test_no_change_of_state_hangs_this_call_or_the_next(sh):
    for change in CHANGES:
        assert sh.run(change, timeout=10).status != "timeout", change
        r = sh.run("echo ok", timeout=10)
        assert (r.status, r.stdout) == ("exited", "ok\n"), change
        sh.close()


@pytest.mark.parametrize(
    "slow",
    ["sleep 300", "while :; do :; done", "setsid sleep 300 & sleep 300", "g() { sleep 300; }; g", "yes >/dev/null"],
)
def test_a_timeout_keeps_the_shell_and_its_earlier_jobs(sh, slow):
    sh.run("x=kept; sleep 400 & job=$!")
    r = sh.run(f"echo a; {slow}; touch /tmp/late", timeout=0.3)
    assert (r.status, r.stdout) == ("timeout", "a\n")
    r = sh.run("kill -0 $job && test ! -e /tmp/late && echo $x")
    assert (r.stdout, r.fresh_shell) == ("kept\n", False)


def test_a_shell_that_will_not_be_interrupted_is_replaced(sh):
    assert sh.run("trap '' INT; while :; do :; done", timeout=0.3).status == "timeout"
    assert sh.run("true").fresh_shell


def test_out_of_memory(create):
    sh = create(memory="128MiB").shell()
    assert sh.run("x=1; python3 -c \"b'x'*2**29\"").status == "oom"
    assert sh.run("echo $x").stdout == "1\n"


def test_commands_take_turns(sb):
    sh = sb.shell()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: sh.run("n=$((n+1)); echo $n"), range(50)))
    assert sorted(int(r.stdout) for r in results) == list(range(1, 51))


def test_a_shell_leaves_no_history_and_no_job_notices(sb):
    with sb.shell() as sh:
        r = sh.run("sleep 0.01 & wait; exit")
    assert (r.stdout, r.stderr) == ("", "")
    assert not sb.files.exists("/root/.bash_history")
