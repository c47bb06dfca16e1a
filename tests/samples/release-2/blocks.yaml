format: 1
arguments:
- {name: x, type: fp8, axes: mk, unit: k, align: 16}
- {name: x_scales, type: f32, axes: mk, unit: m, align: 4}
- {name: w, type: fp8, axes: nk, unit: k, align: 16}
- {name: w_scales, type: f32, axes: nk, unit: k, align: 4}
- {name: out, type: bf16, axes: mn, unit: n, align: 16}
operations:
- op: product
  type: f32
  source:
  - - x
    - x_scales
    - [1, 128]
    - null
  - - w
    - w_scales
    - [128, 128]
    - null
- op: convert
  type: bf16
  of: [0]
outputs:
- {name: out, value: 1}
