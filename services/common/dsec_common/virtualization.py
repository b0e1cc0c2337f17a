"""How this host runs VMs. The node agent acts on it, and `dsec status` shows it."""

import os
import shutil
from pathlib import Path
from typing import Literal

QEMU = "qemu-system-x86_64"
PROGRAMS = {QEMU: "qemu-system-x86", "qemu-img": "qemu-utils", "busybox": "busybox-static"}
"""Each with its Debian package."""
SEARCH_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
KVM = "/dev/kvm"

Accelerator = Literal["kvm", "emulation"]


def accelerator() -> Accelerator | None:
    """None if it cannot run any. The device alone proves nothing: some hosts have it without the CPU's support."""
    if os.uname().machine != "x86_64" or not all(shutil.which(name, path=SEARCH_PATH) for name in PROGRAMS):
        return None
    supported = not {"vmx", "svm"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return "kvm" if supported and os.path.exists(KVM) else "emulation"
