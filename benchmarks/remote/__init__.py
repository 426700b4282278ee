"""Loads and saves over HTTP and S3."""
