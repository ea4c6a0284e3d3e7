"""Chervil: an inference compiler and runtime."""
