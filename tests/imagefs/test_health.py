import subprocess
import sys
import time

from dsec_common import layer_health as health

HOLD = "import sys, pathlib, dsec_common.layer_health as h; h.mark_alive(pathlib.Path(sys.argv[1])); print(); input()"


def test_a_failure_counts_on_its_layer_and_in_its_time(tmp_path):
    assert health.problem(tmp_path, ["a"], 0, True) is None
    (tmp_path / "health").mkdir()
    before = time.time()
    health.mark_failed(tmp_path, "a", "the cause")
    assert "the cause" in health.problem(tmp_path, ["b", "a"], before, False)
    assert health.problem(tmp_path, ["b"], before, False) is None
    assert health.problem(tmp_path, ["a"], time.time(), False) is None


def test_a_stall_explains_only_a_timeout_that_it_had_a_real_part_in(tmp_path):
    (tmp_path / "health").mkdir()
    since = time.time() - 100
    health.mark_stalled(tmp_path, "a", since + 99)
    assert health.problem(tmp_path, ["a"], since, True) and not health.problem(tmp_path, ["a"], since, False)
    health.mark_stalled(tmp_path, "a", since, since + 60)
    assert health.problem(tmp_path, ["a"], since, True)
    health.mark_stalled(tmp_path, "a", since - 500, since + 1)
    assert not health.problem(tmp_path, ["a"], since, True)


def test_a_sandbox_is_broken_unless_the_fuse_process_is_alive_and_older(tmp_path):
    before = time.time()
    with subprocess.Popen([sys.executable, "-uc", HOLD, tmp_path], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        after = time.time()
        assert health.broken(tmp_path, ["a"], before) and not health.broken(tmp_path, ["a"], after)
        process.communicate(b"\n")
    assert health.broken(tmp_path, ["a"], after) and health.problem(tmp_path, ["a"], after, False)
