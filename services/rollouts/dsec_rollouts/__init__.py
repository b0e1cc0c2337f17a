"""Hosted agent loops: see `dsec_schemas.rollouts`. This service drives sandboxes as a client of the SDK.

It holds nothing that it cannot get back after a restart. Its stream has the rollouts, the worker's listener has the
requests that are open, the worker's trajectory has the model's replies, and keepers have the commands under way.
"""
