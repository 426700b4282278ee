"""Loads, saves and datasets on several drives at once, beside raw reads and writes."""
