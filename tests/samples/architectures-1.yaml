format: 1
targets:
  gfx942: {compute_units: 228, lds_bytes: 16384}
  gfx1101: {like: gfx1100, compute_units: 60}
