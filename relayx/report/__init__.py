"""See what the compiler did to a model, and check it."""
