"""Inspect AI's `sandbox="dsec"`. Inspect imports this through an entry point."""

from inspect_ai.util import sandboxenv

from dsec.integrations.inspect_ai.environment import DsecSandboxEnvironment as DsecSandboxEnvironment

sandboxenv(name="dsec")(DsecSandboxEnvironment)
