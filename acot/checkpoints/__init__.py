"""The checkpoint format. `manifest` imports without torch."""
