"""Building a container, in two steps: a *blank*, which can be made ahead, and then its root file system.

Only the network, IPC and UTS namespaces belong to the sandbox's user namespace. The mount and pid
namespaces belong to the host's, so no capability held inside applies to them. Init lives in the pid
namespace but outside the user namespace, under an id that has no name inside: nothing there can signal it.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import fcntl
import os
import stat
import struct

from dsec_common import linux
from dsec_common.linux import MS_BIND, MS_MOVE, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_REC, MS_REMOUNT
from dsec_nodeagent.launcher import kernel
from dsec_nodeagent.launcher.kernel import ID_RANGE, write_file

SAFE = MS_NOSUID | MS_NODEV | MS_NOEXEC
OWN_NAMESPACES = linux.CLONE_NEWNET | linux.CLONE_NEWIPC | linux.CLONE_NEWUTS

DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
SYS_SHOWN = ("devices/system/cpu", "devices/system/node", "kernel/mm/transparent_hugepage")
"""All that a sandbox sees of /sys."""
PROC_READ_ONLY = ("sys", "sysrq-trigger", "irq", "bus")
PROC_HIDDEN = (
    *("acpi", "asound", "scsi", "fs", "kallsyms", "kcore", "keys", "key-users", "kmsg", "kpagecgroup"),
    *("kpagecount", "kpageflags", "latency_stats", "sched_debug", "timer_list", "interrupts"),
)

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_SECBIT_NO_SETUID_FIXUP = 4
_ADDR_NO_RANDOMIZE = 0x40000


def _bind_read_only(source: str, target: str, flags: int = SAFE) -> None:
    linux.mount(source, target, flags=MS_BIND)
    linux.mount("", target, flags=MS_BIND | MS_REMOUNT | MS_RDONLY | flags)


def template(scratch: str, init: str) -> int:
    """The mount namespace that every container's begins as a copy of. It holds nothing of the host's files."""
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("", "/", flags=MS_REC | linux.MS_PRIVATE)
    namespace = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    linux.mount("template", scratch, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755")
    os.chdir(scratch)
    for name in ("dev", "proc", "stage", "sys", "empty"):
        os.mkdir(name)
    write_file("init", "")
    _bind_read_only(init, "init", MS_NOSUID | MS_NODEV)
    linux.mount("sysfs", "sys", "tmpfs", SAFE, "mode=755")
    for name in SYS_SHOWN:
        if os.path.isdir(f"/sys/{name}"):
            os.makedirs(f"sys/{name}")
            _bind_read_only(f"/sys/{name}", f"sys/{name}")
    linux.mount("", "sys", flags=MS_REMOUNT | MS_RDONLY | SAFE)
    linux.check(linux.libc.pivot_root(b".", b"."), "pivot_root")
    linux.umount(".", linux.MNT_DETACH)
    linux.mount("", "/", flags=MS_REMOUNT | MS_RDONLY | MS_NOSUID | MS_NODEV)
    return namespace


def _act_as(uid: int) -> None:
    """Own what we create as `uid`, and keep root's capabilities."""
    linux.prctl(linux.PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP)
    os.setresgid(-1, uid, -1)
    os.setresuid(-1, uid, -1)


def go_home(home: int) -> None:
    """Undo what a request did to this process: its namespaces and its ids."""
    os.setresuid(-1, 0, -1)
    os.setresgid(-1, 0, -1)
    linux.prctl(linux.PR_SET_SECUREBITS, 0)
    linux.setns(home, OWN_NAMESPACES | linux.CLONE_NEWNS | linux.CLONE_NEWPID)


def blank(template: int, first_id: int, hostname: str) -> tuple[int, int]:
    """Make the namespaces and start init. Returns init's pid and the user namespace."""
    outsider = first_id + ID_RANGE - 1
    _act_as(outsider)  # the kernel charges a namespace's inotify and other counts to its creator as well
    with kernel.NewNamespaces(linux.CLONE_NEWUSER | OWN_NAMESPACES) as (pid, pidfd):
        _act_as(0)
        for name in ("uid_map", "gid_map"):
            write_file(f"/proc/{pid}/{name}", f"0 {first_id} {ID_RANGE - 1}")
        user_namespace = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
        linux.setns(pidfd, OWN_NAMESPACES)
    _socket.sethostname(hostname)
    probe = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    fcntl.ioctl(probe.fileno(), _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    probe.close()
    write_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
    linux.setns(template, linux.CLONE_NEWNS)
    linux.unshare(linux.CLONE_NEWNS)
    _act_as(first_id)
    _furnish(first_id, hostname)
    return _start_init(outsider), user_namespace


def _furnish(first_id: int, hostname: str) -> None:
    """Make /dev, and a layer of the few files that the platform gives every image."""
    linux.mount("tmpfs", "/stage", "tmpfs", MS_NOSUID, "mode=755")
    os.chdir("/stage")
    for name in ("root", "dev", "dev/pts", "dev/shm", "top", "top/etc", "top/dev", "top/proc", "top/sys"):
        os.mkdir(name)
    write_file("top/etc/hostname", f"{hostname}\n")
    write_file("top/etc/hosts", f"127.0.0.1\tlocalhost\n::1\tip6-localhost ip6-loopback\n127.0.1.1\t{hostname}\n")
    write_file("top/etc/resolv.conf", "")
    umask = os.umask(0)
    for name, number in DEVICES.items():
        os.mknod(f"dev/{name}", stat.S_IFCHR | 0o666, os.makedev(*number))
    os.umask(umask)
    for name, target in LINKS.items():
        os.symlink(target, f"dev/{name}")
    linux.mount("dev", "/dev", flags=MS_BIND)
    terminals = f"newinstance,ptmxmode=666,mode=620,gid={first_id + 5},max=128"
    linux.mount("devpts", "/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, terminals)


def _start_init(uid: int) -> int:
    reader, writer = os.pipe()
    pid = kernel.fork(linux.CLONE_NEWPID)
    if pid == 0:
        try:
            linux.mount("proc", "/proc", "proc", SAFE)  # only a member can mount a pid namespace's /proc
            os.chdir("/")
            linux.prctl(linux.PR_SET_SECUREBITS, 0)
            os.setgroups([])
            os.setresgid(uid, uid, uid)
            os.setresuid(uid, uid, uid)
            linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
            linux.prctl(linux.PR_SET_PDEATHSIG, _signal.SIGKILL)  # no sandbox outlives its keeper
            os.setsid()
            os.closerange(0, 3)
            # Init reads no input, and with its parts side by side it needs fewer page tables.
            linux.check(linux.libc.personality(_ADDR_NO_RANDOMIZE), "personality")
            os.execve("/init", ["init", "-P"], {})
        except BaseException as error:
            os.write(writer, str(error).encode())
        finally:
            os._exit(1)
    os.close(writer)
    if failure := os.read(reader, 4096):
        raise OSError(f"start init: {failure.decode()}")
    for name in PROC_READ_ONLY:
        if os.path.exists(path := f"/proc/{name}"):
            _bind_read_only(path, path)
    for name in PROC_HIDDEN:
        if os.path.exists(path := f"/proc/{name}"):
            linux.mount("/empty" if os.path.isdir(path) else "/dev/null", path, flags=MS_BIND)
    return pid


def _take_layers(user_namespace: int, init: int, first_id: int, paths: list[str]) -> list[int]:
    """Enter the container's mount namespace, at its stage, with id-mapped copies of the mounts at `paths`."""
    mounts = [kernel.clone_mount(path, user_namespace) for path in paths]
    stage = os.open(f"/proc/{init}/root/stage", os.O_PATH)
    linux.setns(os.open(f"/proc/{init}/ns/mnt", os.O_RDONLY), linux.CLONE_NEWNS)
    os.fchdir(stage)
    _act_as(first_id)  # overlayfs writes with its mounter's ids, which the id-mapped disk must know
    return mounts


def _stack(top: str, mounts: list[int]) -> None:
    """Mount an overlay on `root`. The first mount is the disk, and the rest are layers, lowest first."""
    for number, fd in enumerate(mounts):
        os.mkdir(str(number))
        kernel.attach_mount(fd, str(number))
    lower = ":".join([top, *map(str, range(len(mounts) - 1, 0, -1))])
    options = "redirect_dir=on,metacopy=off,index=off,xino=on,volatile"
    linux.mount("overlay", "root", "overlay", MS_NODEV, f"lowerdir={lower},upperdir=0/upper,workdir=0/work,{options}")


def restack(user_namespace: int, init: int, first_id: int, layers: list[str], disk: str) -> None:
    """Lay another root over that of a container that has no process. The old one is then out of reach."""
    mounts = _take_layers(user_namespace, init, first_id, [disk, *layers])
    linux.mount("tmpfs", "root", "tmpfs", SAFE, "mode=755")
    os.chdir("root")
    os.mkdir("root")
    _stack("../top", mounts)
    for name in ("dev", "proc", "sys"):
        linux.mount(f"/{name}", f"root/{name}", flags=MS_BIND | MS_REC)
    linux.mount("root", "/", flags=MS_MOVE)


def mount_root(
    user_namespace: int,
    init: int,
    first_id: int,
    layers: list[str],
    disk: str,
    memory: int,
    cpus: int | None,
    wanted: list[str],
) -> list[str]:
    """Stack `layers` under `disk`, and lay the result over a blank's root. Returns the `wanted` paths that it has.

    Whoever enters the mount namespace lands on its topmost root, and `..` never leads below that. This is
    what `switch_root` relies on too; `pivot_root` would visit every process on the host.
    """
    _stack("top", _take_layers(user_namespace, init, first_id, [disk, *layers]))
    # The top layer makes these three real directories, whatever the image has under their names.
    linux.mount("/dev", "root/dev", flags=MS_BIND | MS_REC)
    linux.mount("/proc", "root/proc", flags=MS_MOVE)
    if cpus:
        write_file("online", f"0-{cpus - 1}\n")
        _bind_read_only("online", "/sys/devices/system/cpu/online")
    linux.mount("/sys", "root/sys", flags=MS_MOVE)
    # /dev/shm is a part of the stage's tmpfs: each file system costs a little in every memory cgroup on the host.
    linux.mount("", ".", flags=MS_REMOUNT | MS_NOSUID, options=f"size={memory}")
    os.chmod("dev/shm", 0o1777)
    linux.mount("dev/shm", "root/dev/shm", flags=MS_BIND)
    linux.mount("", "root/dev/shm", flags=MS_BIND | MS_REMOUNT | MS_NOSUID | MS_NODEV)
    os.chdir("root")
    linux.mount(".", "/", flags=MS_MOVE)
    os.chroot(".")
    return [path for path in wanted if os.path.exists(path)]
