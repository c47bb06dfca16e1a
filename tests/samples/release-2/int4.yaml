format: 1
arguments:
- {name: x, type: f16, axes: mk, unit: k, align: 16}
- {name: w, type: u4, axes: nk, unit: k, align: 16}
- {name: w_scales, type: f16, axes: nk, unit: k, align: 2}
- {name: w_zeros, type: u8, axes: nk, unit: k, align: 1}
- {name: out, type: f16, axes: mn, unit: n, align: 16}
operations:
- op: product
  type: f32
  source:
  - [x, null]
  - - w
    - w_scales
    - [1, 64]
    - w_zeros
- op: convert
  type: f16
  of: [0]
outputs:
- {name: out, value: 1}
