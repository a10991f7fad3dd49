"""Simulated arms and their task suites."""
