format: 1
arguments:
- {name: x, type: fp8, axes: mk, unit: k, align: 16}
- name: w
  type: fp4
  axes: nk
  unit: k
  align: 16
  blocking:
  - 16
  - 32
  - - [k, 1, 32]
    - [row, 1, 16]
- name: w_scales
  type: e8m0
  axes: nk
  unit: k
  align: 8
  blocking:
  - 32
  - 8
  - - [row, 16, 2]
    - [k, 4, 2]
    - [row, 1, 16]
    - [k, 1, 4]
- {name: bias, type: bf16, axes: n, unit: n, align: 16}
- {name: out, type: bf16, axes: mn, unit: n, align: 16}
- {name: alpha, type: f32}
operations:
- {op: scalar, type: f32, source: alpha}
- op: product
  type: f32
  source:
  - [x, null]
  - [w, w_scales]
- op: mul
  type: f32
  of: [0, 1]
- {op: load, type: bf16, source: bias}
- op: convert
  type: f32
  of: [3]
- op: add
  type: f32
  of: [2, 4]
- {op: constant, type: f32, source: 1065353216}
- op: sub
  type: f32
  of: [5, 6]
- op: silu
  type: f32
  of: [7]
- op: convert
  type: bf16
  of: [8]
outputs:
- {name: out, value: 9}
