import json
import re
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect

from benchmarks.harness.browser import chromium
from dsec_schemas.fields import new_id
from examples.grading import cheats

expect.set_options(timeout=30_000)
POLICY = re.compile("Content.Security.Policy|Trusted", re.IGNORECASE)


class Viewer:
    """A project of its own on the shared cluster, and the dashboard as its token sees it."""

    def __init__(self, cluster, token):
        self.url = json.loads((cluster.home / "access.json").read_text())["http_url"] + "/dashboard/"
        self.token, self.client = token, cluster.client(token)

    def api(self, path, method="GET", token=None):
        headers = {"Authorization": f"Bearer {self.token if token is None else token}"}
        try:
            reply = urllib.request.urlopen(
                urllib.request.Request(f"{self.url}api/{path}", None, headers, method=method)
            )
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, json.load(reply)


@pytest.fixture(scope="package")
def new_viewer(cluster, client):
    made = []

    def new(role="admin", project=None, **quota):
        if not project:
            made.append(project := client.projects.create(f"team-{new_id()[:6]}", **quota).name)
        return Viewer(cluster, client.tokens.create(role, project=project).token)

    yield new
    for project in made:
        client.projects.remove(project)


@pytest.fixture(scope="package")
def viewer(new_viewer):
    made = new_viewer()
    cheats.add_task(made.client)
    return made


@pytest.fixture(scope="module")  # Playwright's event loop must be gone before any other module's tests run
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser, viewer):
    """Signed in. The test fails if a script fails, the page's policy is broken, or anything comes from elsewhere."""
    faults = []
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        opened = context.new_page()
        opened.on("pageerror", faults.append)
        opened.on("console", lambda message: POLICY.search(message.text) and faults.append(message.text))
        opened.on("request", lambda request: request.url.startswith(viewer.url) or faults.append(request.url))
        opened.goto(f"{viewer.url}#token={viewer.token}")
        yield opened
    assert faults == []
