"""What sets a microVM apart. What it has in common with a container is in the contract suite."""

import hashlib
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

import dsec
from tests import host
from tests.vm import qemu
from tests.waiting import eventually

EXAMPLE = Path(__file__).parents[2] / "examples/any_backend.py"


def cached_bytes(cluster):
    return sum(path.stat().st_size for path in (cluster.home / "cache").rglob("*") if path.is_file())


def test_every_copy_has_its_own_name_entropy_and_clock(create):
    probe = "hostname; cat /etc/hostname /proc/sys/kernel/random/boot_id; head -c16 /dev/urandom | md5sum | cut -c-32"
    first, second = create(), create()
    one, other = first.run(probe).stdout.split(), second.run(probe).stdout.split()
    assert one[0] == one[1] and not set(one) & set(other)
    before = time.time()
    now, release = second.run("date +%s; uname -r").stdout.split()
    assert before - 5 < int(now) <= time.time()
    assert "cloud" in release


def test_qemu_is_confined(create):
    sb = create()
    (process,) = qemu.processes(sb)
    status = qemu.status(sb)
    assert int(status["Uid"].split()[0]) > 1_000_000
    assert (int(status["CapPrm"], 16), status["NoNewPrivs"], int(status["Seccomp_filters"]) >= 3) == (0, "1", True)
    for kind in ("user", "mnt", "pid", "net", "ipc"):
        assert os.readlink(process / "ns" / kind) != os.readlink(f"/proc/self/ns/{kind}")
    assert not {"home", "root", "var"} & set(os.listdir(process / "root"))
    template = next(fd for fd in (process / "fd").iterdir() if "memfd:guest-memory" in os.readlink(fd))
    with pytest.raises(PermissionError), open(template, "r+b", buffering=0) as file:
        file.write(file.read(1))
    sb.stop()
    assert not process.exists() and not host.cgroups(sb.id)


def test_layers_load_lazily_and_bypass_the_guests_cache(cluster, client, create, tmp_path):
    data = random.Random(1).randbytes(48 << 20)
    (tmp_path / "big").write_bytes(data)
    client.images.add(tmp_path, "vm-big", at="/opt")
    names = []
    for number in range(9):  # more than one PCI slot holds
        (layer := tmp_path / str(number)).mkdir()
        (layer / "top").write_text(str(number))
        names.append(client.images.add(layer, f"vm-layer{number}", at="/opt").name)
    create().run("true")
    before = cached_bytes(cluster)
    sb = create(layers=["vm-big", *names])
    assert sb.run("cat /opt/top").stdout == "8"
    sb.pause()
    assert cached_bytes(cluster) - before < 24 << 20
    probe = "awk '/^Cached/ { print $2 }' /proc/meminfo"
    cached, digest, _, later = sb.run(f"{probe}; md5sum /opt/big; {probe}").stdout.split()
    assert digest == hashlib.md5(data).hexdigest()
    assert int(later) - int(cached) < 4096


def test_freed_memory_returns_to_the_host(create):
    sb = create()
    idle = qemu.private_memory(sb)
    assert sb.run("head -c 300M /dev/zero >/dev/shm/x").ok
    full = qemu.private_memory(sb)
    assert full - idle > 280 << 20
    sb.run("rm /dev/shm/x")
    eventually(lambda: full - qemu.private_memory(sb) > 250 << 20, timeout=60)


def test_a_pause_ends_qemu_and_loses_no_byte_on_its_way(create):
    sb, data = create(), random.Random(2).randbytes(12 << 20)
    process = sb.spawn("cat", stdin=data)
    digest, pauses = hashlib.md5(), 0
    for number, chunk in enumerate(process.stream()):
        digest.update(chunk.data)
        if number in (0, 3):
            pauses += 1
            assert sb.pause() > 0
    assert (pauses, digest.digest()) == (2, hashlib.md5(data).digest())
    sb.pause()
    eventually(lambda: not qemu.processes(sb))
    time.sleep(3)
    before = time.time()
    assert float(sb.run("date +%s.%N").stdout) > before - 1


def test_a_fork_carries_memory_and_processes(create):
    parent = create()
    parent.run("echo kept >/dev/shm/m; mkfifo /ask; (x=secret; while read _ </ask; do echo $x >/told; done) &")
    parent.run("yes xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx | head -c 200M >/dev/shm/big")
    talker = parent.spawn("while :; do echo tick; sleep 0.05; done")
    children = parent.fork(2)
    try:
        probe = "echo >/ask; until [ -s /told ]; do sleep 0.05; done; cat /told /dev/shm/m; pgrep -fc 'echo [t]ick'"
        own = "hostname; cat /etc/hostname; head -c16 /dev/urandom | md5sum"
        assert [sb.run(probe).stdout.split()[:2] for sb in children] == [["secret", "kept"]] * 2
        assert children[0].run("pgrep -f 'echo [t]ick'").ok
        assert not parent.files.exists("/told")
        assert children[1].run("cat /dev/shm/big >/dev/null; tail -c1 /dev/shm/big").stdout == "x"
        assert qemu.private_memory(children[1]) < qemu.private_memory(parent) - (120 << 20)
        for values in zip(*(sb.run(own).stdout.splitlines() for sb in (parent, *children)), strict=True):
            assert len(set(values)) == 3
        talker.kill()
        assert set(talker.wait().stdout.split()) == {"tick"}
    finally:
        for child in children:
            child.stop()


@pytest.mark.parametrize("backend", ["microvm", "vm"])
def test_a_kernel_panic_is_the_sandboxs_own_doing(create, backend):
    sb = create(backend=backend)
    waiting = sb.spawn("sleep 300")
    for r in (sb.run("echo c >/proc/sysrq-trigger"), waiting.wait(), sb.run("true"), sb.shell().run("true")):
        assert (r.status, r.ok) == ("crashed", False)
    with pytest.raises(dsec.InvalidRequest, match="crashed"):
        sb.files.read("/etc/passwd")
    grade = sb.grade("true")
    assert (grade.passed, grade.status) == (False, "crashed")
    assert sb.pause() == 0
    assert sb.run("true").status == "crashed"


def test_a_qemu_killed_from_the_host_is_the_platforms_failure(create):
    sb = create()
    waiting = sb.spawn("sleep 300")
    qemu.kill(sb)
    for call in (waiting.wait, lambda: sb.run("true")):
        with pytest.raises(dsec.SandboxLost):
            call()
    eventually(lambda: not host.cgroups(sb.id))


def test_a_sealed_grade_runs_in_a_new_guest(client, create, tmp_path):
    (tmp_path / "hidden").write_text("test")
    client.images.add(tmp_path, "vm-hidden", at="/repo")
    sb = create()
    sb.run("mkdir /repo; echo bug >/repo/code; echo set up >/tool; touch /repo/old")
    sb.baseline()
    sb.run("echo fix >/repo/code; rm /repo/old; echo cheat | tee /tool /repo/hidden /repo/conftest.py; sleep 300 &")
    look = "cat /repo/code /tool /repo/hidden; echo; ls /repo; pgrep sleep; true"
    for _ in range(2):
        grade = sb.grade(look, keep=["/repo"], layers=["vm-hidden"])
        assert grade.stdout == "fix\nset up\ntest\ncode\nhidden\n"
        assert (grade.dropped, list(grade.flagged)) == (["/repo/conftest.py", "/tool"], ["/repo/conftest.py"])
        sb.pause()
    assert sb.run("cat /repo/hidden").stdout == "cheat\n"
    with pytest.raises(dsec.InvalidRequest, match="live"):
        sb.grade("true", keep=["/repo"], mode="live")


def test_protected_paths(create):
    sb = create(protect=["/etc/apt"])
    assert not sb.run("touch /etc/apt/x || rm -r /etc/apt || mv /etc/apt /apt").ok
    assert sb.run("touch /etc/x").ok


def test_a_microvm_has_no_screen(create):
    with pytest.raises(dsec.InvalidRequest, match='backend="vm"'):
        create().screen.screenshot()


def test_without_templates_and_dax(start_cluster):
    client = start_cluster(env={"DSEC_VM_TEMPLATES": "0", "DSEC_VM_DAX": "0"}).client()
    with client.create("python", backend="microvm", cpu=2) as sb:
        assert sb.run("nproc; grep -c ' vd.$' /proc/partitions").stdout == "2\n3\n"


def test_status_says_how_vms_run(cluster):
    flags = Path("/proc/cpuinfo").read_text().split()
    expected = "kvm" if {"vmx", "svm"} & set(flags) and os.path.exists("/dev/kvm") else "emulation"
    assert cluster.status()["virtualization"] == expected
    assert expected in cluster.cli("status").stdout


def test_the_example_gives_the_same_on_every_backend(cluster):
    done = subprocess.run([sys.executable, EXAMPLE], env=cluster.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    story = "tests failed, then passed; shell kept 'calc'; changed /work/calc.py; the snapshot says 5"
    assert done.stdout.splitlines() == [f"{backend}: {story}" for backend in ("container", "microvm", "vm")]


def test_pages_may_be_merged_only_for_the_operators_project(client, start_cluster):
    def mergeable(client):
        with client.create(backend="microvm") as sb:
            lists = [path for group in host.cgroups(sb.id) for path in Path(group).glob("*/cgroup.procs")]
            (qemu,) = {pid for path in lists for pid in path.read_text().split()}
            return " mg" in Path(f"/proc/{qemu}/smaps").read_text()

    assert not mergeable(client)
    assert mergeable(start_cluster(env={"DSEC_VM_MERGE_PROJECT": "default"}).client())
