"""What the platform did wrong, or refused. What sandboxed code did is a `Result`, never one of these.

The class tells the caller what to do; the message names the step, the cause and the remedy.
"""

import errno


class Error(Exception):
    """The base of every error that dsec raises."""


class InfrastructureError(Error):
    """The platform failed. Retry the episode or mask it; never score it."""


class SandboxLost(InfrastructureError):
    """The platform lost the sandbox, with its processes and files."""


class Moving(InfrastructureError):
    """The sandbox is on its way to another node. Send the request again, as the SDK does."""


class NotFound(Error):
    """The sandbox, image, process or file does not exist, or has ended."""


class FileNotFound(NotFound, FileNotFoundError):
    """A path inside a sandbox does not exist."""


class InvalidRequest(Error):
    """The request cannot succeed as written."""


class Wrecked(InvalidRequest):
    """What the sandbox has done to itself makes this impossible. A grade turns it into the status `crashed`."""


class QuotaExceeded(Error):
    """The request would pass a limit. It may succeed once something is freed."""


class PermissionDenied(Error):
    """The credential, or the user inside the sandbox, may not do this."""


class FileDenied(PermissionDenied, PermissionError):
    """The kernel refused a file call. The credential is not at fault."""


class KeyInUse(Error):
    """The key belongs to a sandbox that has been used, or that was made with other arguments."""


class Superseded(Error):
    """A newer client has claimed this sandbox's key."""


class TrajectoryDiverged(Error):
    """A replayed call differs from the recorded one."""


def of_errno(number: int) -> type[Error]:
    """The class for a file call or a connection that the kernel refused."""
    if number in (errno.ENOENT, errno.ENOTDIR):
        return FileNotFound
    if number in (errno.EACCES, errno.EPERM, errno.EROFS):
        return FileDenied
    if number in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM):
        return QuotaExceeded
    return NotFound if number == errno.ECONNREFUSED else InvalidRequest


BY_KIND: dict[str, type[Error]] = {
    name: value for name, value in list(globals().items()) if isinstance(value, type) and issubclass(value, Error)
}
