"""Checks `headrace bench` and the counters against the truth."""
