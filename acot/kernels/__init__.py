"""The operations that layers are built from: a torch reference, and faster implementations."""
