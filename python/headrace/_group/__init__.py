"""Loads that PyTorch spreads over several ranks or devices."""
