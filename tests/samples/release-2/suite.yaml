format: 1
suites:
  mixed:
    - {kind: attention, heads: 2, keys: 64, head_size: 32, page_size: 16, softcap: 30, arch: gfx942}
    - {M: 16, N: 64, K: 256, type_A: half, type_B: uint4, scaleType_B: half, scaleBlock_B: 1x128, arch: gfx942}
