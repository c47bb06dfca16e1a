format: 1
arguments:
- name: x
  type: f16
  axes: [m0, k]
  unit: k
  align: 16
- {name: w, type: f16, axes: bnk, unit: k, align: 16}
- {name: offsets, type: i32, axes: b, unit: null, align: 4}
- {name: ids, type: i32, axes: m, unit: m, align: 4}
- {name: out, type: f16, axes: mn, unit: n, align: 16}
operations:
- {op: load, type: i32, source: ids}
- op: product
  type: f32
  source:
  - [x, null]
  - [w, null]
- op: convert
  type: f16
  of: [1]
groups: {ends: offsets, rows: 0, fills: true}
outputs:
- {name: out, value: 2}
