"""The three representations (graph, kernel, plan) and what they share."""
