import pytest

from dsec_imagefs import stacking
from dsec_schemas.errors import InvalidRequest
from tests.imagefs.archives import Built, directory, entry, symlink, tar

BASE = [
    directory("tmp", 0o1777),
    directory("home", 0o711),
    directory("home/u", 0o700, uid=1000),
    entry("usr/bin/sh"),
    symlink("bin", "usr/bin"),
]


def repair(*parts):
    """Each part is a list of layers, and each layer a list of entries."""
    stack = [
        stacking.Placed(stacking.Outline(Built(tar(*layer)).metadata), number, f"part{number}")
        for number, part in enumerate(parts)
        for layer in part
    ]
    found, pending = {}, [("", stacking.repair(stack))]
    while pending and pending[-1][1]:
        path, inode = pending.pop()
        found[path] = inode.mode & 0o7777, inode.uid
        pending += [(f"{path}/{name.decode()}", child) for name, child in inode.children.items()]
    return {path: value for path, value in found.items() if path}


def test_a_mere_parent_keeps_the_attributes_from_below():
    assert repair([BASE], [[entry("tmp/x/f")]]) == {"/tmp": (0o1777, 0)}
    assert repair([BASE], [[entry("home/u/a")]], [[entry("home/u/b")]]) == {
        "/home": (0o711, 0),
        "/home/u": (0o700, 1000),
    }


def test_most_stacks_need_no_repair():
    assert repair([BASE], [[entry("repo/f"), entry("usr/bin/tool")]]) == {}
    assert repair([BASE], [[directory("tmp", 0o700)]]) == {}
    assert repair([BASE, [entry(".wh.tmp")]], [[entry("tmp/x")]]) == {}
    assert repair([BASE], [[entry("tmp/x")]], [[entry(".wh.tmp")]]) == {}


def test_a_directory_and_a_link_from_different_images_clash():
    with pytest.raises(InvalidRequest, match="part1 has a directory /bin where part0 has a link to usr/bin"):
        repair([BASE], [[entry("bin/tool")]])
    with pytest.raises(InvalidRequest, match="part0 has a directory /bin where part1 has a link"):
        repair([[entry("bin/busybox")]], [BASE])


def test_a_link_may_be_replaced_on_purpose():
    assert repair([BASE, [entry("bin/sh")]], [[entry("bin/tool")]]) == {}
    assert repair([BASE], [[entry(".wh.bin"), entry("bin/tool")]]) == {}
