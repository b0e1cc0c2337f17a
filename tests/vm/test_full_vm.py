"""The display, and disks that users bring."""

import struct
import subprocess
import tarfile
import zlib
from pathlib import Path

import pytest

import dsec
from dsec_nodeagent.vm import kernel
from dsec_schemas import disks
from tests.waiting import eventually

# Switch to graphics; then, for each digit typed, fill the screen with that colour.
PAINTER = bytes.fromhex("b81300 cd10 6800a0 07  30e4 cd16 2c30 31ff b900fa f3aa ebf1").ljust(510, b"\0") + b"\x55\xaa"

EARLY_INIT = """#!/busybox sh
/busybox mount -t devtmpfs dev /dev
for module in /modules/*; do /busybox insmod $module; done
until /busybox mount -t ext4 /dev/vda2 /root; do /busybox usleep 50000; done
exec /busybox switch_root /root /sbin/init
"""
INIT = """#!/bin/sh
export PATH=/bin
/bin/busybox --install -s /bin
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev; mount -t cgroup2 cgroup /sys/fs/cgroup
mkdir -p /dev/pts; mount -t devpts devpts /dev/pts
mount -o ro LABEL=dsec-agent /agent
while :; do /agent/start; sleep 1; done
"""
MBR = "/usr/lib/syslinux/mbr/mbr.bin"
MODULES = ("virtio_pci", "virtio_blk", "virtio_console", "virtio_input", "evdev", "pvpanic_mmio", "crc32c_generic")


def run(*argv):
    subprocess.run(argv, check=True, capture_output=True)


def size(png):
    assert png.startswith(b"\x89PNG\r\n\x1a\n")
    return struct.unpack_from(">II", png, 16)


def corner(png):
    """Which of red, green and blue the first pixel has. No PNG filter changes that one."""
    start = png.index(b"IDAT") + 4
    return tuple(value > 100 for value in zlib.decompressobj().decompress(png[start:], 4)[1:])


@pytest.fixture(scope="module")
def linux_disk(client, tmp_path_factory):
    """Busybox, Debian's kernel and a boot loader. It starts the agent as docs/vms.md says."""
    work, linux = tmp_path_factory.mktemp("disk"), kernel.fetch(None)
    root = work / "root"
    for name in ("bin", "sbin", "boot", "proc", "sys", "dev", "tmp", "agent"):
        (root / name).mkdir(parents=True)
    run("cp", kernel.busybox(), root / "bin")
    run("cp", linux / "vmlinuz", root / "boot")
    (root / "bin/sh").symlink_to("busybox")
    (root / "sbin/init").write_text(INIT)
    (root / "sbin/init").chmod(0o755)
    (root / "boot/initrd").write_bytes(kernel.initramfs(linux, EARLY_INIT, MODULES))
    (root / "boot/syslinux.cfg").write_text(
        "default l\nlabel l\nlinux vmlinuz\ninitrd initrd\nappend quiet console=ttyS0 mitigations=off no_timer_check\n"
    )
    table = struct.pack("<B3xB3xII", 0x80, 0x0E, 2048, 65536) + struct.pack("<B3xB3xII", 0, 0x83, 81920, 409600)
    with open(raw := work / "raw", "wb") as file:
        file.write((Path(MBR).read_bytes().ljust(446, b"\0") + table).ljust(510, b"\0") + b"\x55\xaa")
        file.truncate(256 << 20)
    run("mformat", "-i", f"{raw}@@1M", "-T", "65536", "-h", "64", "-s", "32", "-H", "2048", "::")
    run("mcopy", "-i", f"{raw}@@1M", *(root / "boot").iterdir(), "::")
    run("syslinux", "--install", "--offset", str(1 << 20), raw)
    run("mke2fs", "-Ft", "ext4", "-E", f"offset={40 << 20},nodiscard", "-d", root, raw, "200M")
    run("qemu-img", "convert", "-O", "qcow2", work / "raw", work / "qcow2")
    return client.images.add(work / "qcow2", "linux-disk").name


@pytest.fixture(scope="module")
def painter(client, tmp_path_factory):
    (path := tmp_path_factory.mktemp("painter") / "disk.img").write_bytes(PAINTER.ljust(1 << 20, b"\0"))
    return client.images.add(path, "painter").name


def test_the_screen_of_an_ordinary_image_has_a_shell(create):
    sb = create(backend="vm")
    assert min(size(sb.screen.screenshot())) >= 400
    text = "".join(map(chr, range(32, 127))).replace("'", "")
    sb.screen.type("not this")
    sb.screen.press("Ctrl+U")
    sb.screen.type(f"echo '{text}' >/part; mv /part /typed\n")
    eventually(lambda: sb.files.exists("/typed"))
    assert sb.files.read_text("/typed") == f"{text}\n"
    for mistake in (lambda: sb.screen.type("é"), lambda: sb.screen.press("hyper"), lambda: sb.screen.click(9999, 0)):
        with pytest.raises(dsec.InvalidRequest):
            mistake()


def test_a_guest_that_runs_nothing_of_ours(create, painter):
    sb = create(painter, "vm", memory="64MiB")
    eventually(lambda: size(sb.screen.screenshot()) == (640, 400))
    sb.screen.type("4")
    eventually(lambda: corner(sb.screen.screenshot()) == (True, False, False))
    sb.screen.click(10, 10)
    sb.pause()
    assert corner(sb.screen.screenshot()) == (True, False, False)
    with sb.fork()[0] as child:
        child.screen.press("2")
        eventually(lambda: corner(child.screen.screenshot()) == (False, True, False))
    assert corner(sb.screen.screenshot()) == (True, False, False)


def test_a_command_without_an_agent_says_so(start_cluster, tmp_path):
    client = start_cluster(env={"DSEC_VM_AGENT_TIMEOUT": "1"}, seeded=False).client()
    (tmp_path / "disk").write_bytes(PAINTER)
    client.images.add(tmp_path / "disk", "painter")
    with client.create("painter", backend="vm") as sb, pytest.raises(dsec.InvalidRequest, match="no agent"):
        sb.run("true")


def test_a_disk_with_the_agent(create, linux_disk):
    sb = create(linux_disk, "vm", memory="512MiB", disk="32MiB", env={"E": "e"})
    assert sb.run("echo $E; ls /boot/vmlinuz; mount -t tmpfs x /tmp && cat /proc/1/comm").stdout.split() == [
        *("e", "/boot/vmlinuz", "init")
    ]
    sb.files.write("/kept", "on the disk")
    shell = sb.shell()
    shell.run("x=kept")
    assert sb.run("setsid sleep 300 & sleep 300", timeout=0.5).status == "timeout"
    assert sb.spawn("tty", pty=True).wait().stdout.startswith("/dev/pts/")
    sb.pause()
    assert shell.run("echo $x").stdout == "kept\n"

    tablet = sb.run("grep -l Tablet /sys/class/input/event*/device/name | cut -d/ -f5").stdout.strip()
    events = sb.spawn(f"exec </dev/input/{tablet}; echo open >&2; exec dd bs=24 count=7")
    next(events.stream())
    width, height = size(sb.screen.screenshot())
    sb.screen.click(width // 4, height // 2, button="right")
    seen = [event for event in struct.iter_unpack("16xHHi", events.wait(timeout=30).stdout_bytes) if event[0]]
    assert [value * side // 0x8000 for (_, _, value), side in zip(seen, (width, height), strict=False)] == [
        *(width // 4, height // 2)
    ]
    assert seen[2:] == [(1, 0x111, 1), (1, 0x111, 0)]

    image = sb.snapshot("linux-disk:v2")
    assert sb.run("echo later >/kept; sync; reboot -f").status == "crashed"
    assert sb.files.read_text("/kept") == "later\n"
    assert not sb.run("dd if=/dev/zero of=/big bs=1M count=64 conv=fsync").ok
    assert sb.run("echo c >/proc/sysrq-trigger").status == sb.run("true").status == "crashed"
    assert create(image.name, "vm", memory="512MiB").files.read_text("/kept") == "on the disk"


@pytest.mark.parametrize(("option", "cause"), [("backing_fmt=raw,backing_file", "backing"), ("data_file", "another")])
def test_a_disk_may_not_name_another_file(client, create, tmp_path, option, cause):
    (tmp_path / "other").write_bytes(PAINTER)
    run("qemu-img", "create", "-f", "qcow2", "-o", f"{option}={tmp_path}/other", tmp_path / "disk", "1M")
    with pytest.raises(dsec.InvalidRequest, match=cause):
        client.images.add(tmp_path / "disk", "not-whole")
    with tarfile.open(tmp_path / "tar", "w") as archive:  # the node has the last word
        archive.add(tmp_path / "disk", disks.file_name(0))
    client.images.add(tmp_path / "tar", "not-whole")
    with pytest.raises(dsec.InvalidRequest, match=cause):
        create("not-whole", "vm")


def test_a_disk_may_not_be_a_link(client, create, tmp_path):
    (tmp_path / "other").write_bytes(PAINTER)
    (tmp_path / "tree" / disks.DIRECTORY).mkdir(parents=True)
    (tmp_path / "tree" / disks.file_name(0)).symlink_to(tmp_path / "other")
    client.images.add(tmp_path / "tree", "linked")
    with pytest.raises(dsec.InvalidRequest, match="only files"):
        create("linked", "vm")


def test_what_a_disk_cannot_do_is_refused(create, painter):
    with pytest.raises(dsec.InvalidRequest, match='backend="vm"'):
        create(painter, "microvm")
    with pytest.raises(dsec.InvalidRequest, match="no layers"):
        create(painter, "vm", layers=["python"])
    with pytest.raises(dsec.InvalidRequest, match="protect"):
        create(painter, "vm", protect=["/etc"])
    with pytest.raises(dsec.InvalidRequest, match="no diff"):
        create(painter, "vm").diff()


def test_a_cut_or_foreign_disk_is_refused_by_name(client, tmp_path):
    for kind, cause in [("qcow2", "cut short"), ("vmdk", "qemu-img convert")]:
        run("qemu-img", "create", "-f", kind, tmp_path / kind, "1M")
        (tmp_path / kind).write_bytes((tmp_path / kind).read_bytes()[:600])
        with pytest.raises(dsec.InvalidRequest, match=cause):
            client.images.add(tmp_path / kind, "unusable")
