"""What a run needs besides its plan: the routing of its request, and the state that it carries to the next run."""
