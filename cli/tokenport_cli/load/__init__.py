"""The load generator behind `tokenport bench`: `run(Target(url), Workload(streams=16))` gives a `Report`."""

from tokenport_cli.load.driver import run
from tokenport_cli.load.report import Percentiles, Report, table
from tokenport_cli.load.workload import LoadError, Target, Workload

__all__ = ["LoadError", "Percentiles", "Report", "Target", "Workload", "run", "table"]
