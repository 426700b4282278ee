"""The Python side of the file formats that PyTorch writes."""

from .._native import zip_members

__all__ = ["zip_members"]
