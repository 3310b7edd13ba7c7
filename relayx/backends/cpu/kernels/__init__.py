"""Code generation for each kind of kernel."""
