"""Figures, HTML pages and videos of a policy's plans."""

REFERENCE_COLOR, CHUNK_COLOR = "#f08c00", "#1c7ed6"
