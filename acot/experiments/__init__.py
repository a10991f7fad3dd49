"""Descriptions and comparisons of stored runs and evaluations. This package imports no torch."""
