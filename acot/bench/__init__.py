"""`acot bench`: the time and memory of inference, training and data loading on this machine."""
