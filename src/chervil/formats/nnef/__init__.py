"""NNEF 1.0, the exchange format of Khronos and OpenVX."""
