"""What every schedule emits kernel IR with: the builder, loops, and an element as a function of its index."""
