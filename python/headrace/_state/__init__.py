"""Nested state as JSON and a dict of tensors, with no pickle. docs/formats.md has the grammar."""
