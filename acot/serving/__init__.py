"""The policy server and its client, in openpi's websocket protocol. This package does not import torch."""
