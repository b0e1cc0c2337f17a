"""What a guest is made of, and QEMU's command line for that. Every file reaches QEMU as a descriptor.

Both kinds are the `pc` machine, because virtio-pmem needs PCI and memory devices, which `microvm` lacks.

A guest that runs an image has two parts of memory. It boots in the *base*, which a template's copies share
copy-on-write. The sandbox runs in the *rest*, DIMMs that are empty in the template. That is private memory, so
the balloon can hand its free pages back, which QEMU cannot do for a mapped file.
"""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dsec_common.virtualization import QEMU
from dsec_nodeagent.vm.link import PORT
from dsec_schemas.disks import Format
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.fields import GIB, MIB
from dsec_schemas.sandboxes import Limits

MAX_LAYERS, MAX_LAYER_BYTES, MAX_CPUS = 100, 250 * GIB, 128
QEMU_MEMORY = 384 * MIB
"""For QEMU itself, with the code that it translates."""

MAX_FILES = 120
"""The launcher passes on no more."""

_FIRST_LAYER_SLOT, _MAX_PARTS = 12, 16
_KERNEL_OPTIONS = (
    "quiet panic=-1 reboot=t no_timer_check tsc=reliable swiotlb=noforce page_reporting.page_reporting_order=6 "
    "transparent_hugepage=madvise cryptomgr.notests nowatchdog sysctl.kernel.panic_on_oops=1"
)
_EMULATED_CPU = "max,la57=off,erms=off,fsrm=off"
"""Emulation copies a byte at a time where a guest believes string instructions to be fast."""


@dataclass(frozen=True)
class Shape:
    """All that a template depends on."""

    display: bool
    cpus: int
    base: int
    rest: int
    kvm: bool

    @property
    def blocks(self) -> dict[str, int]:
        """The rest is in parts, so that forks can share those that are in use and keep the others private."""
        parts = min(self.rest // (128 * MIB), _MAX_PARTS)
        return {"base": self.base} | {f"rest{number}": self.rest // parts for number in range(parts)}

    @classmethod
    def for_image(cls, limits: Limits, layer_sizes: Sequence[int], *, display: bool, kvm: bool) -> "Shape":
        """Sizes come in few steps, so that few templates serve all. A cgroup in the guest applies the exact limit."""
        if len(layer_sizes) > MAX_LAYERS or sum(layer_sizes) > MAX_LAYER_BYTES:
            raise InvalidRequest(f"a VM takes at most {MAX_LAYERS} layers, of {MAX_LAYER_BYTES // GIB} GiB in all")
        # The guest's kernel spends 64 bytes on each page, a layer's too. The base has room for some of that.
        needed = limits.memory + max(0, sum(layer_sizes) // 64 - 48 * MIB)
        rest = 512 * MIB if needed <= 512 * MIB else math.ceil(needed / (2 * GIB)) * 2 * GIB
        return cls(display, _cpus(limits), 256 * MIB + rest // 32, rest, kvm)

    @classmethod
    def for_disk(cls, limits: Limits, *, kvm: bool) -> "Shape":
        return cls(True, _cpus(limits), math.ceil(limits.memory / MIB) * MIB, 0, kvm)


def _cpus(limits: Limits) -> int:
    return min(math.ceil(limits.cpu), MAX_CPUS)


class DiskFile(NamedTuple):
    fd: int
    format: Format
    size: int


@dataclass
class Files:
    """Descriptors of what a guest has plugged in."""

    payload: int
    disks: list[list[DiskFile]]
    """Each is a chain of files, of which it writes to the last."""
    layers: list[int] = field(default_factory=list)
    dax: bool = True
    image_depth: int = 0
    """How many files of its chain the image has, if that is a user's disk."""
    mergeable: bool = False

    @property
    def own_disk(self) -> bool:
        return self.image_depth > 0


class Boot(NamedTuple):
    kernel: int
    initrd: int


def layer_slot(index: int) -> str:
    return f"{_FIRST_LAYER_SLOT + index // 8:02x}.{index % 8}"


class CommandLine:
    """The process gets `fds` as its descriptors 3, 4 and so on."""

    def __init__(self, shape: Shape, monitor: int, port: int) -> None:
        self._shape = shape
        self.fds: list[int] = []
        self.argv = [f"/usr/bin/{QEMU}", "-nodefaults", "-no-user-config", "-S", "-L", "/firmware", "-display", "none"]
        self._add("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny")
        self._add("-machine", "pc,memory-backend=base,vmport=off,smm=off,dump-guest-core=off", "-smp", shape.cpus)
        self._add("-accel", "kvm" if shape.kvm else "tcg,tb-size=128", "-cpu", "host" if shape.kvm else _EMULATED_CPU)
        self._add("-chardev", f"socket,id=qmp,fd={self._number(monitor)}", "-mon", "qmp,mode=control")
        self._add("-serial", "stdio", "-chardev", f"socket,id=port,fd={self._number(port)}")
        self._device("virtio-serial-pci,addr=3,max_ports=2")
        self._device(f"virtserialport,id=agent,chardev=port,name={PORT}")
        self._device("virtio-balloon-pci,addr=4,free-page-reporting=on")
        if shape.display:
            self._device("VGA,addr=2")
            self._device("piix3-usb-uhci,addr=7")
            self._device("usb-tablet")
            self._device("virtio-tablet-pci,addr=8")

    def _add(self, *words: object) -> None:
        self.argv += map(str, words)

    def _device(self, text: str) -> None:
        self._add("-device", text)

    def _number(self, fd: int) -> int:
        if len(self.fds) >= MAX_FILES:
            raise InvalidRequest("the VM has too many layers and generations of forks to plug in")
        self.fds.append(fd)
        return len(self.fds) + 2

    def path(self, fd: int) -> str:
        return f"/proc/self/fd/{self._number(fd)}"

    def memory(self, files: Mapping[str, int]) -> None:
        """A block that has a file starts as a copy of that."""
        for name, size in self._shape.blocks.items():
            kind = f"file,mem-path={self.path(files[name])},share=off" if name in files else "ram"
            self._add("-object", f"memory-backend-{kind},id={name},size={size}")

    def _merging(self, files: Files) -> None:
        """QEMU's default lets the host merge any guests' pages, which tells one what another holds."""
        self._add("-machine", f"mem-merge={'on' if files.mergeable else 'off'}")

    def for_image(self, files: Files, boot: Boot | None) -> None:
        """A saved guest finds the layers, which its template did not have, by scanning the bus again."""
        shape = self._shape
        self._merging(files)
        self._add("-no-reboot", "-m", f"{shape.base}B,slots={_MAX_PARTS},maxmem={shape.base + shape.rest + 256 * GIB}B")
        for name in list(shape.blocks)[1:]:
            self._device(f"pc-dimm,memdev={name}")
        self._pmem("payload", files.payload, "addr=5")
        for index, chain in enumerate(files.disks):
            self._disk(f"disk{index}", chain, f"addr=6.{index},multifunction=on", writable=True)
        for index, fd in enumerate(files.layers):
            place = f"addr={layer_slot(index)},multifunction=on"
            if files.dax:
                self._pmem(f"layer{index}", fd, place)
            else:
                self._disk(f"layer{index}", [DiskFile(fd, "raw", 0)], place, writable=False)
        if boot:
            options = _KERNEL_OPTIONS + " console=tty0" * shape.display + " mitigations=off" * (not shape.kvm)
            options += " console=ttyS0"
            self._add("-kernel", self.path(boot.kernel), "-initrd", self.path(boot.initrd), "-append", options)
        else:  # the ROM that -kernel adds is part of the saved state; the kernel itself would only take memory
            self._add("-option-rom", "linuxboot_dma.bin")

    def for_disk(self, files: Files) -> None:
        self._merging(files)
        self._add("-m", f"{self._shape.base}B")
        self._disk("disk", files.disks[0], "addr=5,bootindex=1", writable=True)
        self._disk("payload", [DiskFile(files.payload, "raw", 0)], "addr=6,serial=dsec-agent", writable=False)
        self._device("virtio-rng-pci,addr=9")
        self._device("pvpanic")
        self._add("-action", "panic=pause")

    def _pmem(self, name: str, fd: int, place: str) -> None:
        """Shared, so that saving the guest leaves it out."""
        backend = f"memory-backend-file,id={name},mem-path={self.path(fd)},size={os.fstat(fd).st_size},align=2M"
        self._add("-object", f"{backend},share=on,readonly=on")
        self._device(f"virtio-pmem-pci,memdev={name},{place}")

    def _disk(self, name: str, chain: Sequence[DiskFile], place: str, *, writable: bool) -> None:
        """Each file's format and backing are stated, so QEMU never guesses one or opens a file that a disk names."""
        below = None
        for depth, file in enumerate(chain, 1):
            node = name if depth == len(chain) else f"{name}-{depth}"
            read_only = not writable or depth < len(chain)
            options = {"read-only": read_only, "cache": {"no-flush": True}, "discard": "unmap"}
            host_file = {"driver": "file", "filename": self.path(file.fd), "locking": "off", **options}
            block = {"driver": file.format, "node-name": node, "file": host_file, **options}
            self._add("-blockdev", json.dumps(block | ({"backing": below} if file.format == "qcow2" else {})))
            below = node
        self._device(f"virtio-blk-pci,drive={name},{place},werror=report,rerror=report")
