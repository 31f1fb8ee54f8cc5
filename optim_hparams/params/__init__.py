"""One parameter at a time: its name, its shards, its local tensors and its state."""
