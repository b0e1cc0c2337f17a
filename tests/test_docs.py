"""The examples in the manual run, and its links lead somewhere."""

import ast
import asyncio
import re
import tarfile
from pathlib import Path
from unittest import mock

import pytest

import dsec
from dsec.images import Images
from dsec.screen import Screen
from dsec_schemas.sandboxes import Create

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}

ON_A_STAND_IN = {"building.md", "network.md", "vms.md"}
"""They name public hosts or a desktop's disk. The tests of those features use their own."""
APART = {"subjects.md", "rollouts.md", "integrations.md"}
"""The first runs in `control/test_raw_nats.py`, and the others below."""


@pytest.fixture
def run(cluster, client, monkeypatch, tmp_path):
    """Runs an example among the names and files that the manual takes for granted."""
    monkeypatch.setenv("DSEC_URL", cluster.url)
    monkeypatch.setenv("DSEC_TOKEN", cluster.token)
    monkeypatch.chdir(tmp_path)
    Path("repo").mkdir()
    Path("repo/a.py").touch()
    with tarfile.open("tools.tar.gz", "w:gz") as archive:
        archive.add("repo", "tools")

    async def awaiting(code, names):
        async with dsec.AsyncClient() as names["client"]:
            await eval(code, names)

    def run(example, **names):
        code = compile(example, "<example>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        with client.create() as sandbox:
            names |= {"client": client, "sandbox": sandbox}
            if re.search(r"^(async with|await) ", example, re.MULTILINE):
                asyncio.run(awaiting(code, names))
            else:
                exec(code, names)
        return names

    return run


@pytest.mark.parametrize(
    "page", [page for page, found in EXAMPLES.items() if found and page not in ON_A_STAND_IN | APART]
)
def test_examples(page, run):
    for example in EXAMPLES[page]:
        names = run(example, solution="def f(x): return x + 1", tests=[([1], 2)])
        assert names.get("passed", True)
        if "sb" in names:
            names["sb"].stop()


def test_the_examples_of_rollouts(run, client):
    log, replay, pause, fork, source, trainer = EXAMPLES["rollouts.md"]
    stored = []
    names = {
        "model": lambda messages: {"role": "assistant", "content": f"echo {len(messages)}"},
        "store": lambda *values: stored.append(values),
    }
    try:
        run(log)
        run(replay, task="Count.", steps=2, **names)
        assert stored.pop()[0][-1] == {"role": "user", "content": "3\n"}
        run(pause)
        children = [client.attach(child.id) for child in run(fork)["sandboxes"]]
        run(trainer, sandboxes=children[:2], source=source, **names)
        assert [(len(messages), reward) for _, messages, reward, _ in stored] == [(40, 0), (40, 0)]
    finally:
        client.job("run-7").stop()


def test_the_examples_of_integrations(run):
    from inspect_ai import Task
    from inspect_ai.solver import generate
    from swerex.runtime.abstract import BashAction, CreateBashSessionRequest

    task, session = EXAMPLES["integrations.md"]
    assert run(f"task = {task}", Task=Task, dataset=None, solver=generate())["task"].sandbox.type == "dsec"
    session += "said = await deployment.runtime.run_in_session(action)\nawait deployment.stop()"
    names = run(session, CreateBashSessionRequest=CreateBashSessionRequest, action=BashAction(command="echo hi"))
    assert names["said"].output.strip() == "hi"


@pytest.mark.parametrize("page", sorted(ON_A_STAND_IN))
def test_examples_on_a_stand_in_that_checks_names_and_arguments(page):
    client, sandbox, images, screen = (
        mock.create_autospec(kind, instance=True) for kind in (dsec.Client, dsec.Sandbox, Images, Screen)
    )
    client.images, sandbox.screen = images, screen
    client.create.return_value = sandbox.__enter__.return_value = sandbox
    for example in EXAMPLES[page]:
        exec(example, {"client": client})
    assert client.create.called
    for call in client.create.call_args_list:
        Create(image=call.args[0], **call.kwargs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
