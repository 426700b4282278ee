"""The Python side of the file formats that PyTorch writes."""
