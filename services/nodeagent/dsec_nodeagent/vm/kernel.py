"""Debian's cloud kernel, unpacked and never installed, and the initramfs that takes it to the payload."""

import functools
import lzma
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from dsec_common.virtualization import SEARCH_PATH
from dsec_nodeagent.vm import cache
from dsec_schemas.errors import InfrastructureError

PACKAGE = "linux-image-cloud-amd64"
MODULES = (
    *("virtio_pci", "virtio_blk", "virtio_console", "virtio_balloon", "virtio_pmem", "nd_pmem"),
    *("crc32c_generic", "erofs", "overlay", "tun"),
)

_INIT = """#!/busybox sh
set -e
/busybox mount -t devtmpfs dev /dev
for module in /modules/*; do /busybox insmod $module; done
until [ -e /dev/pmem0 ]; do /busybox usleep 5000; done
/busybox mount -t ext4 -o ro,dax /dev/pmem0 /root
exec /busybox switch_root /root /init
"""


def fetch(package: Path | None) -> Path:
    """A directory with `vmlinuz` and `modules.tar`. Blocks."""
    inputs = (PACKAGE, package and (package, package.stat().st_mtime_ns))
    return cache.entry("kernel", inputs, functools.partial(_unpack, package))


def _unpack(package: Path | None, target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=target) as name:
        root = (scratch := Path(name)) / "root"
        if package := package or _download(scratch):
            cache.run("dpkg-deb", "--extract", package, root)
        else:  # the host is not Debian, and mmdebstrap knows where Debian is
            cache.run("mmdebstrap", "--variant=extract", f"--include={PACKAGE}", "bookworm", root)
        if not (images := list(root.glob("boot/vmlinuz-*"))):
            raise InfrastructureError(f"{package} holds no kernel; DSEC_VM_KERNEL names a linux-image-*-cloud .deb")
        shutil.copy(images[0], target / "vmlinuz")
        modules = next(root.glob("**/lib/modules/*/kernel"))
        cache.run("tar", "-C", modules, "-cf", target / "modules.tar", ".")


def _download(scratch: Path) -> Path | None:
    """By the host's apt, with package lists of our own: the host's may be missing or name a withdrawn version."""
    if not re.search(r"^ID=debian$", Path("/etc/os-release").read_text(), re.MULTILINE):
        return None
    (scratch / "lists/partial").mkdir(parents=True)
    options = [f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}", "-oAPT::Sandbox::User=root"]
    cache.run("apt-get", *options, "-oAcquire::Retries=3", "-oAcquire::Languages=none", "update")
    if not (name := re.search(rb"Depends: (linux-image-\S+)", cache.run("apt-cache", *options, "depends", PACKAGE))):
        raise InfrastructureError(f"apt does not know {PACKAGE}; set DSEC_VM_KERNEL to a .deb of that kernel")
    cache.run("apt-get", *options, "download", name[1].decode(), cwd=scratch)
    return next(scratch.glob("*.deb"))


def busybox() -> str:
    path = shutil.which("busybox", path=SEARCH_PATH)
    if not path or b"/ld-linux" in Path(path).read_bytes()[:4096]:
        raise InfrastructureError("VMs need a static busybox: apt install busybox-static")
    return path


def initramfs(kernel: Path, init: str = _INIT, modules: Iterable[str] = MODULES) -> bytes:
    """`init` finds the modules in /modules, named in the order in which they load."""
    with tempfile.TemporaryDirectory() as all_modules, tempfile.TemporaryDirectory() as name:
        cache.run("tar", "-C", all_modules, "-xf", kernel / "modules.tar")
        files = {path.name.partition(".")[0].replace("-", "_"): path for path in Path(all_modules).rglob("*.ko*")}
        ordered: dict[str, bytes] = {}

        def add(module: str) -> None:
            if module not in ordered and (path := files.get(module)):  # one that has no file is built in
                code = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
                for needed in re.findall(rb"\0depends=([^\0]+)", code):
                    for other in needed.decode().replace("-", "_").split(","):
                        add(other)
                ordered[module] = code

        for module in modules:
            add(module)
        root = Path(name)
        for part in ("dev", "root", "modules"):
            (root / part).mkdir()
        for number, (module, code) in enumerate(ordered.items()):
            (root / f"modules/{number:02}-{module}.ko").write_bytes(code)
        shutil.copy(busybox(), root / "busybox")
        (root / "init").write_text(init)
        (root / "init").chmod(0o755)
        names = "\n".join(sorted(str(path.relative_to(root)) for path in root.rglob("*")))
        return cache.run("busybox", "cpio", "-o", "-H", "newc", cwd=root, stdin=names.encode())
