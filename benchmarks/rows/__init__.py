"""Moves scattered rows, beside the hardware's ceilings, numpy.memmap and KvikIO."""
