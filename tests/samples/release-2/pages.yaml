format: 1
arguments:
- {name: q, type: f16, axes: ihd, unit: d, align: 16}
- name: k
  type: f16
  axes: [page, slot, kv, d]
  unit: d
  align: 16
- name: v
  type: f16
  axes: [page, slot, kv, e]
  unit: e
  align: 16
- {name: table, type: i32, axes: bj, unit: j, align: 4}
- {name: lengths, type: i32, axes: b, unit: null, align: 4}
- {name: sinks, type: f32, axes: h, unit: h, align: 4}
- {name: out, type: f16, axes: ihe, unit: e, align: 16}
- {name: score_scale, type: f32}
operations:
- {op: scalar, type: f32, source: score_scale}
- {op: constant, type: f32, source: 1084227584}
- {op: score, type: f32}
- {op: constant, type: f32, source: 1045220557}
- op: mul
  type: f32
  of: [2, 3]
- op: tanh
  type: f32
  of: [4]
- op: mul
  type: f32
  of: [1, 5]
- {op: index, type: i32, source: h}
- op: gather
  type: f32
  of: [7]
  source: sinks
attention:
  q: q
  k: k
  v: v
  out: out
  depths: [16, 16]
  scale: 0
  causal: true
  window: 20
  score: 6
  sinks: 8
  slots: 16
  table: table
  lengths: lengths
