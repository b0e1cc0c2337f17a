"""The microVM and full VM backends."""
