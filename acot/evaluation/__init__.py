"""Closed-loop evaluation in a simulator, open-loop evaluation on a dataset, and monitor calibration."""
