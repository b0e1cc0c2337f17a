import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import nats.errors
import pytest

import dsec
from dsec_common.authority import Authority
from dsec_schemas import wire
from dsec_schemas.projects import MAX_TOKENS
from tests.waiting import eventually


def test_a_revoked_token_is_cut_off_and_no_other(team, cluster, client):
    token, colleague = (ours := team()).token(), ours.client()
    holder = cluster.client(token.token)
    sb = holder.create()

    async def plain():
        closed = asyncio.Event()

        async def note(*_):
            closed.set()

        await cluster.bus(token.token, closed_cb=note, allow_reconnect=False)
        await asyncio.to_thread(client.tokens.revoke, token.token)
        await asyncio.wait_for(closed.wait(), 10)
        with pytest.raises(nats.errors.Error, match="Authorization"):
            await cluster.bus(token.token, allow_reconnect=False)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(sb.run, "touch /began; sleep 60")
        eventually(lambda: colleague.attach(sb.id).run("test -f /began").ok)
        asyncio.run(plain())
        assert isinstance(running.exception(20), dsec.PermissionDenied)
    for use in (holder.list, holder.create, lambda: cluster.client(token.token)):
        with pytest.raises(dsec.PermissionDenied, match="revoked"):
            use()
    assert colleague.attach(sb.id).run("true").ok


def test_a_token_expires_with_the_one_that_made_it(team, cluster):
    admin = cluster.client((first := team().token("admin", lifetime=2)).token)
    made = admin.tokens.create("run", lifetime=1000)
    assert (made.expires_at, made.created_by) == (first.expires_at, first.id)
    runner = cluster.client(made.token)
    with pytest.raises(dsec.PermissionDenied, match="expired"):
        eventually(runner.list)
    with pytest.raises(dsec.PermissionDenied, match="expired"):
        eventually(lambda: dsec.Client(cluster.url, made.token).close())


def test_delegation(team, client):
    ours, theirs = team(sandboxes=10), team()
    admin, foreign, sub = ours.client("admin"), theirs.token(), f"{ours.name}-sub"
    assert admin.projects.create(sub, cpu=4).limit.model_dump(exclude_none=True) == {"sandboxes": 10, "cpu": 4}
    assert admin.tokens.create("admin", project=sub).project == sub
    assert [info.name for info in admin.projects.list()] == [ours.name, sub]
    assert [token.project for token in admin.tokens.list()] == [ours.name, sub]
    builder = ours.client("build")
    assert builder.projects.get().quota.sandboxes == 10
    for error, attempt in [
        (dsec.QuotaExceeded, lambda: admin.projects.set_quota(sub, sandboxes=11)),
        (dsec.PermissionDenied, lambda: admin.projects.set_quota(ours.name, sandboxes=11)),
        (dsec.PermissionDenied, lambda: admin.projects.reserve(sub, "n0")),
        (dsec.NotFound, lambda: admin.tokens.create("admin", project="default")),
        (dsec.NotFound, lambda: admin.tokens.revoke(foreign)),
        (dsec.NotFound, lambda: admin.projects.get(theirs.name)),
        (dsec.NotFound, lambda: admin.projects.remove(theirs.name)),
        (dsec.PermissionDenied, lambda: builder.tokens.create("run")),
        (dsec.PermissionDenied, builder.tokens.list),
        (dsec.InvalidRequest, lambda: client.projects.remove(ours.name)),
        (dsec.InvalidRequest, lambda: client.tokens.revoke("first")),
        *((dsec.InvalidRequest, lambda n=n: admin.projects.create(n)) for n in ("a.b", "*", "a--run", "_system", "")),
    ]:
        with pytest.raises(error):
            attempt()
    admin.projects.remove(sub)


def test_the_cli(cluster, client):
    def dsec_(*args, **options):
        return cluster.cli(*args, check=True, **options).stdout

    dsec_("project", "create", "cli", "--sandboxes", "1", "--memory", "4GiB", "--cpu", "2")
    dsec_("project", "quota", "cli", "--cpu", "None")
    env = {"DSEC_TOKEN": dsec_("token", "create", "--project", "cli", "--name", "my trainer")}  # with its newline
    dsec_("create", "python", env=env)
    assert "1 of 1 sandboxes" in cluster.cli("create", "--over-quota", "raise", "python", env=env).stderr
    (listed,) = json.loads(dsec_("project", "ls", "--json", env=env))
    assert listed["quota"] == {"sandboxes": 1, "cpu": None, "memory": 4 << 30, "storage": None}
    assert "1 / 1" in dsec_("project", "ls")
    (token,) = json.loads(dsec_("token", "ls", "--project", "cli", "--json"))
    assert (token["role"], token["name"], "token" in token) == ("run", "my trainer", False)
    assert token["id"] in dsec_("token", "ls")
    dsec_("token", "revoke", token["id"])
    assert "revoked" in cluster.cli("ps", env=env).stderr
    assert "a size is" in cluster.cli("project", "quota", "cli", "--memory", "lots").stderr
    assert cluster.cli("project", "rm", "cli").returncode
    dsec_("project", "rm", "cli", "--yes")
    assert "cli" not in [info.name for info in client.projects.list()]


def test_a_token_outlasts_the_revocation_of_its_issuer(team, cluster, client):
    made = cluster.client((issuer := team().token("admin")).token).tokens.create("run")
    client.tokens.revoke(issuer)
    assert cluster.client(made.token).tokens.current().created_by == issuer.id


def test_the_bus_can_be_told_of_as_many_tokens_as_a_cluster_may_have(cluster):
    assert len(Authority(cluster.home).account_jwt(map(str, range(MAX_TOKENS)), 1)) < wire.MAX_MESSAGE
