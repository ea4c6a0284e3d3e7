"""Language models: from a prompt to text, around a compiled decoder."""
