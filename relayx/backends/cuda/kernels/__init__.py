"""One family of kernels a file. Each states how its work is shared among blocks and threads."""
