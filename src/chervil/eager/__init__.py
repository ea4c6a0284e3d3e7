"""Eager mode: what lies behind `Tensor`. Operators check and type their operands, and a device's handler runs them."""
