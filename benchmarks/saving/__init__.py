"""The benchmark of saves and checkpoints."""
