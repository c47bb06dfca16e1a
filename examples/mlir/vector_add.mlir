// rocroller run vector_add.mlir
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @add(%a: memref<?xf32>, %b: memref<?xf32>, %sum: memref<?xf32>) kernel {
      %c0 = arith.constant 0 : index
      %i = gpu.global_id x
      %n = memref.dim %sum, %c0 : memref<?xf32>
      %inside = arith.cmpi ult, %i, %n : index
      scf.if %inside {
        %x = memref.load %a[%i] : memref<?xf32>
        %y = memref.load %b[%i] : memref<?xf32>
        %z = arith.addf %x, %y : f32
        memref.store %z, %sum[%i] : memref<?xf32>
      }
      gpu.return
    }
  }

  func.func @main() {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c2 = arith.constant 2 : index
    %c4 = arith.constant 4 : index
    %n = arith.constant 6 : index
    %half = arith.constant 0.5 : f32
    %host = memref.alloc(%n) : memref<?xf32>
    scf.for %i = %c0 to %n step %c1 {
      %whole = arith.index_cast %i : index to i32
      %x = arith.sitofp %whole : i32 to f32
      memref.store %x, %host[%i] : memref<?xf32>
    }
    %start = gpu.wait async
    %a, %t0 = gpu.alloc async [%start] (%n) : memref<?xf32>
    %b, %t1 = gpu.alloc async [%t0] (%n) : memref<?xf32>
    %t2 = gpu.memcpy async [%t1] %a, %host : memref<?xf32>, memref<?xf32>
    %t3 = gpu.memset async [%t2] %b, %half : memref<?xf32>, f32
    %t4 = gpu.launch_func async [%t3] @kernels::@add
        blocks in (%c2, %c1, %c1) threads in (%c4, %c1, %c1)
        args(%a : memref<?xf32>, %b : memref<?xf32>, %a : memref<?xf32>)
    %t5 = gpu.memcpy async [%t4] %host, %a : memref<?xf32>, memref<?xf32>
    gpu.wait [%t5]
    %any = memref.cast %host : memref<?xf32> to memref<*xf32>
    call @printMemrefF32(%any) : (memref<*xf32>) -> ()
    return
  }

  func.func private @printMemrefF32(memref<*xf32>)
}
