"""The system calls that sandboxed code may make. Any other fails as if the kernel lacked it."""

import errno
import os
import socket
from collections.abc import Iterable, Iterator
from typing import Any

import pyseccomp

from dsec_common import linux

ALLOWED = {
    "files": """
        access chdir chmod chown chroot close close_range copy_file_range creat dup dup2 dup3 faccessat faccessat2
        fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl fdatasync fgetxattr flistxattr
        flock fremovexattr fsetxattr fstat fstatfs fsync ftruncate futimesat getcwd getdents getdents64 getxattr
        inotify_add_watch inotify_init inotify_init1 inotify_rm_watch ioctl lchown lgetxattr link linkat listxattr
        llistxattr lremovexattr lseek lsetxattr lstat mkdir mkdirat mknod mknodat newfstatat open openat openat2
        pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read readahead readlink readlinkat readv
        removexattr rename renameat renameat2 rmdir setxattr stat statfs statx symlink symlinkat
        sync_file_range syncfs truncate umask unlink unlinkat utime utimensat utimes write writev
        io_cancel io_destroy io_getevents io_pgetevents io_setup io_submit""",
    "memory": """
        brk get_mempolicy madvise map_shadow_stack mbind membarrier memfd_create mincore mlock mlock2 mlockall mmap
        mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect set_mempolicy""",
    "processes": """
        arch_prctl capget capset execve execveat exit exit_group fork get_robust_list getcpu getegid geteuid getgid
        getgroups getpgid getpgrp getpid getppid getpriority getrandom getresgid getresuid getrlimit getrusage getsid
        gettid getuid ioprio_get ioprio_set landlock_add_rule landlock_create_ruleset landlock_restrict_self
        pidfd_open prctl prlimit64 process_vm_readv process_vm_writev ptrace rseq sched_get_priority_max
        sched_get_priority_min sched_getaffinity sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval
        sched_setaffinity sched_setattr sched_setparam sched_setscheduler sched_yield seccomp set_robust_list
        set_tid_address setfsgid setfsuid setgid setgroups setpgid setpriority setregid setresgid setresuid setreuid
        setrlimit setsid setuid sysinfo times uname vfork wait4 waitid""",
    "signals and time": """
        alarm clock_getres clock_gettime clock_nanosleep getitimer gettimeofday kill nanosleep pause
        pidfd_send_signal restart_syscall rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn
        rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo setitimer sigaltstack signalfd signalfd4 tgkill time
        timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create timerfd_gettime
        timerfd_settime tkill""",
    "waiting": """
        epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 futex futex_waitv
        poll ppoll pselect6 select""",
    "sockets": """
        accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg sendmmsg
        sendmsg sendto setsockopt shutdown""",
    "ipc": """
        mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv msgsnd semctl
        semget semop semtimedop shmat shmctl shmdt shmget""",
}
LAUNCHER_ONLY = "mount mount_setattr move_mount open_tree setns unshare"
FORBIDDEN = "umount2 pivot_root sethostname setdomainname reboot swapon settimeofday clock_settime"
"""Programs expect "not permitted" from these."""

FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)
NETLINK_ROUTE = 0
PERSONALITIES = (0, 0x8, 0x20000, 0x40000, 0xFFFFFFFF)
"""Plain, 32-bit names, an old version number, no address randomisation (debuggers), and the query."""
NAMESPACES = (
    *(linux.CLONE_NEWNS, linux.CLONE_NEWCGROUP, linux.CLONE_NEWUTS, linux.CLONE_NEWIPC),
    *(linux.CLONE_NEWUSER, linux.CLONE_NEWPID, linux.CLONE_NEWNET),
)
_OPTIMIZE, _AS_TREE = 8, 2

Rule = tuple[Any, ...]
"""An action, the names of calls, and conditions on their arguments."""


def export(default: int, rules: Iterable[Rule]) -> bytes:
    compiled = pyseccomp.SyscallFilter(default)
    compiled.set_attr(_OPTIMIZE, _AS_TREE)
    for action, names, *conditions in rules:
        for name in names.split():
            if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) >= 0:  # each architecture lacks a few
                compiled.add_rule(action, name, *conditions)
    with open(os.memfd_create("seccomp"), "w+b") as program:
        compiled.export_bpf(program)
        program.seek(0)
        return program.read()


def _allowlist() -> Iterator[Rule]:
    allow, deny, argument = pyseccomp.ALLOW, pyseccomp.ERRNO(errno.EPERM), pyseccomp.Arg
    yield allow, " ".join([*ALLOWED.values(), LAUNCHER_ONLY, "clone3"])
    yield deny, FORBIDDEN
    yield pyseccomp.ERRNO(0), "sync"  # it would flush every other sandbox's disk too
    # These hold a pipe's lock while they wait for a socket or a terminal, which would block the keeper at its
    # other end. Callers take this error as "copy it yourself". With an offset, the source is a file.
    yield pyseccomp.ERRNO(errno.EINVAL), "splice tee"
    yield pyseccomp.ERRNO(errno.EINVAL), "sendfile", argument(2, pyseccomp.EQ, 0)
    yield allow, "sendfile", argument(2, pyseccomp.NE, 0)
    yield allow, "clone", argument(0, pyseccomp.MASKED_EQ, sum(NAMESPACES), 0)
    for flag in NAMESPACES:
        yield deny, "clone", argument(0, pyseccomp.MASKED_EQ, flag, flag)
    for family in FAMILIES:
        yield allow, "socket", argument(0, pyseccomp.EQ, family)
    yield allow, "socketpair", argument(0, pyseccomp.EQ, socket.AF_UNIX)
    netlink = argument(0, pyseccomp.EQ, socket.AF_NETLINK)
    yield allow, "socket", netlink, argument(2, pyseccomp.EQ, NETLINK_ROUTE)
    # To su, sudo and useradd, this error means a kernel without audit, which they accept.
    yield pyseccomp.ERRNO(errno.EPROTONOSUPPORT), "socket", netlink, argument(2, pyseccomp.GT, NETLINK_ROUTE)
    for personality in PERSONALITIES:
        yield allow, "personality", argument(0, pyseccomp.EQ, personality)


def compile_filters() -> tuple[bytes, bytes]:
    """Two BPF programs, both of which bind sandboxed code.

    Loading the long allowlist takes a quarter of a millisecond, so the launcher loads it once, with the few
    calls that it needs itself, and its children inherit it. Each child then loads the short one, which takes
    those calls away. `clone3` is among them because its flags cannot be inspected; libc falls back to `clone`.
    """
    taken_away = [(pyseccomp.ERRNO(errno.EPERM), LAUNCHER_ONLY), (pyseccomp.ERRNO(errno.ENOSYS), "clone3")]
    return export(pyseccomp.ERRNO(errno.ENOSYS), _allowlist()), export(pyseccomp.ALLOW, taken_away)
