"""Integer matmuls of weights and activations that are both quantised in blocks."""
