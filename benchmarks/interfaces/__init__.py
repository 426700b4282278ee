"""Each feature through Python, C++ and the command."""
