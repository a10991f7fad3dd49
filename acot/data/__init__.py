"""Episodes on disk: readers, validation, the cache and training samples."""
