format: 1
suites:
  layers:
    - {name: up, M: [16, 256], N: 8192, K: 2048, hgemm: true, trans_A: T}
    - {from: sgemm, beta: 0}
  peers:
    - M: 256
      N: 256
      K: 256
      guidepost:
        code_object: theirs.co
        grid: [ceil(M / 16), ceil(N / 16)]
        block: [16, 16]
        args: [D, A, B, C, M, N, K, "f32: alpha", "f32: beta"]
  stress:
    - {kind: codegen, instCount: 1000, instructions: comments}
