"""The launcher: a small, single-threaded process that builds containers and starts processes in them.

This is the project's most sensitive code. It runs as the host's root, and every call in it either succeeds
or raises; a forked child that meets an error exits before it runs anything of the sandbox's.

A fork costs what the parent holds, so the launcher imports little and keeps nothing between requests.
Its children are born as the keeper's (`CLONE_PARENT`), so the kernel reports their exit to the keeper.
"""
