"""Adding, naming and stacking images, through the SDK and the CLI."""

import asyncio
import gzip
import hashlib
import json
import os
import subprocess

import pytest

import dsec
from dsec_schemas.images import Conversion, ImageConfig
from tests.imagefs.archives import Built, directory, entry, hardlink, symlink, tar


@pytest.fixture
def add(client, tmp_path):
    def add(name, *entries, **options):
        (tmp_path / "layer.tar").write_bytes(tar(*entries))
        return client.images.add(tmp_path / "layer.tar", name, **options)

    return add


def output(client, command, *layers, image="python"):
    with client.create(image, layers=list(layers)) as sandbox:
        result = sandbox.run(command)
    assert result.ok, result
    return result.stdout


def test_the_python_image_has_its_tools_and_nothing_of_the_host(client):
    tools = "python -V && python3 -V && pip -V && pytest --version && git --version && adduser --help"
    assert "pytest" in output(client, tools)
    install = "pip install --no-index --no-compile --ignore-installed /usr/share/python-wheels/setuptools-*.whl"
    assert "Successfully installed" in output(client, install)
    assert (
        output(client, "grep -rsE 'auth.conf|://[^ /]*@|Proxy' /etc/apt/sources.list /etc/apt/apt.conf.d; true") == ""
    )


def test_a_directory_keeps_links_and_modes_and_belongs_to_root(client, tmp_path):
    source = tmp_path / "source"
    (source / "d").mkdir(0o750, parents=True)
    (source / "d/x").write_text("hello")
    (source / "d/x").chmod(0o751)
    os.chown(source / "d/x", 1234, 1234)
    os.link(source / "d/x", source / "hard")
    (source / "out").symlink_to("/etc")
    (source / ".wh.plain").touch()
    source.chmod(0o700)
    seen = []
    client.images.add(source, "tree", at="/tmp/x", progress=lambda done, total: seen.append((done, total)))
    assert seen[-1][0] == seen[-1][1] > 0
    command = "cd /tmp/x; stat -c '%n %a %u' /tmp . d; stat -c '%a %u %h' hard; readlink out; ls .wh*; cat d/x"
    assert output(client, command, "tree") == "/tmp 1777 0\n. 755 0\nd 750 0\n751 0 2\n/etc\n.wh.plain\nhello"
    client.images.add(source, "tree", at="/home/w", owner="1000:50")
    assert output(client, "stat -c %u:%g /home /home/w /home/w/d/x", "tree") == "0:0\n1000:50\n1000:50\n"


def test_owners_hard_links_and_whiteouts_reach_the_sandbox(client, add):
    add("one", entry("a", b"1"), hardlink("b", "a"), entry("d/old"), entry("f", uid=300000), entry("gone"))
    add("two", entry("d/.wh..wh..opq"), entry("d/new"), entry(".wh.gone"), entry("alone/.wh.nothing"))
    command = "stat -c %h /b; stat -c %u /f; ls -A /d; ls -A /alone; test ! -e /gone"
    assert output(client, command, "one", "two") == "2\n300000\nnew\n"


def test_the_user_is_told_of_remapped_owners(client, add):
    with pytest.warns(UserWarning, match=r"1000680000 is now (\d+)") as caught:
        info = add("far", entry("f", uid=1000680000))
    assert info.notes[0] in str(caught[0].message)
    assert info.notes[0].endswith(output(client, "stat -c %u /f", "far").strip())


def test_a_real_bin_over_a_link_is_refused_by_name(client, add):
    add("real-bin", entry("bin/tool"))
    with pytest.raises(dsec.InvalidRequest, match="real-bin has a directory /bin where python has a link"):
        client.create("python", layers=["real-bin"])


def test_a_tag_moves_and_a_digest_does_not(client, add):
    first = add("moving:v", entry("v", b"1"))
    with client.create("python", layers=["moving:v"]) as sandbox:
        assert (sandbox.run("cat /v").stdout, sandbox.info().digests["moving:v"]) == ("1", first.digest)
    second = add("moving:v", entry("v", b"2"))
    assert output(client, "cat /v", "moving:v") == "2"
    assert output(client, "cat /v", f"moving@{first.digest}") == "1"
    assert client.images.tag(f"moving@{first.digest}", "moving:old").digest == first.digest
    assert output(client, "cat /v", "moving:old", "moving:v", "moving:old") == "1"
    assert add("moving:again", entry("v", b"2")).digest == second.digest == client.images.get("moving:v").digest
    client.images.remove("moving:v")
    assert [info.name for info in client.images.list() if "moving" in info.name] == ["moving:again", "moving:old"]
    for call in (client.images.get, client.images.remove, client.create):
        with pytest.raises(dsec.NotFound, match=r"moving:v.*moving:again"):
            call("moving:v")


def test_a_workspace_at_a_commit_holds_nothing_later(client, tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
        return subprocess.check_output(["git", "-C", tmp_path, *identity, *arguments], text=True).strip()

    git("init", "-q")
    for version in ("0", "A", "B"):
        (tmp_path / "code").write_text(f"state {version}")
        git("add", ".")
        git("commit", "-qm", version)
        git("tag", "-am", version, f"v{version}")
    git("gc", "-q")
    (tmp_path / "untracked").touch()
    later = git("rev-parse", "vB", "vB^{commit}", "vB^{tree}", "vB:code").split()
    client.images.add(tmp_path, "repo:a", at="/repo", commit="vA")
    command = "cd /repo; git fsck; git status --short; git reflog; git remote; git tag; git log --format=%s; cat *"
    assert output(client, command, "repo:a") == "v0\nvA\nA\n0\nstate A"
    everything = output(client, "cd /repo; git cat-file --batch-all-objects --batch; grep -ra '' .git", "repo:a")
    assert not [secret for secret in [*later, "state B", str(tmp_path)] if secret in everything]
    with pytest.raises(dsec.InvalidRequest, match="no commit '--all'"):
        client.images.add(tmp_path, "repo:a", commit="--all")


def test_bad_arguments_are_named_and_leave_the_tag_alone(client, add, tmp_path):
    good = add("steady", entry("f"))
    (tmp_path / "text").write_bytes(b"words\n" * 1_000_000)
    for arguments, error, cause in [
        ({"source": tmp_path / "absent"}, dsec.NotFound, "absent"),
        ({"source": ""}, dsec.InvalidRequest, "empty"),
        ({"source": tmp_path / "text"}, dsec.InvalidRequest, "not a tar"),
        ({"name": "a b*"}, dsec.InvalidRequest, "name"),
        ({"at": "repo"}, dsec.InvalidRequest, "starts with '/'"),
        ({"owner": "alice"}, dsec.InvalidRequest, "ids"),
        ({"owner": -1}, dsec.InvalidRequest, "owner"),
        ({"commit": "HEAD"}, dsec.InvalidRequest, "not a git repository"),
    ]:
        with pytest.raises(error, match=cause):
            client.images.add(**{"source": tmp_path, "name": "steady", **arguments})
    assert client.images.get("steady") == good


def test_layers_are_found_by_source_put_together_and_read_back(cluster, client):
    xattrs = {"user.k": b"\xff"}
    archive = tar(
        directory("d", 0o700),
        entry("d/.wh..wh..opq"),
        entry("d/big", os.urandom(2_500_000), xattrs=xattrs, mtime=1.5),
        hardlink("d/same", "d/big"),
        entry("etc/.wh.passwd"),
        symlink("l", "d"),
    )
    source = f"sha256:{hashlib.sha256(archive).hexdigest()}"
    client.create("python").stop()
    base = client.images.get("python")

    async def pieces():
        yield gzip.compress(archive, 1)

    async def work():
        async with dsec.AsyncClient(url=cluster.url, token=cluster.token) as aio:
            layers = aio.images.layers
            assert await layers.find("holder", source) is None
            layer = await layers.upload("holder", pieces(), Conversion(source=source))
            assert await layers.find("holder", source) == layer
            await layers.put("holder", "whole", [*base.layers, layer.digest], ImageConfig(env={"K": "v"}))
            return layer.digest, b"".join([piece async for piece in layers.download(layer.digest)])

    digest, exported = asyncio.run(work())
    assert Built(exported).index.digest == digest
    assert output(client, "echo $K; ls /l/; test ! -e /etc/passwd", image="whole") == "v\nbig\nsame\n"


def test_stalled_imports_leave_room_for_other_layers(cluster):
    places = max(8, len(os.sched_getaffinity(0)))

    async def work():
        admitted, resume = asyncio.Semaphore(0), asyncio.Event()

        async def pieces(archive, stall):
            if stall:
                admitted.release()
                await resume.wait()
            yield archive

        async with dsec.AsyncClient(url=cluster.url, token=cluster.token) as aio, asyncio.timeout(60):
            upload, archive = aio.images.layers.upload, tar(entry("imported"))
            how = Conversion(source=f"sha256:{hashlib.sha256(archive).hexdigest()}")
            imports = asyncio.gather(*(upload("stalled", pieces(archive, True), how) for _ in range(places)))
            for _ in range(places - 2):
                await admitted.acquire()
            added = await upload("stalled", pieces(tar(entry("added")), False), Conversion())
            resume.set()
            return added.digest, {layer.digest for layer in await imports}

    added, imported = asyncio.run(work())
    assert len(imported) == 1 and added not in imported


def test_the_commands(cluster, tmp_path):
    (tmp_path / "f").write_text("by the CLI")
    printed = cluster.cli("image", "add", tmp_path, "cli/tool:1", "--at", "/opt/t", check=True).stdout.strip()
    listed = {item["name"]: item for item in json.loads(cluster.cli("image", "ls", "--json", check=True).stdout)}
    assert printed == f"cli/tool:1@{listed['cli/tool:1']['digest']}"
    assert cluster.cli("run", "-l", printed, "python", "--", "cat", "/opt/t/f").stdout == "by the CLI"
    assert "cli/tool:1" in cluster.cli("image", "ls", check=True).stdout
    cluster.cli("image", "prefetch", "cli/tool:1", check=True)
    cluster.cli("image", "rm", "cli/tool:1", check=True)
    again = cluster.cli("image", "rm", "cli/tool:1")
    assert again.returncode and "no image" in again.stderr and "Traceback" not in again.stderr
