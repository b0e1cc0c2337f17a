import asyncio
import hashlib
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dsec
from dsec import connection
from tests import host
from tests.waiting import eventually


def test_output_and_exit_code(sb):
    r = sb.run("printf 41; echo why >&2; exit 3")
    assert (r.stdout, r.stderr, r.exit_code, r.status, r.ok, r.truncated) == ("41", "why\n", 3, "exited", False, False)
    assert sb.run("true").ok


def test_undecodable_output(sb):
    r = sb.run(r"printf 'a\377b'")
    assert (r.stdout_bytes, r.stdout) == (b"a\xffb", "a\ufffdb")


def test_a_list_is_argv_and_stays_text(sb):
    assert sb.run(["printf", "%s|", "$HOME", "a b", "", "`x`"]).stdout == "$HOME|a b||`x`|"
    missing = sb.run(["no-such-program"])
    assert (missing.status, missing.exit_code) == ("exited", 127)
    assert "no-such-program" in missing.stderr
    assert sb.run(["/etc/passwd"]).exit_code == 126
    assert sb.run("-x").exit_code == 127


def test_directory_environment_and_user(create):
    sb = create(env={"A": "1", "B": "2"}, cwd="/made/here")
    assert sb.run("echo $A $B $PWD $HOME", env={"B": "é"}).stdout == "1 é /made/here /root\n"
    assert sb.run("pwd", cwd=Path(".."), timeout=None).stdout == "/made\n"
    assert sb.run("id -un; echo $HOME", user="nobody").stdout == "nobody\n/nonexistent\n"
    assert sb.run("id -u; id -G", user="1234:55").stdout == "1234\n55\n"
    for options, cause in [
        ({"cwd": "/nope"}, "/nope"),
        ({"user": "ghost"}, "ghost"),
        ({"user": "99999999"}, "99999999"),
    ]:
        r = sb.run("true", **options)
        assert (r.status, r.exit_code) == ("exited", 126)
        assert cause in r.stderr


def test_an_unknown_user_fails_create(create):
    with pytest.raises(dsec.InvalidRequest, match="ghost"):
        create(user="ghost")


def test_login(create):
    sb = create()
    sb.files.write("/root/.profile", "export E=task\n")
    assert sb.run("echo $E").stdout == "\n"
    assert sb.run("echo $E", login=True).stdout == "task\n"
    assert sb.run(["printenv", "E"], login=True).stdout == "task\n"
    assert sb.shell(login=True).run("echo $E").stdout == "task\n"


@pytest.mark.parametrize("size", [0, 5, 65_535, 65_536, 5_000_000])
def test_stdin(sb, size):
    data = random.Random(size).randbytes(size)
    assert sb.run("cat", stdin=data).stdout_bytes == data
    assert sb.run("echo ignored it", stdin=data).stdout == "ignored it\n"


def test_without_stdin_a_reader_sees_the_end(sb):
    assert sb.run("cat", timeout=5).ok


def test_a_long_script(sb):
    text = "é" * 200_000
    digest = hashlib.md5(f"{text}\n".encode()).hexdigest()
    assert sb.run(f"md5sum <<'Z'\n{text}\nZ").stdout.startswith(digest)
    with pytest.raises(dsec.InvalidRequest, match="limit"):
        sb.run("x" * 2_000_000)


def test_merged_streams_keep_their_order(sb):
    r = sb.run("echo 1; echo 2 >&2; echo 3 >/dev/stdout; echo 4 >/dev/stderr", merge_stderr=True, user="nobody")
    assert (r.stdout, r.stderr) == ("1\n2\n3\n4\n", "")


def test_a_background_job_lives_on(sb):
    assert sb.run("sleep 300 & echo $! >/tmp/p; echo up", timeout=20).stdout == "up\n"
    assert sb.run("kill -0 $(cat /tmp/p)").ok


def test_a_background_job_may_go_on_printing(sb):
    sb.run("(until [ -e /go ]; do sleep 0.02; done; head -c 3000000 /dev/zero && touch /done) &")
    assert sb.run("touch /go; until [ -e /done ]; do sleep 0.02; done", timeout=20).ok


def test_timeout_ends_all_that_the_command_started(sb):
    sb.run("sleep 300 & echo $! >/tmp/p")
    r = sb.run("echo a; setsid sh -c 'sleep 3; touch /tmp/late' & wait", timeout=1)
    assert (r.status, r.stdout, r.ok) == ("timeout", "a\n", False)
    assert r.exit_code != 0
    assert sb.run("sleep 2.5; test ! -e /tmp/late && kill -0 $(cat /tmp/p)").ok


def test_output_past_the_limit_keeps_head_and_tail(sb, cluster):
    before = host.resident(cluster)
    r = sb.run("head -c 1000000000 /dev/zero", max_output=1024)
    assert (r.exit_code, r.stdout_bytes, r.truncated) == (0, bytes(1024), True)
    assert host.resident(cluster) - before < 32 << 20
    whole = "".join(f"{n}\n" for n in range(1, 1_000_001))
    assert sb.run("seq 1000000", max_output=1024).stdout == whole[:512] + whole[-512:]
    r = sb.run("seq 1000000; seq 1000000 >&2")
    assert (r.stdout == whole, r.stderr == whole, r.truncated) == (True, True, False)
    assert sb.run("echo x", max_output=0).truncated


def test_a_flood_leaves_others_answering(create):
    noisy, quiet = create(), create()
    with ThreadPoolExecutor() as pool:
        flood = pool.submit(noisy.run, "yes", timeout=2)
        answers = 0
        while not flood.done():
            answers += quiet.run("echo ok").stdout == "ok\n"
    assert answers > 5
    assert (flood.result().status, len(flood.result().stdout_bytes)) == ("timeout", 16 << 20)


def test_out_of_memory_and_signals(create):
    sb = create(memory="128MiB")
    for command in ["python3 -c \"b'x'*2**29\"", "cd /; python3 -c \"b'x'*2**29\"; exit $?"]:
        r = sb.run(command)
        assert (r.status, r.exit_code) == ("oom", 137)
    assert sb.run("echo alive").stdout == "alive\n"
    r = sb.run("kill -9 $$")
    assert (r.status, r.exit_code) == ("signaled", 137)
    assert sb.run("exit 137").status == "exited"


def test_the_process_limit(create):
    sb = create(pids=32)
    code = """
import errno, os
for n in range(100):
    try:
        if os.fork() == 0:
            os.execvp("sleep", ["sleep", "31415.92"])
    except OSError as error:
        print(errno.errorcode[error.errno], n)
        break
"""
    assert sb.run(["python3", "-c", code]).stdout == "EAGAIN 31\n"
    sb.files.write("/still", "works")
    sb.stop()
    assert not host.running("31415.92")


def test_the_disk_limit(create):
    sb = create(disk="64MiB", memory="32MiB")
    r = sb.run("head -c 100000000 /dev/zero >/big")
    assert "No space left" in r.stderr
    with pytest.raises(dsec.QuotaExceeded, match="No space left"):
        sb.files.write("/more", bytes(8 << 20))
    assert sb.run("rm /big /more; head -c 40000000 /dev/zero >/big").ok


def test_the_cpu_limit(create):
    code = "import time\nend, used = time.time() + 1, time.process_time()\n"
    code += "while time.time() < end: pass\nprint(time.process_time() - used)"
    assert float(create(cpu=0.2).run(["python3", "-Sc", code]).stdout) < 0.4


def test_a_lost_reply_runs_the_command_once(sb, monkeypatch):
    real, lost = connection.Link.request, []

    async def lossy(self, subject, payload, timeout):
        reply = await real(self, subject, payload, timeout)
        if ".sandbox." in subject and lost.count(payload) < 2:
            lost.append(payload)
            raise connection.Unanswered("the test dropped the reply")
        return reply

    monkeypatch.setattr(connection.Link, "request", lossy)
    assert sb.run("echo x >>/n; echo done").stdout == "done\n"
    assert sb.shell().run("echo y >>/n").ok
    process = sb.spawn("cat >>/n")
    process.write("z\n")
    process.close_stdin()
    assert process.wait().ok
    assert sb.files.read("/n") == b"x\ny\nz\n"
    assert len(lost) >= 12


def test_loopback_works(sb):
    code = """
import socket
server = socket.create_server(("0.0.0.0", 80))
for name in ("localhost", socket.gethostname()):
    socket.create_connection((socket.gethostbyname(name), 80)).send(b"hi")
    print(server.accept()[0].recv(2).decode())
print([name for _, name in socket.if_nameindex()])
"""
    assert sb.run(["python3", "-c", code]).stdout == "hi\nhi\n['lo']\n"


def test_devices(sb):
    code = "import multiprocessing as m, os; m.Lock(); os.openpty(); print(m.Pool(2).map(abs, [-1]))"
    r = sb.run(f"head -c4 /dev/urandom | wc -c; cat <(echo sub) 2>/dev/null; python3 -c '{code}'")
    assert r.stdout == "4\nsub\n[1]\n", r.stderr


def test_ordinary_root_work(sb):
    r = sb.run("""
        set -e
        adduser --quiet --disabled-password --gecos '' ada
        touch /f; chown ada:300000 /f; stat -c '%U %g' /f
        su ada -c 'id -un; echo err >/dev/stderr'
        mkdir -p /p/DEBIAN /p/opt; echo packaged >/p/opt/x
        printf 'Package: p\\nVersion: 1\\nArchitecture: all\\nMaintainer: a\\nDescription: d\\n' >/p/DEBIAN/control
        dpkg-deb -b /p /p.deb >/dev/null; dpkg -i /p.deb >/dev/null; cat /opt/x
        cp /usr/bin/id /suid; chmod 4755 /suid; su ada -c '/suid -u'
        echo '127.0.0.9 mine' >>/etc/hosts; getent hosts mine | cut -d' ' -f1
        python3 -c 'import os; os.rename("/usr/share/doc", "/doc")'
    """)
    assert (r.stdout, r.stderr) == ("ada 300000\nada\npackaged\n0\n127.0.0.9\n", "err\n")


def test_a_sandbox_that_wrecks_its_shell_has_crashed(sb):
    assert sb.run("rm /usr/bin/bash").ok
    for r in (sb.run("echo hi"), sb.shell().run("echo hi")):
        assert (r.status, r.ok) == ("crashed", False)
    assert sb.run(["echo", "hi"]).ok


def test_killing_everything_inside_leaves_the_sandbox(sb):
    sb.run("for s in TERM INT STOP KILL; do kill -$s 1; done; kill -9 -1")
    assert sb.run("(sleep 0.01 &); sleep 0.2; grep -l ') Z' /proc/*/stat").stdout == ""


def test_a_cancelled_command_is_ended(cluster, sb):
    async def main():
        async with dsec.AsyncClient(cluster.url, cluster.token) as client:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for((await client.attach(sb.id)).run("echo $$ >/pid; sleep 300"), 0.5)

    asyncio.run(main())
    eventually(lambda: not sb.run("kill -0 $(cat /pid)").ok)


def test_stop_ends_a_running_command(sb):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(sb.run, "touch /began; sleep 300")
        eventually(lambda: sb.files.exists("/began"))
        sb.stop()
        with pytest.raises(dsec.NotFound, match="ended"):
            running.result()
    with pytest.raises(dsec.NotFound, match="stopped"):
        sb.run("true")
    sb.stop()


def test_a_running_command_is_not_idle(create):
    process = create(idle_timeout=1).spawn("sleep 2")
    time.sleep(1.5)
    assert process.wait().ok
    sb = create(idle_timeout=1)
    assert sb.run("sleep 1.8; echo woke").stdout == "woke\n"
    eventually(lambda: sb.info().ending == "idle")


def test_the_sandboxes_of_a_killed_client_go_away(cluster, client, backend):
    code = f"""
import dsec, time
boxes = dsec.Client().create_many(5, backend={backend!r}, idle_timeout=3, job="orphans")
boxes[0].run("sleep 27182.8 &")
boxes[1].shell().run("cd /")
print(*[box.id for box in boxes], flush=True)
time.sleep(100)
"""
    with subprocess.Popen([sys.executable, "-c", code], env=cluster.env, stdout=subprocess.PIPE, text=True) as owner:
        ids = owner.stdout.readline().split()
        owner.kill()
    assert len(ids) == len(client.list(job="orphans")) == 5
    assert host.cgroups(ids[0])
    time.sleep(3)
    eventually(lambda: not client.list(job="orphans"))
    assert not any(map(host.cgroups, ids))
    assert not host.running("27182.8")
