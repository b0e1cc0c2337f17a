def pytest_report_teststatus(report):
    """With `-v`, a seed's line says what happened in it."""
    if report.when == "call" and (summary := dict(report.user_properties).get("summary")):
        return report.outcome, "." if report.passed else "F", f"{report.outcome.upper()} {summary}"
    return None
