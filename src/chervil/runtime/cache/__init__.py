"""Where compiled plans are kept and found: in memory, in a saved engine, and in the cache on disk."""
