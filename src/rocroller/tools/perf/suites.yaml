# A suite is a list of entries. An entry is another suite's name, or flags of the GEMM client, with:
#   from: suites whose cases it starts from      each: variants of it, as further flags
#   name: a label                                kind: gemm, attention, or codegen for the stress test
#   guidepost: a foreign kernel to run beside each of its cases
# A list of values is swept. A name that starts with _ is only a part of other suites.
format: 1

# Any suite's name may have one of these after an underscore.
endings:
  NN: {trans_A: N, trans_B: N}
  NT: {trans_A: N, trans_B: T}
  TN: {trans_A: T, trans_B: N}
  TT: {trans_A: T, trans_B: T}
  wgm: {workgroupMapping: "0,2"}
  both: [{}, {workgroupMapping: "0,2"}]
  wgms:
    workgroupMappingDim: [0, 1]
    workgroupMappingValue: [
      1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25,
      26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49]

absent:
  tensile_guidepost: Tensile is not built here; name its code object in a `guidepost` of your own suite
  tensile_sgemm_guidepost: Tensile is not built here; name its code object in a `guidepost` of your own suite
  tensile_benchmarks: Tensile is not built here; name its code object in a `guidepost` of your own suite

suites:
  # With no tuning flag, so that the chooser's kernels are the ones timed.
  headline:
    - {M: 3072, N: 4096, K: 4096}
    - {M: 7680, N: 8448, K: 8448, hgemm: true, trans_B: T}
    - {from: _mxfp4_problem}
  quick:
    - {M: 1024, N: 1024, K: 256, hgemm: true, trans_A: T}
    - {M: 512, N: 512, K: 256}
  skinny:
    - {M: [16, 128], N: 8192, K: 8192, trans_A: T, beta: 0,
       type_A: bf16, type_B: bf16, type_C: bf16, type_D: bf16}
  quantised:
    - {from: _layer, type_A: fp8, scaleType_A: float, scaleBlock_A: 128x128,
       type_B: fp8, scaleType_B: float, scaleBlock_B: 1x128}
    - {from: _layer, type_A: uint4, scaleType_A: bf16, scaleBlock_A: 1x128, zeroType_A: uint8}
    - {from: _layer, type_A: fp4, scale_A: Separate}
  attention:
    - {kind: attention, batch: 4, keys: 4096, each: [{}, {causal: true}, {causal: true, softcap: 50},
                                                     {causal: true, head_size: 64}]}
    - {kind: attention, kv_heads: 8, causal: true, each: [{keys: 16384}, {batch: 16, keys: 1024}]}
    - {kind: attention, batch: 2, heads: 16, keys: 8192, head_size: 256, causal: true}
    - {kind: attention, kv_heads: 8, page_size: 16,
       each: [{keys: 32768}, {batch: 32, keys: 4096}, {batch: 128, keys: 1024},
              {batch: 32, keys: 4096, fp8_cache: true}]}
  _layer:
    - {M: 8192, N: [16, 2048], K: 8192, trans_A: T, beta: 0, type_B: bf16, type_C: bf16, type_D: bf16}

  # AITER's D is row-major, so its A and M are our B and N. Each argument starts a 16-byte slot.
  aiter_guidepost:
    - {M: 4096, N: 4096, K: 4096, arch: gfx950, trans_A: T, alpha: 1, beta: 0,
       type_A: bf16, type_B: bf16, type_C: bf16, type_D: bf16,
       guidepost: {
         name: AITER 256x256,
         code_object: $ROCROLLER_AITER_DIR/hsa/gfx950/bf16gemm/bf16gemm_bf16_tn_256x256.co,
         grid: [M / 256, ceil(N / 256)], block: 256, bytes: 352,
         args: {0: D, 32: B, 48: A, 64: "f32: alpha", 96: 2 * ldd, 128: 2 * ldd, 160: 2 * ldb,
                192: 2 * lda, 224: N, 240: M, 256: K, 272: 1, 288: 1}}}

  # The original's suites, on its defaults.
  _original:
    - {M: 1024, N: 1024, K: 1024, wgts: 64x64x64, wgs: 128x2, prefetch: true, prefetchInFlight: 2,
       prefetchMixMemOps: false, num_warmup: 1, num_outer: 1, num_inner: 10}
  _float: [{from: _original, M: 3072, N: 4096, K: 4096}]
  _half: [{from: _original, M: 7680, N: 8448, K: 8192, hgemm: true}]
  _half_nt: [{from: _half, K: 8448, trans_B: T}]
  _half_tiles:
    - _half
    - {from: _half, wgts: 128x256x16, each: [{wgs: [128x2, 64x4]}, {trans_B: T, prefetchLDSFactor: 2}]}

  all: [sgemm, hgemm, hgemm_no_store_LDS, streamk, streamk_sweep, scalar_is_zero, codegen]
  sgemm: [{from: _float, wgts: [64x64x64, 128x64x16]}]
  hgemm:
    - _half_tiles
    - {from: _half, trans_A: [N, T], trans_B: [N, T]}
    - _half_nt
    - {from: _half_nt, wgts: 128x256x16, each: [{wgs: [256x1, 128x2, 64x4]}, {prefetchLDSFactor: 2}]}
    - from: _half_nt
      scheduler: [Priority, Cooperative, Sequential]
      each:
        - {M: 3840, N: 4224, K: 4224, wgts: 128x128x32, betaInFma: [true, false]}
        - {M: 1024, N: 50304, K: 8192, wgts: 128x128x32, betaInFma: [true, false]}
        - {M: 8448, N: 8448, K: 128, wgts: 128x256x16}
        - {K: 8192, wgts: 128x256x16, wgs: 256x1}
  hgemm_no_store_LDS: [{from: _half_nt, K: [8448, 8192], wgts: 128x256x16, storeLDS_D: false}]
  _streams: [{from: _half_nt, prefetch: false, streamK: true, streamKTwoTile: [true, false]}]
  streamk:
    - {from: _float, trans_B: T, prefetch: false, streamK: true, streamKTwoTile: [true, false]}
    - {from: _streams, K: [8448, 8192], wgts: 128x256x16}
  streamk_sweep: [{from: _streams, mac_m: [64, 128], mac_n: [64, 128, 256], mac_k: [16, 32, 64]}]
  scalar_is_zero: [{from: [sgemm, _half_tiles], beta: 0}]
  codegen: [{kind: codegen, instCount: 40000, instructions: [comments, simple_mi, complex_mi_with_coop]}]

  unit:
    - {from: _original, K: 128, num_inner: 1, hgemm: [false, true]}
    - tail_loop_reproducer
  tail_loop_reproducer: [{from: _original, M: 64, N: 128, K: 8, trans_A: T, mi: 32x32x2x1, mac_k: 8}]
  visualizer:
    - {from: _half_nt, M: 512, N: 768, K: 512, wgts: 128x256x16, wgs: 256x1, storeLDS_D: false,
       prefetch: false, visualize: true}
  guidepost_1: [{from: _half_nt, wgts: 128x256x16, prefetchLDSFactor: 2}]
  guidepost_2: [{from: guidepost_1, K: 8192}]
  hgemm_guideposts: [guidepost_1, guidepost_2]
  hgemm_tensile_guidepost: [_half_nt]

  all_gfx120X: [hgemm_gfx120X, codegen]
  hgemm_gfx120X:
    - {from: _half, arch: gfx1201, mi: 16x16x16, wgs: 64x2, prefetch: false, trans_A: [N, T],
       trans_B: [N, T], scheduler: [Priority, Cooperative, Sequential],
       each: [{type_acc: [half, float]},
              {type_A: bf16, type_B: bf16, type_C: bf16, type_D: bf16, type_acc: bf16},
              {type_A: [fp8, bf8], type_B: [fp8, bf8], type_C: float, type_D: float}]}
  unit_gfx120X:
    - {from: _original, arch: gfx1201, K: 128, mi: 16x16x16, num_inner: 1,
       each: [{hgemm: true}, {type_A: bf16, type_B: bf16}]}

  _gfx950: [{from: _original, arch: gfx950, wgs: 256x1, M: 256, N: 256, K: 512, trans_A: T}]
  _every_order: [{from: _gfx950, trans_A: [N, T], trans_B: [N, T]}]
  f16gemm: [f16gemm_16x16x32_fp16, f16gemm_32x32x16_fp16]
  f16gemm_16x16x32_fp16: [{from: _every_order, hgemm: true, M: 128, N: 128, K: 256, wgts: 64x64x32, mi: 16x16x32}]
  f16gemm_32x32x16_fp16: [{from: _every_order, hgemm: true, K: 128, wgts: 128x128x16, mi: 32x32x16}]
  bf16gemm_16x16x8: [{from: _original, arch: gfx90a, type_A: bf16, type_B: bf16, wgs: 128x1, mac_n: 16, mi: 16x16x8}]
  bf16gemm_32x32x4: [{from: bf16gemm_16x16x8, mac_n: 64, mi: 32x32x4}]
  bf16bf16gemm_16x16x8: [{from: bf16gemm_16x16x8, type_C: bf16, type_D: bf16}]
  bf16bf16gemm_32x32x4: [{from: bf16gemm_32x32x4, type_C: bf16, type_D: bf16}]
  f8gemm: [{from: _original, type_A: fp8, type_B: fp8, mac_n: 16, wgs: 256x1}]

  _16x16x128: [{from: _every_order, wgts: 64x64x128, mi: 16x16x128}]
  _32x32x64: [{from: _every_order, wgts: 128x128x64, mi: 32x32x64}]
  f8gemm_f8f6f4: [f8gemm_32x32x64_f8f6f4, f8gemm_16x16x128_f8f6f4]
  f6gemm_f8f6f4: [f6gemm_32x32x64_f8f6f4, f6gemm_16x16x128_f8f6f4]
  f4gemm_f8f6f4: [f4gemm_32x32x64_f8f6f4, f4gemm_16x16x128_f8f6f4]
  f8gemm_16x16x128_f8f6f4: [{from: _16x16x128, each: [{type_A: fp8, type_B: fp8}, {type_A: bf8, type_B: bf8}]}]
  f6gemm_16x16x128_f8f6f4: [{from: _16x16x128, each: [{type_A: fp6, type_B: fp6}, {type_A: bf6, type_B: bf6}]}]
  f4gemm_16x16x128_f8f6f4: [{from: _16x16x128, type_A: fp4, type_B: fp4}]
  f8gemm_32x32x64_f8f6f4: [{from: _32x32x64, each: [{type_A: fp8, type_B: fp8}, {type_A: bf8, type_B: bf8}]}]
  f6gemm_32x32x64_f8f6f4: [{from: _32x32x64, each: [{type_A: fp6, type_B: fp6}, {type_A: bf6, type_B: bf6}]}]
  f4gemm_32x32x64_f8f6f4: [{from: _32x32x64, type_A: fp4, type_B: fp4}]
  mixedgemm_f8f6f4: [gemm_mixed_16x16x128_f8f6f4, gemm_mixed_32x32x64_f8f6f4]
  gemm_mixed_16x16x128_f8f6f4:
    - {from: _16x16x128_TN, type_A: [fp8, bf8, fp6, bf6, fp4], type_B: [fp8, bf8, fp6, bf6, fp4]}
  gemm_mixed_32x32x64_f8f6f4: [{from: gemm_mixed_16x16x128_f8f6f4, wgts: 128x128x64, mi: 32x32x64}]
  _narrow_types: [f8gemm_16x16x128_f8f6f4_TN, f6gemm_16x16x128_f8f6f4_TN, f4gemm_16x16x128_f8f6f4_TN]
  gemm_f8f6f4_different_macrotiles:  # those of its tiles that fit one wave with every type
    - from: _narrow_types
      wgs: 64x1
      each:
        - {wgts: [32x32x256, 32x64x256, 64x32x256]}
        - {wgts: [64x64x128, 64x128x128, 128x64x128], mi: 32x32x64}
  gemm_f8f6f4_test_prefetch:
    - {from: _narrow_types, prefetchLDSFactor: 2, each: [{wgts: 64x64x256}, {wgts: 128x128x128, mi: 32x32x64}]}

  _mxfp4_problem:
    - {arch: gfx950, M: 4096, N: 4096, K: 32768, trans_A: T, type_A: fp4, type_B: fp4, type_C: half,
       type_D: half, scale_A: Separate, scale_B: Separate}
  fp4_target:
    - {from: _mxfp4_problem, wgts: 256x256x128, mi: 32x32x64x1, mxlds: AB, prefetch: true,
       prefetchInFlight: 2, prefetchLDSFactor: 2, prefetchMixMemOps: false,
       num_warmup: 1000, num_outer: 1, num_inner: 1000}
  fp4_target_d2lds_mi32x32x64_pf2x1: [{from: fp4_target, d2lds: AB, prefetchLDSFactor: 1}]
  fp4_target_d2lds_mi32x32x64_pf4x1:
    - {from: fp4_target_d2lds_mi32x32x64_pf2x1, beta: 0, mxlds: "", storeLDS_D: false,
       prefetchInFlight: 4, prefetchMixMemOps: true, swizzleScale: true, prefetchScale: true}
  fp4_target_d2lds_mi16x16x128_pf4x1: [{from: fp4_target_d2lds_mi32x32x64_pf4x1, mi: 16x16x128x1}]
  fp4_no_scale_target_d2lds_mi16x16x128_pf4x1:
    - {from: fp4_target_d2lds_mi16x16x128_pf4x1, scale_A: None, scale_B: None, swizzleScale: false,
       prefetchScale: false}
  fp4_target_d2lds_mi32x32x64_pf4x1_sweep_wgms: [fp4_target_d2lds_mi32x32x64_pf4x1_wgms]
  fp4_target_sweep_wgms: [fp4_no_scale_target_d2lds_mi16x16x128_pf4x1_wgms]
  _fp4_direct:
    - fp4_target_d2lds_mi32x32x64_pf2x1
    - fp4_target_d2lds_mi32x32x64_pf4x1
    - fp4_target_d2lds_mi16x16x128_pf4x1
    - fp4_no_scale_target_d2lds_mi16x16x128_pf4x1
  fp4_kernels: [fp4_target, _fp4_direct]
  fp4_kernels_no_wgm: [fp4_kernels]
  fp4_kernels_wgm: [_fp4_direct_wgm]
  generate_gfx950: [fp4_kernels]
