"""From fusion groups to a plan: the order of the launches, control flow, and memory planning."""
