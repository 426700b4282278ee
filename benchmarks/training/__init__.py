"""Checkpoints in a training loop, from several ranks, and their planning."""
