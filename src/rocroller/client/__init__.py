"""The GEMM client: the original's flags, output and files, over this generator."""
