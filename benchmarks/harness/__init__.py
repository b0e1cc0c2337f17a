"""What every measure needs: a clock, a view of the host, a guard and a report."""
