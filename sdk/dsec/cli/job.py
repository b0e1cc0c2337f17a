"""`dsec job`."""

from collections import Counter, defaultdict

import click

import dsec
from dsec.cli.output import json_option, print_json, print_table
from dsec.cli.states import report_freed

STATES = ("queued", "starting", "running", "paused", "stopping")


@click.group()
def job() -> None:
    """List jobs, or act on all the sandboxes of one."""


@job.command("ls")
@json_option
def list_jobs(as_json: bool) -> None:
    """List the jobs that have sandboxes, with how many are in each state."""
    jobs: defaultdict[str, Counter[str]] = defaultdict(Counter)
    with dsec.Client() as client:
        for info in client.list_info():
            if info.job:
                jobs[info.job][info.state] += 1
    rows = [{"job": name} | {state: counts[state] for state in STATES} for name, counts in jobs.items()]
    if as_json:
        print_json(rows)
    else:
        print_table([name.upper() for name in ("job", *STATES)], (list(row.values()) for row in rows))


@job.command("pause")
@click.argument("name")
def pause_job(name: str) -> None:
    """Pause a job's running sandboxes."""
    with dsec.Client() as client:
        report_freed(client.job(name).pause())


@job.command("resume")
@click.argument("name")
def resume_job(name: str) -> None:
    """Resume a job's paused sandboxes."""
    with dsec.Client() as client:
        client.job(name).resume()


@job.command("stop")
@click.argument("name")
def stop_job(name: str) -> None:
    """Stop all of a job's sandboxes. Their trajectories stay."""
    with dsec.Client() as client:
        client.job(name).stop()
