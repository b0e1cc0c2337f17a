"""Adapters for tools that have their own idea of a sandbox. Each needs its extra; see docs/integrations.md.

They share one rule: what the model's command did goes to the model, and a failure of the platform is raised,
so that the tool ends the episode instead of scoring it.
"""
