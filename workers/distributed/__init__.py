"""Communication between processes: collectives for tensors, and channels for messages."""
