"""Ordinary PyTorch programs, with and without `headrace.enable()`."""
