"""StableHLO, the portable operator set of XLA, which JAX and TensorFlow emit."""
