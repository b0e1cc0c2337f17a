"""What a cluster once stored still opens, and a newer format is refused by name. The samples are never made anew.

A file in `v1/streams` has a line for each message of the stream that it is named after: its subject and its data.
"""

import asyncio
import io
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from dsec_cluster import ClusterError, joining, state
from dsec_cluster.charter import Charter
from dsec_common.authority import SECRET_FILE, Authority
from dsec_gateway.e2b import progress
from dsec_imagefs import events
from dsec_imagefs.index import Index
from dsec_rollouts import records
from dsec_schemas import disks, projects, rollouts, trajectories, wire
from dsec_schemas.errors import Error
from dsec_schemas.home import ACCESS_FILE, Access
from dsec_schemas.sandboxes import Create
from tests.conftest import temporary

STORED = Path(__file__).parent / "v1"
RESTORED = ("DSEC_PROJECTS", "dsec-images", "DSEC_TRAJECTORIES", "DSEC_ROLLOUTS")


def messages(stream, subject=""):
    lines = map(json.loads, (STORED / f"streams/{stream}.jsonl").read_text().splitlines())
    return [(name, data.encode(errors="surrogateescape")) for name, data in lines if subject in name]


async def restore(cluster):
    bus = await cluster.bus()
    streams = bus.jetstream()
    catalog = (await streams.stream_info("dsec-images")).config.description
    shutil.copytree(STORED / "store", cluster.home / "store" / catalog, dirs_exist_ok=True)
    for stream in RESTORED:
        for subject, data in messages(stream):
            await streams.publish(subject, data)
    await bus.close()


@pytest.fixture(scope="module")
def restored(request):
    """A cluster that has started on the samples."""
    with temporary(request.session) as cluster:
        cluster.up()
        asyncio.run(restore(cluster))
        cluster.down()
        cluster.up()
        yield cluster


@pytest.fixture(scope="module")
def sample(restored):
    """A client with a token that was issued back then."""
    [token] = restored.client().tokens.list("sample")
    assert (token.name, token.role) == ("kept", "build")
    return restored.client(Authority(restored.home).token(token))


def files(client, image):
    """Of each layer."""
    client.images.export(image, bundle := io.BytesIO())
    with tarfile.open(fileobj=io.BytesIO(bundle.getvalue())) as outer:
        for name in json.load(outer.extractfile("manifest.json"))[0]["Layers"]:
            with tarfile.open(fileobj=outer.extractfile(name)) as layer:
                yield {member.name: layer.extractfile(member).read() for member in layer if member.isreg()}


def test_projects(restored):
    root, sample = restored.client().projects.list()
    assert (root.name, sample.name, sample.quota) == ("default", "sample", projects.Quota(sandboxes=9, memory="64GiB"))


def test_a_snapshot_and_its_bundle(sample):
    sample.images.add(f"docker-archive:{STORED}/snapshot.tar", "bundle")
    for image in ("snapshot:v1", "bundle"):
        with sample.create(image, trajectory=False) as sandbox:
            assert {"kept", "new", "old"} & {entry.name for entry in sandbox.files.list("/")} == {"kept", "new"}
            assert sandbox.files.read("/kept") + sandbox.files.read("/new") == b"kept\nnew\n"


def test_a_disk(sample):
    [layer] = files(sample, "disk:v1")
    disk = layer[disks.file_name(0)]
    assert disk.startswith(b"disk") and disks.examine(disk, len(disk)) == ("raw", 512)


def test_a_template_build(sample):
    record = progress._record(sample.images.get(f"{progress.RECORDS}:b1"))
    assert (record.names, record.size.cpu_count, record.status) == (["t"], 2, "ready")


def test_a_trajectory_gives_the_export_that_it_gave(sample):
    steps = list(sample.trajectory(messages("DSEC_TRAJECTORIES")[0][0].split(".")[3]))
    exported = map(json.loads, (STORED / "trajectory.jsonl").read_text().splitlines())
    for step, line in zip(steps, exported, strict=True):
        assert json.loads(step.to_json()).items() >= line.items()
    assert (steps[0].result.stdout, len(steps[4].result.stdout)) == ("out [secret KEY]\n", 66_000)


def test_a_rollout_waits_for_its_trainer(sample):
    with sample.rollouts.attach("hosted") as trainer:
        [rollout] = trainer.finished(timeout=20)
    assert (rollout.key, rollout.ending, rollout.reward, rollout.result.exit_code) == ("finished", "finished", 0.5, 0)
    assert [message["content"] for message in rollout.messages] == ["one", "ok", "two", "ok"]


def test_requests_and_the_charter():
    assert {wire.decode(Create, data).job for _, data in messages("DSEC_REQUESTS")} >= {"steps", "hosted"}
    assert wire.decode(Charter, messages("DSEC_CLUSTER")[0][1]).store == "/home/store"


def test_a_homes_files(tmp_path, monkeypatch):
    """The secret is all zeros. Keys that were derived in another way would void every token and hide the streams."""
    home = shutil.copytree(STORED / "home", tmp_path / "home")
    assert Authority(home).account.public == "ACZTQHARKS2G4UHRZVSE6LN7O66PEWDX7LEUZMWC2XA46JYNM5SIUEDS"
    assert wire.decode(Access, (home / ACCESS_FILE).read_bytes()).token == "placeholder"
    assert joining.parse((STORED / "credential").read_text()).keys == joining.read_keys(home / "keys")
    monkeypatch.setattr(state.State, "at_home", True)
    assert "lifecycle" in {service.name for service in state.State.load(home).services}


def as_model(model):
    return lambda payload: wire.decode(model, payload)


def head(stream, subject=""):
    return messages(stream, subject)[0][1].partition(b"\n")[0]


def record(name):
    steps = (wire.decode_with_data(trajectories.Step, data) for _, data in messages("DSEC_TRAJECTORIES", ".step"))
    return next(body[step.sizes[0] :] for step, body in steps if step.call == f"record({name!r})")


def newer(payload):
    return json.dumps({"unknown": 1} | json.loads(payload) | {"v": 9}).encode()


READERS = {
    "project event": (projects.parse, head("DSEC_PROJECTS")),
    "catalog event": (events.parse, head("dsec-images")),
    "step": (as_model(trajectories.Step), head("DSEC_TRAJECTORIES")),
    "turn": (as_model(rollouts.Turn), record(rollouts.TURN)),
    "reward": (as_model(rollouts.Reward), record(rollouts.REWARD)),
    "rollout": (records.read_rollout, head("DSEC_ROLLOUTS", ".open.")),
    "trainer": (records.read_trainer, head("DSEC_ROLLOUTS", ".trainer.")),
    "request": (as_model(Create), head("DSEC_REQUESTS")),
    "charter": (as_model(Charter), head("DSEC_CLUSTER")),
    "access": (as_model(Access), (STORED / "home" / ACCESS_FILE).read_bytes()),
}


@pytest.mark.parametrize(("read", "payload"), READERS.values(), ids=READERS)
def test_a_newer_record_is_refused(read, payload):
    assert read(payload).v == 1
    with pytest.raises(Error, match="has format 9"):
        read(newer(payload))


@pytest.mark.parametrize(("name", "read"), [(SECRET_FILE, Authority), (state.STATE_FILE, state.State.load)])
def test_a_newer_home_is_refused(tmp_path, name, read):
    home = shutil.copytree(STORED / "home", tmp_path / "home")
    (home / name).write_bytes(newer((home / name).read_bytes()))
    with pytest.raises((Error, ClusterError), match="has format 9"):
        read(home)


def test_a_newer_index_is_refused():
    data = next((STORED / "store").glob("*.index")).read_bytes()
    with pytest.raises(Error, match="has format 9"):
        Index(data[:8] + b"\x09" + data[9:])
