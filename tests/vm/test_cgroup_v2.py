"""The container's guards and limits on Debian's kernel with cgroup v2 alone, whatever this host has.

A microVM's guest is such a system, and its sandbox is made there by the container backend's own code. The
memory, process and disk limits are in the microVM's share of the contract suite.
"""

import pytest

from tests.container import test_isolation as isolation


@pytest.fixture(scope="module")
def sb(client):
    with client.create("python", backend="microvm", cpu=0.5) as sandbox:
        yield sandbox


def test_the_guest_has_only_the_unified_hierarchy(sb):
    assert sb.run("cat /proc/self/cgroup").stdout == "0::/\n"


def test_the_guards(sb, cluster):
    isolation.test_nothing_of_the_platform_is_inside(sb, cluster)
    isolation.test_few_capabilities_and_a_filter(sb)
    isolation.test_the_root_has_no_parent(sb)
    for command in ("unshare -U true", "mknod /disk b 7 0", "kill -0 1", "ls /proc/1/root/", "dmesg", "touch /sys/x"):
        isolation.test_refused(sb, command)


def test_the_cpu_limit(sb):
    real, user, system = sb.run("TIMEFORMAT='%R %U %S'; time { while ((SECONDS < 3)); do :; done; }").stderr.split()
    assert float(user) + float(system) < 0.65 * float(real)
