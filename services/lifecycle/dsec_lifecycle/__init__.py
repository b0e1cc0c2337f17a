"""Lifecycle: it admits create requests, queues them for placement, and answers for every sandbox's state."""
