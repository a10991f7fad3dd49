"""One reader per dataset format. `acot.data.dataset` applies the remaining `[data]` settings on top."""
