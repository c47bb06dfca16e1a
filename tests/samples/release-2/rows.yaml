format: 1
arguments:
- {name: x, type: f16, axes: mn, unit: n, align: 16}
- {name: weight, type: f16, axes: n, unit: n, align: 16}
- {name: out0, type: fp8, axes: mn, unit: n, align: 16}
- {name: out1, type: f32, axes: mn, unit: m, align: 4, block: 128}
- {name: x_shape_1, type: f32}
operations:
- {op: load, type: f16, source: x}
- op: convert
  type: f32
  of: [0]
- {op: constant, type: f32, source: 1065353216}
- op: mul
  type: f32
  of: [1, 1]
- op: reduce
  type: f32
  of: [3]
  source: add
- {op: scalar, type: f32, source: x_shape_1}
- op: div
  type: f32
  of: [4, 5]
- {op: constant, type: f32, source: 897988541}
- op: add
  type: f32
  of: [6, 7]
- op: sqrt
  type: f32
  of: [8]
- op: div
  type: f32
  of: [2, 9]
- op: mul
  type: f32
  of: [1, 10]
- {op: load, type: f16, source: weight}
- op: convert
  type: f32
  of: [12]
- op: mul
  type: f32
  of: [11, 13]
- op: bitcast
  type: u32
  of: [14]
- {op: constant, type: u32, source: 2147483647}
- op: and
  type: u32
  of: [15, 16]
- op: reduce_blocks
  type: u32
  of: [17]
  source: [maximum, 128]
- {op: constant, type: u32, source: 2139095040}
- op: lt
  type: bool
  of: [18, 19]
- {op: constant, type: u32, source: 4294967295}
- {op: constant, type: u32, source: 0}
- op: select
  type: u32
  of: [20, 21, 22]
- op: and
  type: u32
  of: [15, 23]
- op: bitcast
  type: f32
  of: [24]
- {op: constant, type: u32, source: 562036736}
- op: maximum
  type: u32
  of: [18, 26]
- {op: constant, type: u32, source: 1065353216}
- op: select
  type: u32
  of: [20, 27, 28]
- op: bitcast
  type: f32
  of: [29]
- {op: constant, type: f32, source: 1138753536}
- op: rounded_div
  type: f32
  of: [30, 31]
- op: rounded_div
  type: f32
  of: [25, 32]
- op: encode
  type: fp8
  of: [33]
- {op: constant, type: f32, source: 2143289344}
- op: select
  type: f32
  of: [20, 32, 35]
outputs:
- {name: out0, value: 34}
- {name: out1, value: 36}
