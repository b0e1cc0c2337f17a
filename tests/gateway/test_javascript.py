"""E2B's JavaScript SDK. npm installs it once, into the user's cache."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

VERSION = "2.52.0"
PROGRAM = """
const { Sandbox } = require("e2b");
(async () => {
  const sandbox = await Sandbox.create({ envs: { A: "1" }, metadata: { from: "js" } });
  try {
    let changed, screen = "";
    const change = new Promise((resolve) => (changed = resolve));
    const watch = await sandbox.files.watchDir("/home/user", changed);
    await sandbox.files.write([{ path: "a", data: "é" }, { path: "/tmp/d/b", data: "" }]);
    const { name } = await change;
    await watch.stop();
    const terminal = await sandbox.pty.create({ cols: 99, rows: 9, onData: (data) => (screen += Buffer.from(data)) });
    await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\\n"));
    await terminal.wait();
    await sandbox.pause();
    const again = await Sandbox.connect(sandbox.sandboxId);
    console.log(JSON.stringify({
      output: (await again.commands.run("echo $A; cat a")).stdout,
      code: await again.commands.run("exit 3").catch((error) => error.exitCode),
      files: [await again.files.read("a"), (await again.files.list("/tmp/d"))[0].name, await again.files.exists("no")],
      changed: name,
      terminal: screen.includes("9 99"),
      listed: (await Sandbox.list({ query: { metadata: { from: "js" } } }).nextItems()).length,
    }));
  } finally {
    await sandbox.kill();
  }
})();
"""


@pytest.fixture(scope="session")
def modules():
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("needs node and npm")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / f"dsec/e2b-js-{VERSION}"
    if not (cache / "installed").exists():
        cache.mkdir(parents=True, exist_ok=True)
        install = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", cache, f"e2b@{VERSION}"]
        subprocess.run(install, check=True, timeout=200)
        (cache / "installed").touch()
    return cache


def test_the_javascript_sdk(modules):
    done = subprocess.run(["node", "-e", PROGRAM], cwd=modules, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "output": "1\né",
        "code": 3,
        "files": ["é", "b", False],
        "changed": "a",
        "terminal": True,
        "listed": 1,
    }
