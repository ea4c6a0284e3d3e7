"""Instruction selection, on the graph: what runs where, and each operator restated as one that has a schedule."""
