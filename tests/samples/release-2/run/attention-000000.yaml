problem: {heads: 2, keys: 64, head_size: 32, page_size: 16, softcap: 30, arch: gfx942}
solution:
  tile: [16, 64, 1]
  waves: [1, 4]
  k_waves: 1
  instruction: null
  load_a: lds
  load_b: lds
  load_scale_a: registers
  load_scale_b: registers
  stages: 1
  prefetch: 0
  lds_prefetch: 3
  scale_tiles: 1
  interleave: false
  ping_pong: false
  swizzle: false
  wide_stores: false
  store_lds: false
  scheduler: Priority
  group_axis: m
  group_size: 0
  xcds: 0
  split_k: 1
  stream_k: None
  persistent: false
  overlap_tiles: false
  workgroups: 0
  cluster: [1, 1]
  split_in_cluster: false
  launch_next: false
  workgroup_size: null
  nontemporal_a: true
  nontemporal_b: true
  prefetch_vectors: false
  deferred_stores: 0
  stagger: 1
  pad_a: false
  pad_b: false
  fixed_order: false
kernelExecute: [5429]
timing: modelled
correct: true
rnorm: 0.00220845670340051
