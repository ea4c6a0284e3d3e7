"""The TensorFlow front end. TFLite's is built on it. Neither imports TensorFlow."""
