from dsec_nodeagent.capacity import largest
from dsec_schemas import wire
from dsec_schemas.sandboxes import Limits


def test_a_large_host_reports_limits_that_others_can_read():
    """systemd sets `pid_max` to 4,194,304, and disks pass a terabyte."""
    limits = largest(cpu=192, memory=2 << 40, disk=30 << 40, pids=2097152)
    assert wire.decode(Limits, wire.encode(limits)) == Limits(cpu=192, memory=2 << 40, disk=1 << 40, pids=65536)
