"""Feeds a GPU from shards, beside PyTorch's DataLoader."""
