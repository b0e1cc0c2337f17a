"""The contract suite: what every stateful backend must do.

By default containers run all of it and, because emulation is slow, each kind of VM runs a share.
`DSEC_TEST_BACKENDS=microvm,vm` runs all of it on the backends named.
"""

import contextlib
import os

import pytest

# A guest runs the containers' own code, so these are the tests that lean on what carries it there.
SHARES = {
    "microvm": {
        "test_output_and_exit_code",
        "test_directory_environment_and_user",
        "test_an_unknown_user_fails_create",
        "test_stdin",
        "test_a_long_script",
        "test_timeout_ends_all_that_the_command_started",
        "test_out_of_memory_and_signals",
        "test_the_process_limit",
        "test_the_disk_limit",
        "test_a_lost_reply_runs_the_command_once",
        "test_loopback_works",
        "test_a_sandbox_that_wrecks_its_shell_has_crashed",
        "test_stop_ends_a_running_command",
        "test_a_tree_keeps_links_modes_and_times",
        "test_errors_name_the_path",
        "test_a_conversation",
        "test_a_slow_reader_loses_nothing",
        "test_signals",
        "test_a_terminal",
        "test_forward_carries_a_half_close",
        "test_state_lasts",
        "test_pause_keeps_processes_and_any_request_resumes",
        "test_diff",
        "test_a_snapshot_is_a_whole_image",
        "test_forks_start_alike_and_go_their_own_ways",
    },
    "vm": {
        "test_output_and_exit_code",
        "test_write_and_read",
        "test_a_terminal",
        "test_pause_keeps_processes_and_any_request_resumes",
        "test_a_snapshot_is_a_whole_image",
    },
}


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        chosen = os.environ.get("DSEC_TEST_BACKENDS", "").replace(",", " ").split()
        sharing = [name for name, share in SHARES.items() if metafunc.function.__name__ in share]
        metafunc.parametrize("backend", chosen or ["container", *sharing])


@pytest.fixture
def create(client, backend):
    with contextlib.ExitStack() as stack:
        yield lambda image="python", **options: stack.enter_context(client.create(image, backend=backend, **options))


@pytest.fixture
def sb(create):
    return create()
