"""Offering a load to a cluster, and reporting how it was served.

A *load* is a list of arrivals (`shapes`, `traces`). `offer` sends each at its time, whether or not the earlier ones
have been served, and returns a `Report`.
"""

from dsec.loadgen.driver import offer
from dsec.loadgen.report import Report
from dsec.loadgen.shapes import Arrival, Load, burst, paper, steady
from dsec.loadgen.simulation import Simulation
from dsec.loadgen.traces import trace

__all__ = ["Arrival", "Load", "Report", "Simulation", "burst", "offer", "paper", "steady", "trace"]
