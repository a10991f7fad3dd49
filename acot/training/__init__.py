"""The training loop, optimizers, execution planning and checkpointing."""
