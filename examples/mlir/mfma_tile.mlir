// d = b @ a.T for one 16x16x16 matrix instruction, on a CDNA chip.
// rocroller run mfma_tile.mlir --block 64 a.npy b.npy d.npy=f32:16x16
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @tile(%a: memref<16x16xf16>, %b: memref<16x16xf16>, %d: memref<16x16xf32>) kernel {
      %c4 = arith.constant 4 : index
      %c16 = arith.constant 16 : index
      %zero = arith.constant dense<0.0> : vector<4xf32>
      %lane = gpu.thread_id x
      %row = arith.remui %lane, %c16 : index
      %group = arith.divui %lane, %c16 : index
      %first = arith.muli %group, %c4 : index
      %x = vector.load %a[%row, %first] : memref<16x16xf16>, vector<4xf16>
      %y = vector.load %b[%row, %first] : memref<16x16xf16>, vector<4xf16>
      %z = amdgpu.mfma 16x16x16 %x * %y + %zero blgp = none
          : vector<4xf16>, vector<4xf16>, vector<4xf32>
      vector.store %z, %d[%row, %first] : memref<16x16xf32>, vector<4xf32>
      gpu.return
    }
  }
}
