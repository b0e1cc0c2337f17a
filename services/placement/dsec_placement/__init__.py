"""Placement: which node should start a sandbox. It keeps nothing durable; heartbeats tell it all it knows."""
