"""Process numbers, lifetimes, descriptions of files, and watches."""

import random
import stat

import pytest

import dsec
from tests.waiting import eventually


def test_a_spawned_command_has_its_own_pid_and_is_found_by_it(sb, client):
    process = sb.spawn("echo $$; read line; echo $line")
    assert int(next(process.stream()).data) == process.pid
    (found,) = client.attach(sb.id).processes()
    assert (found.id, found.pid, found.command.command) == (process.id, process.pid, process.command.command)
    found.write("more\n")
    assert b"".join(chunk.data for chunk in found.stream()).endswith(b"more\n")
    assert (found.status, sb.processes()) == ("exited", [])


def test_a_lifetime_ends_a_busy_sandbox(sb, client):
    assert sb.lifetime().left is None
    assert 59 < sb.lifetime(60).left <= 60
    process = sb.spawn("sleep 60")
    sb.lifetime(0.05)
    with pytest.raises(dsec.NotFound, match="lifetime"):
        process.wait()


def test_a_lifetime_replaces_the_idle_timeout_and_may_pause(create):
    sb = create(idle_timeout=5)
    sb.lifetime(0.05, then="pause")
    eventually(lambda: sb.lifetime().paused)
    assert sb.lifetime(600).then == "pause"
    assert sb.run("true").ok
    assert not (life := sb.lifetime()).paused and life.left > 500


def test_a_tilde_is_the_users_home(sb):
    sb.run("adduser --disabled-password --gecos '' ada")
    sb.files.write("~/a", "x", user="ada")
    sb.files.rename("~/a", "~/b", user="ada")
    assert sb.run("pwd; ls", cwd="~", user="ada").stdout == "/home/ada\nb\n"
    assert sb.files.describe("~").path == "/root"


def test_descriptions(sb):
    sb.run("mkdir -p /t/d/e; echo abc > /t/d/f; ln -s d/f /t/link; ln -s d /t/to-d; ln -s gone /t/z; chown 77 /t/d/f")
    sb.files.set_attributes("/t/d/f", {"a": "b c", "gone": None})
    file, link, broken = (sb.files.describe(f"/t/{name}") for name in ("d/./f", "link", "z"))
    assert (file.path, file.size, file.owner, file.group, file.attributes) == ("/t/d/f", 4, "77", "root", {"a": "b c"})
    assert stat.S_ISLNK(link.mode) and (link.target, link.target_mode, broken.target_mode) == ("/t/d/f", file.mode, 0)
    assert [one.path[3:] for one in sb.files.walk("/t", depth=2)] == ["d", "d/e", "d/f", "link", "to-d", "z"]
    with pytest.raises(dsec.FileNotFound):
        sb.files.walk("/nowhere")


def test_writing_from_blocks(sb):
    chance = random.Random(1)

    def blocks(data):
        while data:
            yield data[: (size := chance.randint(1, 700_000))]
            data = data[size:]

    for size in (0, 10, 3_000_000):
        sb.files.write_from("/f", blocks(data := chance.randbytes(size)))
        assert sb.files.read("/f") == data


def test_a_watch(sb, client):
    def seen(watch):
        return [(event.kind, event.name) for event in watch.changes()]

    sb.files.mkdir("/w/old")
    with sb.files.watch("/w", recursive=True) as deep, sb.files.watch("/w") as flat:
        sb.run("echo x > /w/old/f; mv /w/old /w/new")
        assert seen(deep)[:4] == [("create", "old/f"), ("write", "old/f"), ("rename", "old"), ("create", "new")]
        sb.run("rm /w/new/f")
        assert seen(client.attach(sb.id).files.watching(deep.id)) == [("remove", "new/f")]
        assert seen(flat) == [("rename", "old"), ("create", "new")]
        sb.spawn("sleep 0.1; mkdir /w/late")
        assert flat.changes(wait=True)[0].details.path == "/w/late"
    with pytest.raises(dsec.NotFound):
        sb.files.watching(deep.id)
    with pytest.raises(dsec.FileNotFound, match="/nowhere"):
        sb.files.watch("/nowhere")
