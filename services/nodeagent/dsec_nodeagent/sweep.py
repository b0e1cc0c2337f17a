"""After a node's processes have ended, let go of what the kernel would keep: its disks and loop devices."""

import contextlib

from dsec_common import linux
from dsec_common.settings import Settings
from dsec_nodeagent.container.disks import unmount
from dsec_nodeagent.container.loops import remove_loop_devices


def main() -> None:
    node_dir = Settings().node_dir
    for keeper in node_dir.glob("keepers/*"):
        if keeper.is_mount():
            for disk in keeper.iterdir():
                with contextlib.suppress(OSError):  # the unmount below takes it too, only more slowly
                    if disk.is_mount():
                        unmount(disk)
            linux.umount(str(keeper), linux.MNT_DETACH)
    remove_loop_devices(node_dir)


if __name__ == "__main__":
    main()
