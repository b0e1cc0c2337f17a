"""Dockerfiles, run in real sandboxes."""

import gzip
import os
import textwrap

import pytest
import zstandard

import dsec
from tests.imagefs.archives import directory, entry, hardlink, symlink, tar
from tests.images.front import Front
from tests.images.samples import Sample, busybox, digest, output


@pytest.fixture(scope="module", autouse=True)
def base(client, tmp_path_factory):
    client.images.add(Sample([busybox()], {"Cmd": ["sh"]}).layout(tmp_path_factory.mktemp("base")), "base")


@pytest.fixture
def context(tmp_path):
    (tmp_path / "context").mkdir()
    return tmp_path / "context"


@pytest.fixture
def build(client, context, name):
    def build_image(dockerfile, files=None, **options):
        for path, content in {**(files or {}), "Dockerfile": textwrap.dedent(dockerfile)}.items():
            (context / path).parent.mkdir(parents=True, exist_ok=True)
            (context / path).write_bytes(content if isinstance(content, bytes) else content.encode())
        return client.images.build(context, name, **options)

    return build_image


def test_the_config_and_variables(client, build):
    image = build(
        r"""
        ARG BASE=base UNSEEN=1
        FROM ${BASE}
        ARG GIVEN=default LATER
        ENV A="x y" B=${GIVEN}-${UNSEEN:-none} \
            # a comment, and a blank line

            C='$A'
        ENV A=new OLD=$A PATH=/opt:$PATH
        LABEL a=b
        EXPOSE 80
        USER app
        WORKDIR /srv/a
        WORKDIR ../b
        RUN echo $GIVEN $A $(id -u) $PWD > made
        SHELL ["/bin/ash", "-ec"]
        ENTRYPOINT echo $A
        """,
        args={"GIVEN": "given"},
    )
    path = image.config.env.pop("PATH")
    assert image.config.env == {"A": "new", "B": "given-none", "C": "$A", "OLD": "x y"}
    assert path.startswith("/opt:/usr/local/sbin")
    assert (image.config.entrypoint, image.config.cmd) == (["/bin/ash", "-ec", "echo $A"], [])
    assert (
        output(client, image.name, "cat made; stat -c %u:%g .; echo :$GIVEN") == "given new 1000 /srv/b\n1000:2000\n:\n"
    )


def test_the_cache(client, build, context, name):
    def stamps(**options):
        dockerfile = f"""
            FROM base
            RUN cat /proc/sys/kernel/random/uuid > /1 # {name}
            ARG N=0
            COPY file /
            RUN cat /proc/sys/kernel/random/uuid > /2
            """
        return output(client, build(dockerfile, **options).name, "cat /1 /2").split()

    def kept(now):
        return [old == new for old, new in zip(first, now, strict=True)]

    first = stamps(files={"file": "a"})
    os.utime(context / "file", (1, 1))
    said = []
    assert kept(stamps(files={"unused": "x"}, on_output=said.append)) == [True, True]
    assert said.count("(cached)\n") == 3
    assert kept(stamps(args={"N": "1"})) == [True, False]
    assert kept(stamps(files={"file": "b"})) == [True, False]
    assert kept(stamps(cache=False)) == [False, False]


def test_gc_drops_only_the_steps_that_no_image_uses(start_cluster, context):
    def cached_steps():
        client.images.build(context, "app", on_output=(said := []).append)
        return said.count("(cached)\n")

    client = start_cluster().client()
    (context / "Dockerfile").write_text(
        "FROM python\nRUN echo 1 > /a\nFROM python\nRUN echo 2 > /b\nCOPY --from=0 /a /"
    )
    assert [cached_steps(), cached_steps()] == [0, 3]
    assert client.images.gc() > 0
    assert cached_steps() == 1
    assert output(client, "app", "cat /a /b") == "1\n2\n"


def test_stages(client, build):
    dockerfile = """
        FROM base AS Maker
        RUN mkdir -p /out/sub && echo made > /out/sub/f && chown 7:8 /out/sub/f && chmod 4750 /out/sub/f \\
            && ln -s sub/f /out/link && echo one > /1.txt && echo two > /2.txt
        FROM base AS unused
        RUN false
        FROM maker AS child
        RUN rm /1.txt
        FROM scratch
        COPY --from=base / /
        COPY --from=maker /out /app
        COPY --from=0 /*.txt /texts/
        COPY --from=child --chown=5 /*.txt /fewer/
        """
    command = "cat /app/link; stat -c '%u:%g %a' /app/sub/f /fewer/* /tmp; ls /texts; readlink /bin; test ! -e /out"
    assert (
        output(client, build(dockerfile).name, command) == "made\n7:8 4750\n5:5 644\n0:0 1777\n1.txt\n2.txt\nusr/bin\n"
    )
    assert output(client, build(dockerfile, target="child").name, "ls /*.txt") == "/2.txt\n"
    with pytest.raises(dsec.NotFound, match="it has maker, unused, child"):
        build(dockerfile, target="absent")


def test_copy_follows_the_images_links_and_keeps_its_directories(client, build):
    image = build(
        """
        FROM base
        RUN mkdir -m 750 /home /home/app && chown app /home/app && ln -s /home/app /short
        COPY --chmod=755 tool /bin/
        COPY rootfs/ /
        COPY --chown=app:staff ["a b", "/short/new/c"]
        COPY tool /tmp
        WORKDIR /bin/../tmp/w
        COPY *.none .wh.odd ./
        """,
        {"tool": "#!/bin/sh\necho tool", "rootfs/bin/other": "", "a b": "", ".wh.odd": ""},
    )
    command = "tool; ls -A /bin/other /tmp/tool .; cd /home; stat -c '%u:%g %a' /tmp app app/new app/new/c"
    assert output(client, image.name, command).split("\n") == [
        *("tool", "/bin/other", "/tmp/tool", "", ".:", ".wh.odd"),
        *("0:0 1777", "1000:0 750", "1000:50 755", "1000:50 644", ""),
    ]


def test_a_file_never_replaces_a_directory(build):
    with pytest.raises(dsec.InvalidRequest, match="/usr/bin is a directory"):
        build("FROM base\nCOPY src/ /usr/", {"src/bin": ""})


def test_add_follows_the_links_that_it_has_placed(client, build):
    first = [directory("real"), symlink("l", "real"), entry("l/a", b"a")]
    moved = [symlink("l", "../bin"), entry("l/b", b"b")]
    image = build("FROM base\nADD a.tar /m/", {"a.tar": tar(*first, *moved)})
    assert output(client, image.name, "cat /m/real/a /usr/bin/b; readlink /m/l") == "ab../bin\n"
    with pytest.raises(dsec.InvalidRequest, match="loop of links"):
        build("FROM base\nADD a.tar /m/", {"a.tar": tar(symlink("l", "l"), entry("l/a"))})


def test_add_refuses_zstd_by_name(build):
    with pytest.raises(dsec.InvalidRequest, match=r"a\.tar\.zst, which is zstd"):
        build("FROM base\nADD a.tar.zst /", {"a.tar.zst": zstandard.compress(tar(entry("a")))})


def test_dockerignore(client, build):
    ignore = (
        "\ufeff# comment\r\n*.log\r\n/docs/\r\n!docs/keep/*.md\r\n**/cache\r\n\r\nreadme\r\nDockerfile\r\n.dockerignore"
    )
    names = "a.log sub/b.log docs/x.md docs/keep/y.md docs/keep/z.txt sub/deep/cache/c README readme"
    image = build("FROM base\nCOPY . /c", dict.fromkeys(names.split(), "") | {".dockerignore": ignore})
    found = output(client, image.name, "cd /c; find . | sort").replace("./", "").split()
    assert found == [".", "README", "docs", "docs/keep", "docs/keep/y.md", "sub", "sub/b.log", "sub/deep"]
    with pytest.raises(dsec.NotFound, match=r"Dockerfile:2: a\.log is not in .*\.dockerignore"):
        build("FROM base\nCOPY a.log /")


def test_nothing_outside_the_context_is_read(client, build, context):
    (context.parent / "secret").write_text("secret")
    (context / "absolute").symlink_to(context.parent / "secret")
    (context / "up").symlink_to("..")
    (context / "inside").symlink_to("/real")
    for source in ("../secret", "absolute", "up/secret"):
        with pytest.raises(dsec.NotFound, match="not in the build context"):
            build(f"FROM base\nCOPY {source} /")
    image = build("FROM base\nCOPY inside /f\nCOPY . /all", {"real": "real"})
    assert output(client, image.name, "cat /f; readlink /all/up") == "real..\n"


def test_add_unpacks_and_downloads(client, build):
    packed = tar(directory("./bin"), entry("./bin/a", b"a", uid=9), hardlink("./b", "./bin/a"), symlink("l", "b"))
    with Front() as server:
        server.behave = lambda request: request.reply(200, b"fetched")
        url = f"http://{server.address}/x/file.txt?q=1"
        image = build(
            f"FROM base\nADD a.tgz plain /\nCOPY a.tgz /\nADD --checksum={digest(b'fetched')} {url} /tmp/",
            {"a.tgz": gzip.compress(packed), "plain": bytes(2048)},
        )
        with pytest.raises(dsec.InvalidRequest, match="checksum is"):
            build(f"FROM base\nADD --checksum={digest(b'')} {url} /")
    command = "cat /l /tmp/file.txt; stat -c ' %u %h' /usr/bin/a; ls /a.tgz /plain"
    assert output(client, image.name, command) == "afetched 9 2\n/a.tgz\n/plain\n"


HEREDOCS = """\
# escape=\\
from base
arg V=v
RUN <<EOF
echo one > /1
echo $V >> /1
EOF
RUN <<-EOF
\t#!/usr/bin/awk -f
\tBEGIN { print "two" > "/2" }
\tEOF
RUN cat <<'A' > /3 && \\
    cat <<B >> /3
$V
A
$V
B
COPY <<4 <<"5" /
"$V" \\$V
4
$V
5
"""


def test_heredocs_and_files_saved_on_windows(client, build):
    image = build(HEREDOCS)
    assert output(client, image.name, "cat /[1-5]") == 'one\nv\ntwo\n$V\nv\n"v" $V\n$V\n'
    assert build("\ufeff" + HEREDOCS.replace("\n", "\r\n")).digest == image.digest


def test_a_base_from_a_registry(client, build, registry, name):
    Sample([busybox()], {"Env": ["K=v"], "Shell": ["/bin/ash", "-c"]}).push(registry, name)
    assert output(client, build(f"FROM {registry}/{name}\nRUN echo $K $0 > /f").name, "cat /f") == "v /bin/ash\n"


def test_a_failure_names_its_line_and_leaves_nothing(client, build, name):
    before = build("FROM base")
    with pytest.raises(dsec.InvalidRequest, match=r"Dockerfile:3: RUN .*code 3\nreason"):
        build("FROM base\nRUN true\nRUN echo reason >&2; exit 3")
    with pytest.raises(dsec.InvalidRequest, match=r"timeout of 0\.1 s"):
        build("FROM base\nRUN sleep 30", timeout=0.1)
    assert client.images.get(name).digest == before.digest
    assert not [image for image in client.images.list() if image.name.startswith("building:")]
    assert not [info for info in client.list_info() if "dsec.build" in info.labels]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ONBUILD RUN true", "instruction 'ONBUILD' is not supported"),
        ("COYP a b", "instruction 'COYP' is not supported"),
        ("RUN --mount=type=cache,target=/c true", "RUN --mount is not supported"),
        ("RUN --network=host true", "RUN --network=host is not supported"),
        ("COPY --parents a b", "COPY --parents is not supported"),
        ("COPY a", "needs a source and a destination"),
        ("SHELL bash -c", "JSON list"),
        pytest.param("RUN " + "x" * 70_000, "a line has at most", id="long"),
    ],
)
def test_what_we_lack_is_refused_before_any_step(build, line, cause):
    with pytest.raises(dsec.InvalidRequest, match=f"Dockerfile:3: .*{cause}"):
        build(f"FROM base\nRUN false\n{line}")


@pytest.mark.parametrize(
    ("dockerfile", "cause"),
    [
        ("", "no instructions"),
        ("FROM base\nRUN <<END\ntrue\nEND \n", "alone on a line"),
        ("RUN true", "before the first FROM"),
        pytest.param("ARG a=x\n" + "ARG a=$a$a\n" * 19 + "ARG b=$a\n" * 200 + "FROM base", "in all", id="doubling"),
        ("FROM oci:/some/path", "add it as an image first"),
        ("FROM --platform=linux/s390x base", "--platform=linux/s390x is not supported"),
        ("FROM base\nCOPY --from=b / /\nFROM base AS b\nCOPY --from=0 / /", "comes later"),
        ("FROM base\nADD git@127.0.0.1:a.git /", "git repository"),
        ("FROM base\nCOPY --chown=nobody Dockerfile /", "no user 'nobody'"),
        ("FROM base\nCOPY Dockerfile Dockerfile /new", "end a directory's name"),
        ("FROM base\nCOPY Dockerfile /etc/passwd/x", "is a file"),
        ("FROM base\nRUN ln -s b /a; ln -s a /b\nCOPY Dockerfile /a/", "links"),
    ],
)
def test_mistakes_are_named(build, dockerfile, cause):
    with pytest.raises(dsec.InvalidRequest, match=cause):
        build(dockerfile)


def test_the_command(cluster, client, context, name):
    (context / "Other").write_text("FROM python\nARG A B\nRUN python -c \"print('$A$B')\" | tee /f")
    arguments = ["image", "build", context, "-t", name, "-f", context / "Other", "--build-arg", "A=1", "--build-arg=B"]
    done = cluster.cli(*arguments, "--no-cache", env={"B": "2"}, check=True)
    assert done.stdout == f"{name}:latest@{client.images.get(name).digest}\n" and "\n12\n" in done.stderr
    assert output(client, name, "cat /f") == "12\n"
    (context / "Other").write_text("FROM python", "utf-16")
    assert "save it as UTF-8" in cluster.cli(*arguments).stderr
