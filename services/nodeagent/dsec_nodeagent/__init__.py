"""The node: an agent that admits sandboxes, keepers that hold them, and launchers that start their processes."""
