"""The warm interpreter. The image's Python runs this text, after that of `dsec_schemas.call_values`.

It has only a container's rights, and needs only Python 3.7 and its library. It forks a child when the keeper
asks on descriptor 3, before there is a call for it. Only that child reads the call, so no call's data is ever
in the heap that the next one inherits. On descriptor 3 it sends:

    ready        from the interpreter, once it has imported; from each child, once it is confined
    exit <n>     the child's wait status

A child cannot touch the interpreter, which runs under another user id: the child has none of the
capabilities that reach across ids, and can gain none.
"""

from __future__ import annotations

import _socket
import _thread
import atexit
import builtins
import contextlib
import ctypes
import gc
import importlib
import io
import linecache
import marshal
import os
import struct
import sys
import traceback
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from dsec_schemas.call_values import dump_value, load_value

COMMON = "array bisect collections copy datetime decimal fractions functools heapq itertools json math operator random"
COMMON += " re string time typing"
CONTROL, FILENAME = 3, "main.py"
CALL_CAPABILITIES = 1 << 0 | 1 << 1 | 1 << 3 | 1 << 4  # CHOWN, DAC_OVERRIDE, FOWNER, FSETID
OWN_CAPABILITIES = CALL_CAPABILITIES | 1 << 7 | 1 << 18  # SETUID, SYS_CHROOT
PR_SET_DUMPABLE, PR_SET_KEEPCAPS, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 4, 8, 22, 38
BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)

finalized: dict[int, Any] = {}
"""Held until the process ends, so that none is finalized again."""

libc = ctypes.CDLL(None, use_errno=True)
libc_prctl, libc_capset, libc_fflush = libc.prctl, libc.capset, libc.fflush
libc_prctl.argtypes = [ctypes.c_int] + [ctypes.c_void_p] * 4


def check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def prctl(option: int, first: int, second: bytes | None = None) -> None:
    check(libc_prctl(option, first, second, None, None))


def set_capabilities(mask: int) -> None:
    check(libc_capset(struct.pack("Ii", 0x20080522, 0), struct.pack("6I", mask, mask, 0, 0, 0, 0)))


def serve() -> None:
    uid, directory, max_value, bpf, *preload = sys.argv[1:]
    program = ctypes.create_string_buffer(bytes.fromhex(bpf))
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    prctl(PR_SET_SECCOMP, 2, struct.pack("HP", len(bpf) // 16, ctypes.addressof(program)))
    sys.argv[:] = [FILENAME]
    for name in [*COMMON.split(), *preload]:
        importlib.import_module(name)
    sys.path[:] = [directory, *filter(None, sys.path)]
    prctl(PR_SET_KEEPCAPS, 1)
    os.setresuid(int(uid), int(uid), int(uid))
    prctl(PR_SET_KEEPCAPS, 0)
    set_capabilities(OWN_CAPABILITIES)
    prctl(PR_SET_DUMPABLE, 0)
    keeper, sealed, limit = _socket.socket(fileno=CONTROL), os.stat("/").st_dev, int(max_value)
    exec(compile("import json\ndef f(x): return [x]\nf(1)", FILENAME, "exec"), {})  # the compiler's first use
    flush(sys.stdout, sys.stderr)
    gc.collect()
    gc.freeze()  # a child's collector would copy every page that it looked at
    keeper.send(b"ready")
    while True:
        message, ancillary, _, _ = keeper.recvmsg(16, 64, _socket.MSG_CMSG_CLOEXEC)
        if not message:
            return
        fds = struct.unpack("5i", ancillary[0][2])
        pid = os.fork()
        if not pid:
            try:
                request, answer = confine(fds, directory, sealed)
                keeper.send(b"ready")
                keeper.close()
                os._exit(carry_out(request, answer, limit))
            finally:
                os._exit(1)
        for fd in fds:
            os.close(fd)
        keeper.send(b"exit %d" % reap(pid))


def reap(pid: int) -> int:
    while True:
        status = os.waitpid(pid, 0)[1]
        if not os.WIFSTOPPED(status):  # a child can make us its tracer
            return status


def confine(fds: tuple[int, ...], directory: str, sealed: int) -> tuple[int, int]:
    os.setsid()
    os.chroot("/..")  # onto the root that lies over ours
    if os.stat("/").st_dev == sealed:
        raise OSError("the call has no root of its own")
    os.chdir(directory)
    os.setresuid(0, 0, 0)
    set_capabilities(CALL_CAPABILITIES)
    prctl(PR_SET_DUMPABLE, 1)
    for number in range(3):
        os.dup2(fds[number], number)
    request, answer = fds[3:]
    os.closerange(CONTROL + 1, request)  # what a module left open would be shared with later calls
    os.closerange(request + 1, answer)
    os.closerange(answer + 1, max(answer + 1, 1024))
    for name in ("numpy.random", "torch", "sympy.core.random"):  # `random` sees to itself
        if name in sys.modules:
            sys.modules[name].seed()
    return request, answer


def carry_out(request: int, answer: int, max_value: int) -> int:
    """Run a call as `python main.py` would, and return its exit code."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    namespace, pid, status = main.__dict__, os.getpid(), 0
    namespace.update(__builtins__=builtins, __annotations__={})
    with open(request, "rb", buffering=0) as pipe:
        token, source, function, arguments = marshal.loads(pipe.readall())
    try:
        code = source.decode()
        linecache.cache[FILENAME] = (len(code), None, [line + "\n" for line in code.split("\n")], FILENAME)
        exec(compile(code, FILENAME, "exec", dont_inherit=True), namespace)
        value = b""
        if function:
            args, kwargs = load_value(arguments)
            value = dump_value(eval(function, namespace)(*args, **kwargs))
            if len(value) > max_value:
                raise ValueError(f"the value takes {len(value):,} bytes; the limit is {max_value:,}")
        if os.getpid() == pid:
            with contextlib.suppress(OSError):  # the code has closed the descriptor
                os.pwrite(answer, token + value, 0)
    except SystemExit as leaving:
        status = exit_code(leaving.code)
    except BaseException as error:
        status = 1
        show(error)
    return status if finish(namespace) else 120


def exit_code(code: object) -> int:
    if code is None or isinstance(code, int):
        return (code or 0) & 0xFF
    print(code, file=sys.stderr)
    return 1


def show(error: BaseException) -> None:
    error.__traceback__ = frames = error.__traceback__ and error.__traceback__.tb_next
    with contextlib.suppress(Exception):
        hook = traceback.print_exception if sys.excepthook is sys.__excepthook__ else sys.excepthook
        hook(type(error), error, frames)


def finish(namespace: dict[str, Any]) -> bool:
    """What a program can observe of the interpreter's shutdown. The rest would touch every page of the heap.

    Nothing is freed. The objects that the call made are finalized where they are, so each still finds the names
    that it needs. Python's own files are only flushed, since the others may write to them.
    """
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    flushed = flush(getattr(sys, "stdout", None), getattr(sys, "stderr", None))
    flush(sys.__stdout__, sys.__stderr__)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    made = gc.get_objects() + list(namespace.values())  # the first leaves out what is frozen
    kinds = {id(kind): kind for kind in map(type, made)}  # a metaclass may refuse `hash` and `hasattr`
    wanted = {key for key, kind in kinds.items() if any("__del__" in vars(base) for base in kind.__mro__)}
    finalized.update((id(item), item) for item in made if id(type(item)) in wanted)
    files = [item for item in finalized.values() if type(item) in BUFFERED and writes(item)]
    flush(*files)
    daemons = _thread._count()  # a daemon thread still needs its objects
    for item in finalized.values():
        if type(item).__module__ != "_io" and (not daemons or isinstance(item, io.IOBase)):
            with contextlib.suppress(BaseException):
                item.__del__()
    flush(*files, sys.stdout, sys.stderr)
    return flushed


def writes(file: io.IOBase) -> bool:
    """To flush a reader would wait for a thread that is reading it."""
    with contextlib.suppress(Exception):
        return file.writable()
    return False


def flush(*streams: Any) -> bool:
    flushed = True
    for stream in streams:
        try:
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
        except Exception:
            flushed = False
    libc_fflush(None)
    return flushed


if __name__ == "__main__":
    serve()
