"""Measures the file API and the drop-in against cuFile and KvikIO. See docs/performance.md."""
