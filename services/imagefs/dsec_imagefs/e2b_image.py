"""The built-in image `e2b-base`: `python`, and on top the account `user` that programs for E2B count on."""

import io
import tarfile

from dsec_imagefs import python_image

NAME = "e2b-base:latest"
CONFIG = python_image.CONFIG.model_copy(update={"user": "user"})

_ID = 1000
_ACCOUNT = {
    "etc/passwd": f"user:x:{_ID}:{_ID}::/home/user:/bin/bash\n",
    "etc/shadow": "user:*:1:0:99999:7:::\n",
    "etc/group": f"user:x:{_ID}:\n",
}


def layer() -> bytes:
    """As a tar. Blocks."""
    packed = io.BytesIO()
    with tarfile.open(python_image.tar()) as below, tarfile.open(fileobj=packed, mode="w") as above:

        def add(member: tarfile.TarInfo, data: bytes) -> None:
            member.size = len(data)
            above.addfile(member, io.BytesIO(data))

        def content(member: tarfile.TarInfo) -> bytes:
            file = below.extractfile(member)
            return file.read() if file else b""

        for member in below:
            path = member.name.removeprefix("./")
            if path in _ACCOUNT:
                add(member, content(member) + _ACCOUNT[path].encode())
            elif path == "etc/sudoers":
                add(member, content(member) + b"user ALL=(ALL:ALL) NOPASSWD: ALL\n")
            elif path == "etc/profile":  # each of E2B's commands reads it, and bash need start no program for this
                add(member, content(member).replace(b'"$(id -u)"', b'"${EUID:-$(id -u)}"'))
            elif f"{path}/".startswith("etc/skel/"):
                own = tarfile.TarInfo(path.replace("etc/skel", "home/user"))
                own.type, own.mode, own.mtime, own.uid, own.gid = member.type, member.mode, member.mtime, _ID, _ID
                add(own, content(member))
    return packed.getvalue()
