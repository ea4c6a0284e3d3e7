"""The engine: it picks a plan for each request, and finds that plan in memory, on disk or by compiling."""
