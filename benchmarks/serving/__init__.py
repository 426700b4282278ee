"""vLLM's `load_weights`, with Headrace's loader and with its own."""
