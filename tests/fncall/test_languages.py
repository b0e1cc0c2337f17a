"""Languages other than Python, in an image made of this host's own compilers."""

import json
import os
import re
import shutil
import subprocess
import tarfile

import httpx
import pytest

import dsec

SUMS = {
    "bash": "read a b\necho $((a + b))\n",
    "c": '#include <math.h>\n#include <stdio.h>\nint main() { double a, b; scanf("%lf%lf", &a, &b);\n'
    'printf("%g\\n", cbrt(pow(a + b, 3))); }\n',
    "cpp": "#include <iostream>\nint main() { int a, b; std::cin >> a >> b; std::cout << a + b << std::endl; }\n",
    "javascript": "const [a, b] = require('fs').readFileSync(0, 'utf8').split(' ');\nconsole.log(+a + +b);\n",
}


def paths_in(*command, source=""):
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=True)
    return {path for path in re.findall(r"/[^\s():]+", done.stdout) if os.path.isfile(path)}


@pytest.fixture(scope="module")
def image(client, tmp_path_factory):
    """Only the files that the programs above need."""
    programs = {f"/usr/bin/{name}": shutil.which(name) for name in ("bash", "gcc", "g++", "as", "ld", "node")}
    if not all(programs.values()):
        pytest.skip("needs gcc, g++ and node")
    scratch, files = tmp_path_factory.mktemp("tools"), set()
    for option in ("prog-name=cc1", "prog-name=cc1plus", "prog-name=collect2", "file-name=liblto_plugin.so"):
        files |= paths_in("gcc", f"-print-{option}")
    for program in [*files, *programs.values()]:
        files |= paths_in("ldd", program)
    for compiler, kind, language in (("gcc", "c", "c"), ("g++", "c++", "cpp")):
        command = (compiler, "-O2", "-pthread", "-x", kind, "-")
        files |= paths_in(*command, "-M", source=SUMS[language])
        files |= paths_in(*command, "-lm", "-Wl,-t", "-o", scratch / "out", source=SUMS[language])
    for top, _, names in os.walk("/usr/share/nodejs"):  # Debian keeps parts of node outside its program
        files |= {f"{top}/{name}" for name in names if re.search("acorn|undici|lexer|minimatch", top)}
    with tarfile.open(scratch / "tools.tar", "w", dereference=True) as tar:
        for name, path in ({os.path.normpath(path): path for path in files} | programs).items():
            if os.path.isfile(path) and not path.startswith(("/tmp", str(scratch))):
                tar.add(path, name)
        temporary = tarfile.TarInfo("tmp")
        temporary.type, temporary.mode = tarfile.DIRTYPE, 0o1777
        tar.addfile(temporary)
    client.images.add(scratch / "tools.tar", "fncall-tools")
    os.remove(scratch / "tools.tar")
    return "fncall-tools"


@pytest.mark.parametrize("language", SUMS)
def test_a_program_as_windows_saves_it_runs_on_each_input(client, image, language):
    code = "\ufeff" + SUMS[language].replace("\n", "\r\n")
    results = client.call_cases(code, ["1 2\n", "3 4\n"], language=language, image=image)
    assert [(result.stdout, result.completed) for result in results] == [("3\n", True), ("7\n", True)], results
    assert (results[0].compiler is not None) == (language in ("c", "cpp"))


@pytest.mark.parametrize("language", ["c", "cpp", "nodejs"])
def test_a_program_runs_through_the_gateway(cluster, image, language):
    url = json.loads(cluster.cli("env", "--json", check=True).stdout)["DSEC_RUN_CODE_URL"]
    body = {"code": SUMS.get(language, SUMS["javascript"]), "language": language, "stdin": "1 2\n"}
    answer = httpx.post(
        url, params={"image": image}, json=body | {"compile_timeout": 60}, timeout=90, trust_env=False
    ).json()
    assert (answer["status"], answer["run_result"]["stdout"]) == ("Success", "3\n"), answer
    assert (answer["compile_result"] or {}).get("return_code") == (None if language == "nodejs" else 0)


def test_the_compiler_runs_once_and_has_a_result_of_its_own(client, image):
    code = '#include <stdio.h>\n#include "word.h"\n#warning careful\n'
    code += 'int main() { fputs(WORD, fopen("out", "wx")); return getchar() - 48; }'
    options = {"files": {"word.h": '#define WORD "hi"'}, "fetch": ["out"], "memory": "16MiB"}
    first, second = client.call_cases(code, ["0", "3"], language="c", image=image, **options)
    assert (first.exit_code, second.exit_code, first.stderr) == (0, 3, "")
    assert first.files == second.files == {"out": b"hi"}
    assert first.compiler is second.compiler and first.compiler.ok and "careful" in first.compiler.stderr


def test_a_failed_compilation_is_every_case_s_result(client, image):
    results = client.call_cases("int main() { return x; }", ["", ""], language="c", image=image)
    assert [(result.status, result.exit_code, result.completed) for result in results] == [
        ("compile_error", 1, False)
    ] * 2
    assert "undeclared" in results[0].stderr
    slow = client.call(SUMS["cpp"], language="C++", image=image, compile_timeout=0.01)
    assert (slow.status, slow.compiler.status, slow.ok) == ("compile_error", "timeout", False)


def test_a_compiled_program_has_the_call_s_limits(client, image):
    code = """#include <stdio.h>
void *malloc(unsigned long);
int main() {
    int kind = getchar();
    while (kind == 'm') *(volatile char *) malloc(1000) = 1;
    while (kind == 't') fflush(0);
    return *(volatile int *) 0;
}"""
    results = client.call_cases(code, ["m", "t", "s"], language="c", image=image, memory="16MiB", timeout=1)
    assert [result.status for result in results] == ["oom", "timeout", "signaled"]


def test_an_image_without_python_says_so(client, image):
    with pytest.raises(dsec.InvalidRequest, match="python3: command not found"):
        client.call("", image=image)
