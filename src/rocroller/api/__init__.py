"""The library as users meet it: `compile`, `matmul`, Kernel and the tracing language."""
