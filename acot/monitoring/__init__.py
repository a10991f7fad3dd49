"""Runtime failure detection from the disagreement between plans."""
