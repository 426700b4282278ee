"""Measures the ceilings, Headrace and its peers in one run. See docs/performance.md."""
