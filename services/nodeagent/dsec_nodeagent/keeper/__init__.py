"""A keeper holds up to a thousand or so sandboxes: it is the parent of their processes and has their pipes.

It answers their operations itself, so a command takes one hop and does not notice the node agent restarting.
"""
