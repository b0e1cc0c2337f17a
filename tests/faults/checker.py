"""What must hold of a run, whatever its faults were. Each check yields what it finds wrong."""

from collections import defaultdict

from dsec.history import Rebuilt
from tests.faults.hosts import CONTROLS, NODE_TIMEOUT

HARMLESS = NODE_TIMEOUT / 2
"""A node that is out of reach for less than this must lose nothing."""
NOTICED = 1
"""Seconds for which a dead process may still be given work."""


class Checker:
    def __init__(self, run):
        self._run, rebuilt = run, Rebuilt()
        self._most, self._shared_keys, self._nodes = 0, set(), defaultdict(set)
        for event in run.events:
            rebuilt.apply(event)
            live = rebuilt.state.live.values()
            self._most = max(self._most, sum(sandbox.phase != "queued" for sandbox in live))
            keys = [one.batch.spec.key for one in live if one.batch.spec.key and one.phase != "stopping"]
            self._shared_keys |= {key for key in keys if keys.count(key) > 1}
            for sandbox_id in event["ids"] if event["type"] in ("assigned", "moved") else ():
                self._nodes[sandbox_id].add(event["node"])
        self._sandboxes = rebuilt.state.sandboxes
        self._calls = defaultdict(list)
        for call in run.calls:
            self._calls[call.verb, call.subject].append(call)

    def findings(self):
        checks = (self._requests, self._endings, self._commands, self._doubles, self._quota, self._errors)
        return [finding for check in checks for finding in check()] + [f"leaked: {one}" for one in self._run.leaks]

    def _made_by(self, call):
        def maker(spec):
            return ("fork", spec.origin.sandbox) if spec.origin else ("create", spec.labels["request"])

        return [one for one in self._sandboxes.values() if maker(one.batch.spec) == (call.verb, call.subject)]

    def _requests(self):
        answers = defaultdict(set)
        for event in self._run.events:
            if "request" in event:
                answers[event["request"]].add((event["type"], event["batch"]))
        yield from (f"request {one} was answered twice: {both}" for one, both in answers.items() if len(both) > 1)
        yield from (f"two sandboxes had the key {key}" for key in self._shared_keys)
        unasked = set(self._sandboxes)
        for call in self._run.calls:
            if call.verb in ("create", "fork"):
                made = {one.id: one for one in self._made_by(call)}
                unasked -= set(made if call.error else call.answer)
                for sandbox_id in call.answer or ():
                    if sandbox_id not in made or made[sandbox_id].started_at is None:
                        yield f"a caller was given {sandbox_id}, whose start is not in the log"
        yield from (f"{one} was made, and no caller got it" for one in unasked)

    def _endings(self):
        for one in self._sandboxes.values():
            if not one.ending:
                yield f"{one.id} never ended"
            elif one.ending != self._run.endings.get(one.id):
                yield f"{one.id} ended twice: as {one.ending} in the log, and as {self._run.endings.get(one.id)}"
            elif one.ending != "stopped" and not self._harmed(one):
                yield f"{one.id} ended as {one.ending} with no fault to blame: {one.problem}"

    def _list_of(self, sandbox_id):
        """The commands that have added to its list, its parent's too."""
        origin = sandbox_id in self._sandboxes and self._sandboxes[sandbox_id].batch.spec.origin
        return (self._list_of(origin.sandbox) if origin else []) + self._calls["run", sandbox_id]

    def _commands(self):
        moved = {one for event in self._run.events if event["type"] == "moved" for one in event["ids"]}
        for call in self._run.calls:
            if call.verb == "run" and not call.error:
                expected = []
                for one in self._list_of(call.subject):
                    if one.began <= call.began:  # a move keeps files, and ends shells
                        expected = [*([] if one.fresh_shell and call.subject in moved else expected), one.word]
                if call.answer != expected:
                    yield f"a command was lost or repeated in {call.subject}: {call.answer}, not {expected}"
                logged = [
                    step
                    for step in self._run.steps.get(call.subject, ())
                    if call.word in step.replace('"', " ").split()
                ]
                if len(logged) != 1:
                    yield f"the trajectory of {call.subject} has the command {call.word} {len(logged)} times"

    def _doubles(self):
        yield from (f"{one} ran twice at once" for one in set(self._run.doubles))
        starts = defaultdict(set)
        for event in self._run.events:
            for sandbox_id in event["ids"] if event["type"] == "started" else ():
                starts[sandbox_id].add((event["node"], event["keeper"]))
        yield from (f"{one} ran twice: in {keepers}" for one, keepers in starts.items() if len(keepers) > 1)

    def _quota(self):
        """By the log, and by the sandboxes that callers held and could use at one moment."""
        spans = [
            (calls[0].began, max(call.ended for call in calls if not call.error))
            for (verb, subject), calls in self._calls.items()
            if verb == "run" and calls and not calls[0].error and self._run.endings.get(subject) == "stopped"
        ]
        held = max((sum(first <= moment < last for first, last in spans) for moment, _ in spans), default=0)
        for source, most in (("the log shows", self._most), ("callers held", held)):
            if most > self._run.quota:
                yield f"{source} {most} sandboxes at once, over the quota of {self._run.quota}"

    def _faults_near(self, sandbox):
        """Those of its nodes and of the control hosts, during its life."""
        return [
            fault
            for fault in self._run.faults
            if fault.host in (*self._nodes[sandbox.id], *CONTROLS)
            and fault.began <= (sandbox.ended_at or fault.began)
            and sandbox.batch.created_at <= fault.ended + NOTICED
        ]

    def _harmed(self, sandbox):
        """Whether a fault may end it. A fork that has not started depends on its parent."""
        origin = sandbox.batch.spec.origin
        if origin and sandbox.started_at is None and self._harmed(self._sandboxes[origin.sandbox]):
            return True
        return any(
            (fault.kind == "kill" and fault.process in ("keeper", "fuse"))
            or (fault.host not in CONTROLS and fault.process in ("", "nodeagent") and fault.seconds >= HARMLESS)
            for fault in self._faults_near(sandbox)
        )

    def _permitted(self, call):
        own = [self._sandboxes[call.subject]] if call.subject in self._sandboxes else []
        concerned = own + self._made_by(call)
        if call.verb == "stop":
            return False
        if call.error == "SandboxLost":
            # Its caller's stop may reach the log before the news of its loss.
            return any(one.ending == "lost" or self._harmed(one) for one in concerned)
        if call.error == "InfrastructureError":
            return any(
                fault.kind == "kill"
                and fault.process == "launcher"
                and call.began - NOTICED <= fault.began <= call.ended
                for one in own
                for fault in self._faults_near(one)
            )
        return False

    def _errors(self):
        for call in self._run.calls:
            if call.error and not self._permitted(call):
                yield f"no fault permits {call.error} from {call.verb} {call.subject}: {call.message}"
