"""Model files to and from the graph."""
