"""HTTP in front of the SDK: E2B's API, `/run_code` and the dashboard."""
