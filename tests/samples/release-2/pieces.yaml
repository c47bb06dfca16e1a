format: 1
arguments:
- {name: x, type: f16, axes: mn, unit: n, align: 16}
- {name: positions, type: i64, axes: m, unit: m, align: 8}
- {name: table, type: f16, axes: nt, unit: n, align: 16}
- {name: x_2, type: f16, axes: mn, unit: n, align: 16}
- {name: out0, type: f16, axes: mn, unit: n, align: 16}
- {name: out1, type: f16, axes: mn, unit: n, align: 16}
operations:
- {op: load, type: f16, source: x}
- op: convert
  type: f32
  of: [0]
- {op: load, type: i64, source: positions}
- op: word
  type: i32
  of: [2]
  source: 1
- {op: constant, type: i32, source: 0}
- op: eq
  type: bool
  of: [3, 4]
- op: word
  type: i32
  of: [2]
  source: 0
- {op: constant, type: i32, source: 4294967295}
- op: select
  type: i32
  of: [5, 6, 7]
- op: gather
  type: f16
  of: [8]
  source: table
- op: convert
  type: f32
  of: [9]
- op: mul
  type: f32
  of: [1, 10]
- {op: load, type: f16, source: x_2}
- op: convert
  type: f32
  of: [12]
- op: sub
  type: f32
  of: [11, 13]
- op: convert
  type: f16
  of: [14]
- op: mul
  type: f32
  of: [13, 10]
- op: add
  type: f32
  of: [16, 1]
- op: convert
  type: f16
  of: [17]
outputs:
- {name: out0, value: 15}
- {name: out1, value: 18}
