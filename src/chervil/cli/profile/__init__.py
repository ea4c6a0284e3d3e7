"""The profile of `chervil bench`: what it measures, and how it is shown."""
