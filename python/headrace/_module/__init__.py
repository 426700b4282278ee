"""Loading into a PyTorch module that was built on the meta device."""
