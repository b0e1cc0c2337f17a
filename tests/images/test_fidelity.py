"""What an image holds and says reaches the sandbox unchanged."""

import pytest

import dsec
from dsec_schemas.images import MAX_LAYERS
from tests.imagefs.archives import directory, entry, hardlink, tar
from tests.images.samples import Sample, busybox, output


def test_run_shell_and_files_work_with_only_busybox(client, add):
    with client.create(add()) as sandbox:
        assert sandbox.run("command -v bash python python3 || echo none").stdout == "none\n"
        shell = sandbox.shell()
        shell.run("cd /tmp; x=1")
        assert shell.run("echo $PWD $x").stdout == "/tmp 1\n"
        sandbox.files.write("/tmp/a", b"data")
        assert shell.run("cat a; echo more >> a").stdout == "data"
        assert sandbox.files.read("/tmp/a") == b"datamore\n"


def test_env_user_and_workdir(client, add):
    image = add(Env=["K=v", "EQUALS=a=b"], User="1234", WorkingDir="/w")
    assert output(client, image, "echo $K $(id -u) $PWD") == "v 1234 /w\n"
    with client.create(image) as sandbox:
        assert sandbox.run("echo $EQUALS").stdout == "a=b\n"
    (order,) = client.events(sandbox=sandbox.id, types=["assigned"])
    assert order["root"]["config"]["env"]["K"] == "..."


def test_the_entrypoint_is_not_in_a_commands_way(client, add):
    assert output(client, add(Entrypoint=["/bin/false"]), "echo ok") == "ok\n"


def test_the_entrypoint_starts_with_cmd_when_asked(client, add):
    image = add(Entrypoint=["sh", "-c", 'echo "$0" > /tmp/t; mv /tmp/t /tmp/said'], Cmd=["two words"])
    command = "until [ -e /tmp/said ]; do sleep 0.01; done; cat /tmp/said"
    assert output(client, image, command, entrypoint=True) == "two words\n"


def test_a_login_shell_reads_the_profile(client, add):
    layer = tar(entry("root/.profile", b". ~/.bashrc\n"), entry("root/.bashrc", b"export E=task\n"))
    with client.create(add(layer)) as sandbox:
        assert sandbox.run("echo $E", login=True).stdout == "task\n"
        assert sandbox.run("echo $E").stdout == "\n"


def test_owners_and_modes(client, add):
    image = add(tar(entry("f", uid=300000, gid=42, mode=0o4750)))
    assert output(client, image, "stat -c '%u %g %a' /f") == "300000 42 4750\n"


def test_hard_links_and_whiteouts(client, add):
    first = tar(entry("a", b"x"), hardlink("b", "a"), directory("d"), entry("d/old"), entry("gone"))
    second = tar(directory("d"), entry("d/.wh..wh..opq"), entry("d/new"), entry(".wh.gone"))
    assert output(client, add(first, second), "stat -c %h /b; ls -A /d; test ! -e /gone") == "2\nnew\n"


def test_xattrs(client, tmp_path, name):
    client.images.add(Sample([tar(entry("f", xattrs={"user.note": b"\xff\0kept"}))]).layout(tmp_path), name)
    program = "import os; print(os.getxattr('/f', 'user.note').hex())"
    assert output(client, "python", ["python", "-c", program], layers=[name]) == "ff006b657074\n"


def test_a_renamed_directory_of_the_image_survives_a_snapshot(client, tmp_path, name):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/f").write_text("content")
    client.images.add(tmp_path / "pkg", name, at="/pkg")
    with client.create("python", layers=[name]) as sandbox:
        assert sandbox.run(["python", "-c", "import os; os.rename('/pkg', '/pkg2')"]).ok
        sandbox.snapshot(f"{name}:moved")
    assert output(client, f"{name}:moved", "cat /pkg2/f; test ! -e /pkg") == "content"


def test_a_layer_under_tmp_leaves_its_mode(client, add, tmp_path, name):
    (tmp_path / "x").mkdir()
    (tmp_path / "x/f").touch()
    client.images.add(tmp_path / "x", f"{name}:x", at="/tmp/x")
    assert output(client, add(), "stat -c %a /tmp; ls /tmp/x", layers=[f"{name}:x"]) == "1777\nf\n"


def test_a_real_bin_over_a_link_names_the_clash(client, add, tmp_path, name):
    (tmp_path / "tools.tar").write_bytes(tar(directory("bin"), entry("bin/tool", mode=0o755)))
    client.images.add(tmp_path / "tools.tar", f"{name}:tools")
    with pytest.raises(dsec.InvalidRequest, match=r"tools has a directory /bin where .* has a link to usr/bin"):
        client.create(add(), layers=[f"{name}:tools"])


def test_a_deep_image_with_repeated_layers_starts(client, add):
    """Deeper than Docker's 127. The repeats delete and restore one file, and the last one counts."""
    make, delete = tar(entry("toggle", b"here")), tar(entry(".wh.toggle"))
    own = [tar(entry(f"deep/{number}"), entry("top", b"%d" % number)) for number in range(130)]
    image = add(*own, *[make, delete] * 300, make)
    assert output(client, image, "ls /deep | wc -l; cat /top /toggle") == "130\n129here"
    assert output(client, add(make, delete, make, delete), "ls /toggle 2>&1 || true").startswith("ls: ")


def test_too_many_layers_are_refused_before_any_is_read(client, tmp_path):
    source = Sample([b"no tar %d" % number for number in range(MAX_LAYERS + 1)]).layout(tmp_path)
    with pytest.raises(dsec.InvalidRequest, match=f"the limit is {MAX_LAYERS}"):
        client.images.add(source, "deep")


def test_an_image_may_have_no_layers(client, tmp_path, name):
    client.images.add(Sample([], {"Env": ["K=v"]}).layout(tmp_path / "none"), name)
    client.images.add(Sample([busybox()]).layout(tmp_path / "tools"), f"{name}:tools")
    assert output(client, name, "echo $K", layers=[f"{name}:tools"]) == "v\n"
