"""The workloads, and how their sides are run, measured and compared. It imports no torch."""
