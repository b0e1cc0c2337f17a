"""The container's guards, each checked from inside as an ordinary program would meet it."""

import os
import socket

import pytest

KINDS = ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"]


@pytest.fixture
def sb(client):
    with client.create() as sandbox:
        yield sandbox


def test_namespaces_and_ids_are_its_own(client, sb):
    probe = f"cd /proc/self; readlink {' '.join(f'ns/{kind}' for kind in KINDS)}; hostname; awk '{{print $2}}' uid_map"
    first = (
        next(sb.spawn(f"echo $({probe}); sleep 300").stream()).data.decode().split()
    )  # stays, so no number is reused
    with client.create() as other:
        second = other.run(probe).stdout.split()
    host = [*(os.readlink(f"/proc/self/ns/{kind}") for kind in KINDS), socket.gethostname(), "0"]
    assert all(len(set(values)) == 3 for values in zip(first, second, host, strict=True))
    assert abs(int(first[-1]) - int(second[-1])) >= 524_288
    assert sb.run("id -u; stat -c %u / /etc/passwd /dev/null /dev/shm").stdout.split() == ["0"] * 5


def test_few_capabilities_and_a_filter(sb):
    status = dict(line.split(":\t") for line in sb.run("cat /proc/self/status").stdout.splitlines() if ":\t" in line)
    assert status["CapEff"] == status["CapBnd"] == "00000000a00425fb"
    ignored = int(status["SigIgn"], 16) & ~(3 << 31)  # signals 32 and 33 are libc's own
    assert (status["Seccomp"], ignored, int(status["SigBlk"], 16)) == ("2", 0, 0)


@pytest.mark.parametrize(
    "command",
    [
        """python3 -c 'import ctypes; exit(ctypes.CDLL(None).mount(b"x", b"/mnt", b"tmpfs", 0, 0))'""",
        """python3 -c 'import ctypes; exit(ctypes.CDLL(None).umount2(b"/proc/sys", 2))'""",
        "unshare -U true",
        "unshare -m true",
        "mknod /disk b 7 0",
        "hostname other",
        "kill -0 1",
        "ls /proc/1/root/",
        "cat /proc/1/environ",
        "dmesg",
        "test -w /proc/sys/vm/drop_caches -o -w /proc/sys/kernel/hostname -o -w /proc/sysrq-trigger",
        "touch /sys/x",
        "test -e /sys/block -o -e /sys/fs/cgroup/unified -o -e /sys/firmware",
        "head -c1 /proc/kpagecgroup /proc/kallsyms /proc/timer_list -q | grep -qa .",
        "python3 -c 'import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)'",
        "python3 -c 'import socket; socket.socket(socket.AF_VSOCK)'",
        'python3 -c \'import os; os.setxattr("/etc", "trusted.overlay.opaque", b"y")\'',
    ],
)
def test_refused(sb, command):
    r = sb.run(command)
    assert r.status == "exited" and r.exit_code not in (0, 127), r


def test_nothing_of_the_platform_is_inside(sb, cluster):
    assert sb.run("cat /proc/[0-9]*/comm; true").stdout.split()[:2] == ["init", "bash"]
    assert len(sb.run("echo /proc/[0-9]*").stdout.split()) == 2
    assert sb.run(["ls", "/proc/self/fd"]).stdout.split() == ["0", "1", "2", "3"]
    assert sb.run("tail -qn+2 /proc/net/tcp /proc/net/udp /proc/net/unix").stdout == ""
    seen = sb.run("env; cat /proc/self/mountinfo /proc/self/cgroup /proc/1/cmdline").stdout
    assert "DSEC" not in seen and str(cluster.home) not in seen


def test_the_root_has_no_parent(sb):
    code = "import os; os.chroot('/tmp'); [os.chdir('..') for _ in range(9)]; print(sorted(os.listdir()))"
    assert sb.run(["python3", "-c", code]).stdout == f"{sorted(entry.name for entry in sb.files.list('/'))}\n"


def test_a_reused_disk_shows_nothing_of_its_last_user(client):
    for _ in range(8):
        with client.create(disk="100MiB") as sb:
            assert sb.run("test ! -e /left -a ! -e /dev/shm/left -a -e /etc/issue && stat -c %a /").stdout == "755\n"
            assert sb.run("touch /left /dev/shm/left; rm /etc/issue; chmod 700 /").ok


def test_shared_memory_counts_as_memory(client):
    with client.create(memory="64MiB") as sb:
        assert not sb.run("head -c 200000000 /dev/zero >/dev/shm/x").ok
        assert sb.info().state == "running"


@pytest.mark.parametrize("relay", ["os.splice(a.fileno(), 1, 99)", "os.sendfile(1, a.fileno(), None, 99)"])
def test_nothing_can_hold_the_lock_of_a_keepers_pipe(sb, relay):
    r = sb.run(["python3", "-c", f"import os, socket; a, b = socket.socketpair(); b.close(); {relay}"])
    assert "Invalid argument" in r.stderr


def test_odd_files_of_its_own_never_pass_for_our_failure(sb):
    sb.run(r"printf 'odd:x:7:7::/a\0b:/bin/sh\n' >>/etc/passwd")
    assert sb.run("true", user="odd").exit_code == 126
