import sys


def pytest_runtest_logreport(report):
    """A failure is shown at once, since a run that is cut short never gets to pytest's summary."""
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", file=sys.stderr, flush=True)
