"""What the test hosts serve: stand-ins for a package index, an npm registry, a Debian mirror and a git server."""

import hashlib
import io
import json
import subprocess
import tarfile
import zipfile
from http.server import SimpleHTTPRequestHandler

RELEASES = {"lib": {"1.0": "2023-01-01T00:00:00.000000Z", "2.0": "2024-06-01T00:00:00Z"}, "answer": {"1.0": None}}


def handler(root):
    class Handler(SimpleHTTPRequestHandler):
        extensions_map = {".simple": "application/vnd.pypi.simple.v1+json"}

        def __init__(self, *arguments):
            super().__init__(*arguments, directory=root)

        def translate_path(self, path):
            return super().translate_path(path.rstrip("/") + ".simple" if path.startswith("/simple/lib/") else path)

        def log_message(self, *_):
            pass

    return Handler


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def _index(root):
    """`lib` has a page in JSON with dates, and `answer` one in HTML without."""
    for package, releases in RELEASES.items():
        files = []
        for version, date in releases.items():
            name, info = f"{package}-{version}-py3-none-any.whl", f"{package}-{version}.dist-info"
            metadata = f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
            with zipfile.ZipFile(data := io.BytesIO(), "w") as wheel:
                wheel.writestr(f"{package}.py", f"print({version})")
                wheel.writestr(f"{info}/METADATA", metadata)
                wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
                wheel.writestr(f"{info}/RECORD", "")
            write(root / "files" / name, data.getvalue())
            write(root / "files" / f"{name}.metadata", metadata)
            hashes = {"sha256": hashlib.sha256(data.getvalue()).hexdigest()}
            file = {"filename": name, "url": f"../../files/{name}", "hashes": hashes, "core-metadata": True}
            files.append(file | {"upload-time": date})
        write(root / f"simple/{package}.simple", json.dumps({"files": files}))
        write(root / f"simple/{package}/index.html", "".join(f'<a href="{file["url"]}">x</a>' for file in files))


def _npm(root):
    about = {"name": "pad", "version": "1.0.0"}
    with tarfile.open(write(root / "pad.tgz", ""), "w:gz") as archive:
        archive.add(write(root / "package.json", json.dumps(about)), "package/package.json")
    about["dist"] = {"tarball": "http://registry.test/pad.tgz"}
    write(root / "pad", json.dumps({"name": "pad", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": about}}))


def _apt(root):
    control = "Package: greeting\nVersion: 1\nArchitecture: all\nMaintainer: Nobody <n@web.test>\nDescription: x\n"
    write(root / "deb/DEBIAN/control", control)
    write(root / "deb/greeting", "from apt")
    deb = write(root / "debian/greeting.deb", "")
    subprocess.run(["dpkg-deb", "--build", root / "deb", deb], check=True, stdout=subprocess.DEVNULL, umask=0o22)
    sums = f"Size: {deb.stat().st_size}\nSHA256: {hashlib.sha256(deb.read_bytes()).hexdigest()}\n"
    write(root / "debian/Packages", f"{control}Filename: greeting.deb\n{sums}")


def build(root):
    write(root / "hello", "hello")
    _index(root)
    _npm(root)
    _apt(root)
    script = """
        git init -q repo; cp hello repo; git -C repo add .
        git -C repo -c user.name=n -c user.email=n@web.test commit -qm first; git -C repo update-server-info
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem \
            -subj /CN=web.test -addext subjectAltName=DNS:web.test"""
    subprocess.run(["sh", "-ec", script], cwd=root, check=True, capture_output=True)
