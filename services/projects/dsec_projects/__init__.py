"""Projects, their quotas and their tokens."""
