"""Sandboxes, commands, terminals and files through E2B's own Python SDK."""

import asyncio
import io
import random

import e2b
import pytest
from e2b import AsyncSandbox, PtySize, Sandbox, SandboxQuery, SandboxState

from dsec_schemas.fields import new_id
from tests.waiting import eventually


def test_base_has_the_user_that_programs_expect(create):
    sandbox = create(envs={"A": "sandbox", "B": "sandbox"})
    result = sandbox.commands.run("echo $(whoami) $PWD $A $B $(sudo -n whoami); echo e >&2", envs={"B": "command"})
    assert (result.stdout, result.stderr) == ("user /home/user sandbox command root\n", "e\n")
    assert sandbox.commands.run("pwd", user="root").stdout == "/root\n"
    with pytest.raises(e2b.CommandExitException) as failure:
        sandbox.commands.run("printf 41; exit 3")
    assert (failure.value.exit_code, failure.value.stdout) == (3, "41")


def test_large_output_comes_whole(sandbox):
    assert len(sandbox.commands.run("head -c 20000000 /dev/zero").stdout) == 20_000_000


def test_a_reader_that_fell_behind_is_told_of_the_gap(sandbox):
    size = 48 << 20
    slow = sandbox.commands.run(f"read; head -c {size} /dev/zero; echo; read", background=True, stdin=True)
    quick = sandbox.commands.connect(slow.pid)
    sandbox.commands.send_stdin(slow.pid, "\n")
    assert any((stdout or "").endswith("\n") for stdout, _, _ in quick)
    sandbox.commands.send_stdin(slow.pid, "\n")
    quick.disconnect()
    result = slow.wait()
    assert len(result.stdout) < size and "left out" in result.stderr


def test_a_timeout_ends_the_command(sandbox):
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 100", timeout=0.5)
    eventually(lambda: sandbox.commands.list() == [])


def test_a_command_outlives_its_connection_and_the_gateway(cluster, sandbox):
    started = sandbox.commands.run("cat", background=True, stdin=True)
    watch = sandbox.files.watch_dir("~")
    started.disconnect()
    cluster.kill("gateway")
    again = Sandbox.connect(sandbox.sandbox_id)
    assert [(process.pid, process.args[-1]) for process in again.commands.list()] == [(started.pid, "cat")]
    handle = again.commands.connect(started.pid)
    again.commands.send_stdin(started.pid, "one ")
    again.commands.stream_input(started.pid, ["tw", "o"])
    again.commands.close_stdin(started.pid)
    assert handle.wait().stdout == "one two"
    assert not again.commands.kill(started.pid)
    again.files.make_dir("new")
    assert [(event.name, event.type.value) for event in watch.get_new_events()] == [("new", "create")]
    watch.stop()


def test_a_terminal(sandbox):
    terminal, screen = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=111))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=screen.append).exit_code == 0
    assert b"30 111" in b"".join(screen)


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}])
def test_a_file_of_all_bytes(sandbox, options):
    data = random.Random(1).randbytes(3_000_001)
    assert sandbox.files.write("d/a", io.BytesIO(data) if options else data, **options).path == "/home/user/d/a"
    assert sandbox.files.read("/home/user/d/a", format="bytes") == data


def test_files_and_their_details(sandbox):
    names = ["/tmp/d/a b;c", "/tmp/d/é中", "/tmp/d/e/empty"]
    written = sandbox.files.write_files([{"path": name, "data": name[:-14]} for name in names], metadata={"k": "v"})
    assert [item.path for item in written] == names
    assert sandbox.files.read(names[2]) == ""
    assert {entry.path for entry in sandbox.files.list("/tmp/d", depth=2)} == {*names, "/tmp/d/e"}
    moved = sandbox.files.rename(names[0], "moved")
    assert (moved.path, moved.owner, moved.permissions) == ("/home/user/moved", "user", "-rw-r--r--")
    assert moved.metadata == {"k": "v"}
    assert [sandbox.files.make_dir("/tmp/d/new") for _ in range(2)] == [True, False]
    sandbox.files.remove("/tmp/d")
    assert not sandbox.files.exists("/tmp/d")
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.files.read("/tmp/d")
    with pytest.raises(e2b.SandboxException, match="Permission denied"):
        sandbox.files.read("/etc/shadow")
    with pytest.raises(e2b.InvalidArgumentException, match="name what"):
        sandbox.files.remove("")
    assert sandbox.files.exists("moved")


def test_a_recursive_watch_tells_of_each_new_file_once(sandbox):
    watch = sandbox.files.watch_dir("/tmp", recursive=True)
    fill = "import os\nfor n in range(300):\n for p in ('', '/a', '/a/b', '/a/b/c', '/d'): os.mkdir(f'/tmp/{n}{p}')"
    sandbox.commands.run(f'python -c "{fill}"')
    names = [event.name for event in watch.get_new_events()]
    assert len(names) == len(set(names)) == 1500
    sandbox.commands.run("rmdir /tmp/299/d; mkdir /tmp/299/d")
    assert [event.type.value for event in watch.get_new_events()] == ["remove", "create"]


def test_the_async_sdk():
    async def main():
        async with await AsyncSandbox.create() as sandbox:
            events = asyncio.Queue()
            watch = await sandbox.files.watch_dir("~", events.put_nowait, recursive=True, include_entry=True)
            await sandbox.files.write("a", "41")
            event = await asyncio.wait_for(events.get(), 30)
            assert (event.name, event.entry.path) == ("a", "/home/user/a")
            await watch.stop()
            results = await asyncio.gather(*(sandbox.commands.run(f"echo $(($(cat a) + {n}))") for n in range(8)))
            assert [int(result.stdout) for result in results] == list(range(41, 49))
        assert not await sandbox.is_running()

    asyncio.run(main())


def test_a_killed_sandbox_is_no_missing_file(sandbox):
    command = sandbox.commands.run("sleep 100", background=True)
    assert [sandbox.kill(), sandbox.kill()] == [True, False]
    for call in (command.wait, lambda: sandbox.files.exists("/"), lambda: sandbox.files.read("/etc/passwd")):
        with pytest.raises(e2b.TimeoutException, match="was killed"):
            call()
    with pytest.raises(e2b.NotFoundException):
        Sandbox.connect(sandbox.sandbox_id)


def test_timeouts(create):
    killed, paused = create(timeout=100), create(lifecycle={"on_timeout": "pause"})
    Sandbox.connect(killed.sandbox_id, timeout=5)
    info = killed.get_info()
    assert 99 < (info.end_at - info.started_at).total_seconds() < 130
    for sandbox in (killed, paused):
        sandbox.set_timeout(1)
    eventually(lambda: not killed.is_running() and not paused.is_running())
    assert not killed.kill()
    assert paused.get_info().state == SandboxState.PAUSED
    assert paused.connect().is_running()


def test_pause_and_list(create):
    metadata = {"run & id": f"{new_id()} =%20é"}
    made = [create(metadata=metadata) for _ in range(3)]
    process = made[1].commands.run("sleep 100", background=True)
    assert [made[1].pause(), made[1].pause()] == [True, False]
    pages, listed = Sandbox.list(SandboxQuery(metadata=metadata), limit=2), []
    while pages.has_next:
        listed += pages.next_items()
    assert [info.sandbox_id for info in listed] == [sandbox.sandbox_id for sandbox in reversed(made)]
    assert (listed[0].metadata, listed[0].template_id) == (metadata, "base")
    (asleep,) = Sandbox.list(SandboxQuery(metadata=metadata, state=[SandboxState.PAUSED])).next_items()
    assert [found.pid for found in Sandbox.connect(asleep.sandbox_id).commands.list()] == [process.pid]


def test_a_repeated_create_makes_one_sandbox(create):
    key = new_id()
    assert create(idempotency_key=key).sandbox_id == create(idempotency_key=key).sandbox_id != create().sandbox_id


def test_snapshots_and_forks(create, sandbox):
    sandbox.files.write("state", "1")
    snapshot = sandbox.create_snapshot(name=f"kept-{new_id()}")
    assert sandbox.list_snapshots().next_items() == [snapshot]
    children = sandbox.fork(count=2)
    sandbox.files.write("state", "2")
    for copy in (*children, create(snapshot.snapshot_id), create(snapshot.names[0])):
        assert copy.commands.run("cat state").stdout == "1"
        assert copy.kill()
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]
    sandbox.commands.run("sleep 100", background=True)
    with pytest.raises(e2b.SandboxException, match="process"):
        sandbox.fork()


def test_network_rules_reach_the_sandbox(sandbox):
    """Only a sandbox with rules has a route. No packet is sent."""

    def has_route():
        return "00000000" in sandbox.commands.run("cut -f2 /proc/net/route").stdout

    assert not has_route()
    sandbox.update_network({"allow_out": ["host.invalid"], "deny_out": [e2b.ALL_TRAFFIC]})
    assert has_route()
    with pytest.raises(e2b.SandboxException, match="not a URL"):
        sandbox.update_network({"allow_out": ["https://host.invalid"]})


def test_what_we_lack_says_so(create, sandbox):
    for call in (
        sandbox.get_metrics,
        lambda: sandbox.pause(keep_memory=False),
        lambda: create(volume_mounts={"/v": "v"}),
    ):
        with pytest.raises(e2b.SandboxException, match="dsec has no"):
            call()
    assert sandbox.get_host(80).endswith(".invalid")
