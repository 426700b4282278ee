"""Loading into a PyTorch module: the memory, ties and buffers that it lacks, and its hooks."""
