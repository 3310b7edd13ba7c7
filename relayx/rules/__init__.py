"""Graph rewrites, one family a file, and the engine that applies them to the view."""
