"""The TFLite front end. A file is parsed to a TensorFlow program, with a few operators of its own."""
