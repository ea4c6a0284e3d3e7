"""From a request to a signature: inputs are validated, and sizes are made static, bucketed or symbolic."""
