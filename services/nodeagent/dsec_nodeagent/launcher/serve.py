"""The launcher's loop: one request at a time from the keeper, on descriptor 0."""

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import marshal
import os
import resource
import struct

from dsec_common import linux
from dsec_nodeagent.fncall import roots
from dsec_nodeagent.launcher import build, enter, kernel, protect

MAX_MESSAGE = 1 << 17


def main(confine: type[enter.Confinement] = enter.Confinement) -> None:
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
        _signal.signal(number, _signal.SIG_DFL)  # an ignored signal would stay ignored in every sandbox
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    os.umask(0o022)
    # One byte is too small for a core file, and tells the kernel not to start the host's crash handler.
    resource.setrlimit(resource.RLIMIT_CORE, (min(1, resource.getrlimit(resource.RLIMIT_CORE)[1] % 2**64),) * 2)
    keeper = _socket.socket(fileno=0)
    home = os.pidfd_open(os.getppid())
    scratch, init, filters = marshal.loads(keeper.recv(MAX_MESSAGE))
    if filters:
        confinement = confine(*filters)
    else:
        template = build.template(scratch, init)
        build.go_home(home)
    first_free = (home if filters else template) + 1
    gc.disable()  # it would dirty shared pages in a child; nothing here makes cycles

    while True:
        message, fds = kernel.receive(keeper, MAX_MESSAGE)
        if not message:
            return
        verb, arguments = marshal.loads(message)
        attached = []
        result: object
        try:
            if verb == "start":
                result = enter.start(confinement, arguments[0], arguments[1], arguments[2], fds)
            elif verb == "blank":
                result, user_namespace = build.blank(template, *arguments)
                attached = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", user_namespace))]
            elif verb == "restack":
                build.restack(fds[0], *arguments)
                result = None
            elif verb == "protect":
                result = protect.protect(*arguments)
            elif verb == "renew_root":
                roots.renew(*arguments)
                result = None
            else:
                result = build.mount_root(fds[0], *arguments)
            keeper.sendmsg([marshal.dumps((None, result))], attached)
        except OSError as error:
            keeper.send(marshal.dumps((str(error), None)))
        kernel.close_from(first_free)
        if verb == "start":
            linux.setns(home, linux.CLONE_NEWPID)
        else:
            build.go_home(home)
