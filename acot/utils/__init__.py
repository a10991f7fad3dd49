"""File system, process and download utilities. Nothing here depends on robots or models."""
