"""Users' MLIR modules: lowering the gpu dialect, and running a module's `main`."""
