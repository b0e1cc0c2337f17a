"""The launcher of a guest that has booted from a user's disk. There the VM is the sandbox, and root is root."""

from dsec_nodeagent.launcher import enter, kernel, serve


class Unconfined(enter.Confinement):
    def __init__(self, allowlist: bytes, taken_away: bytes) -> None:
        kernel.write_file("/proc/self/oom_score_adj", "0")

    def apply(self, user_namespace: int) -> None:
        pass


def main() -> None:
    serve.main(Unconfined)
