format: 1
arguments:
- {name: x, type: f16, axes: mk, unit: k, align: 16}
- {name: w, type: f16, axes: nk, unit: k, align: 16}
- name: t
  type: f16
  axes: [m, k2]
  unit: k
  align: 16
- name: b
  type: f16
  axes: [n, k2]
  unit: k
  align: 16
- {name: out, type: f16, axes: mn, unit: n, align: 16}
operations:
- op: product
  type: f32
  source:
  - [x, null]
  - [w, null]
- op: product
  type: f32
  source:
  - [t, null]
  - [b, null]
- op: add
  type: f32
  of: [0, 1]
- op: convert
  type: f16
  of: [2]
outputs:
- {name: out, value: 3}
