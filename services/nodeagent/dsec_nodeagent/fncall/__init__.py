"""Function calls: short programs, each of which finds a sandbox that nothing else has touched.

A *pool* is a sandbox whose only operation is a call. It runs each call in a *cell*. Most languages get a new
container as their cell. Python gets a *lane*: a container with a warm interpreter, which forks once for each
call. A lane holds one call at a time, and serves another only if the first left nothing behind.

The launcher imports `roots`, so this file imports nothing.
"""
