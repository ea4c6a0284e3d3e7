"""From a signature to a plan: the compile pipeline, and the precision that steers it."""
