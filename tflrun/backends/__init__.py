"""The backends, and what they share. Backends never import each other."""
