// Each workgroup of 256 sums one row through LDS.
// rocroller run reduction.mlir --grid 4 --block 256 rows.npy sums.npy=f32:4
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @row_sums(%rows: memref<4x256xf32>, %sums: memref<4xf32>)
        workgroup(%shared: memref<256xf32, #gpu.address_space<workgroup>>) kernel {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c8 = arith.constant 8 : index
      %c128 = arith.constant 128 : index
      %row = gpu.block_id x
      %t = gpu.thread_id x
      %own = memref.load %rows[%row, %t] : memref<4x256xf32>
      memref.store %own, %shared[%t] : memref<256xf32, #gpu.address_space<workgroup>>
      scf.for %round = %c0 to %c8 step %c1 {
        gpu.barrier
        %width = arith.shrui %c128, %round : index
        %active = arith.cmpi ult, %t, %width : index
        scf.if %active {
          %other = arith.addi %t, %width : index
          %x = memref.load %shared[%t] : memref<256xf32, #gpu.address_space<workgroup>>
          %y = memref.load %shared[%other] : memref<256xf32, #gpu.address_space<workgroup>>
          %z = arith.addf %x, %y : f32
          memref.store %z, %shared[%t] : memref<256xf32, #gpu.address_space<workgroup>>
        }
      }
      %first = arith.cmpi eq, %t, %c0 : index
      scf.if %first {
        %total = memref.load %shared[%c0] : memref<256xf32, #gpu.address_space<workgroup>>
        memref.store %total, %sums[%row] : memref<4xf32>
      }
      gpu.return
    }
  }
}
