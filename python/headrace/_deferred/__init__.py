"""A model's tensors for a caller that copies slices of them, as vLLM does. Only those are read."""
