"""Starting a Python service as a fork of the supervisor, so that all of them import and hold their libraries once."""

import gc
import importlib
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import NoReturn

from dsec_common import linux
from dsec_schemas.importing import without_aiohttp

SHARED = ("dsec_common.broker", "dsec_common.standby", "dsec_common.event_log", "dsec_schemas.state")
_PR_SET_NAME = 15
_READY_FD = 3


def preload() -> None:
    """The caller must have no thread, now or later."""
    with without_aiohttp():
        for module in SHARED:
            importlib.import_module(module)
    gc.collect()
    gc.freeze()  # a child's collections would write to every shared page


def start(module: str, env: Mapping[str, str], log: int, ready: int, enter: Callable[[], object]) -> int:
    """Run `module` as a program, after `enter`, with only its log and its ready pipe open. Returns its pid."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # until it has its own handlers
    try:
        if not (pid := os.fork()):
            _run(module, env, log, ready, enter)
        return pid
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _run(module: str, env: Mapping[str, str], log: int, ready: int, enter: Callable[[], object]) -> NoReturn:
    """Never unwinds, for the frames below are the supervisor's and would tear the cluster down."""
    try:
        for source, number in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2), (ready, _READY_FD)):
            os.dup2(source, number)
        signal.set_wakeup_fd(-1)
        os.closerange(_READY_FD + 1, 2**31 - 1)
        os.setsid()
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        linux.check(linux.libc.prctl(_PR_SET_NAME, module.encode(), 0, 0, 0), "name the process")
        os.environ.clear()
        os.environ.update(env, DSEC_READY_FD=str(_READY_FD))
        enter()
        sys.argv = [module]
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
