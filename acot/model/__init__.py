"""The ACoT-VLA network, as torch modules."""
