format: 1
targets:
  gfx1030:
    family: rdna2
    wave_size: 32
    lds_bytes: 65536
    compute_units: 80
    clock_mhz: 2250
    memory_gb_per_s: 512
    l2_bytes: 4194304
    xcds: 1
    largest_cluster: 1
    simds: 2
    simd_registers: 1024
    accumulators: none
    vector_registers: 256
    scalar_registers: 102
    buffer_flags: 822173696
    lds_banks: 32
    lds_quad_groups:
    - [0, 5]
    - [1, 4]
    - [2, 7]
    - [3, 6]
    - [0, 1]
    - [2, 3]
    - [4, 5]
    - [6, 7]
    direct_load_bytes: []
    transposing_read_bits: []
    fp8_types: []
    traits: []
    optional_features: []
    instructions:
    - {mnemonic: v_fmac_f32, edge: 16, k: 1, a: f32, b: f32, accumulator: f32, cycles: 8, row_run: 8,
      k_groups: 1, modifiers: '', scaled: ''}
    - {mnemonic: v_fmac_f32, edge: 16, k: 1, a: bf16, b: bf16, accumulator: f32, cycles: 8, row_run: 8,
      k_groups: 1, modifiers: '', scaled: ''}
    - {mnemonic: v_dot2c_f32_f16, edge: 16, k: 2, a: f16, b: f16, accumulator: f32, cycles: 8, row_run: 8,
      k_groups: 1, modifiers: '', scaled: ''}
    - {mnemonic: v_dot4c_i32_i8, edge: 16, k: 4, a: i8, b: i8, accumulator: i32, cycles: 8, row_run: 8,
      k_groups: 1, modifiers: '', scaled: ''}
    - {mnemonic: v_fma_f64, edge: 16, k: 1, a: f64, b: f64, accumulator: f64, cycles: 128, row_run: 8,
      k_groups: 1, modifiers: '', scaled: ''}
