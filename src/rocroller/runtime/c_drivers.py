"""The parts of a C header that call HIP, or the CUDA driver. Each is a Template."""

from __future__ import annotations

from typing import NamedTuple


class CDriver(NamedTuple):
    """`queue` ends the launch, which by then has a `grid`, a `block` and any `maps`."""

    title: str
    status: str
    success: str
    refusal: str
    stream: str
    include: str
    counting: str
    loading: str
    queue: str


_HIP = CDriver(
    title="HIP",
    status="hipError_t",
    success="hipSuccess",
    refusal="hipErrorInvalidValue",
    stream="hipStream_t",
    include="""\
/* hipcc names the platform itself. Any other compiler leaves that to the program. */
#if !defined(__HIP_PLATFORM_AMD__) && !defined(__HIP_PLATFORM_NVIDIA__)
#define __HIP_PLATFORM_AMD__
#endif
#include <hip/hip_runtime_api.h>""",
    counting="""\
    int device = 0, count = $compute_units / $counted_as_one;
    if (hipGetDevice(&device) == hipSuccess)
        (void)hipDeviceGetAttribute(&count, hipDeviceAttributeMultiprocessorCount, device);
    return count * $counted_as_one; /* on RDNA, HIP counts pairs */""",
    loading="""\
/* The kernel on the current device, where it is loaded at first use. */
static inline hipError_t ${name}_function(hipFunction_t* function) {
    static hipFunction_t loaded[256];
    int device = 0;
    hipModule_t module;
    hipError_t error = hipGetDevice(&device);
    if (error != hipSuccess) return error;
    if (device < 0 || device >= 256) return hipErrorInvalidDevice;
    *function = __atomic_load_n(&loaded[device], __ATOMIC_ACQUIRE);
    if (*function) return hipSuccess;
    error = hipModuleLoadData(&module, ${name}_code);
    if (error == hipSuccess) error = hipModuleGetFunction(function, module, "$name");
    if (error == hipSuccess) __atomic_store_n(&loaded[device], *function, __ATOMIC_RELEASE);
    return error;
}""",
    queue="""\
    size_t size = $block_bytes;
    void* extra[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, &block, HIP_LAUNCH_PARAM_BUFFER_SIZE, &size,
                     HIP_LAUNCH_PARAM_END};
    hipFunction_t function;
    hipError_t error = ${name}_function(&function);
    if (error != hipSuccess) return error;
    return hipModuleLaunchKernel(
        function, grid[0], grid[1], grid[2], $block, $dynamic_lds, stream, NULL, extra);""",
)

_CUDA = CDriver(
    title="CUDA's driver (-lcuda), with a current context",
    status="CUresult",
    success="CUDA_SUCCESS",
    refusal="CUDA_ERROR_INVALID_VALUE",
    stream="CUstream",
    include="#include <cuda.h>",
    counting="""\
    CUdevice device;
    int count = $compute_units;
    if (cuCtxGetDevice(&device) == CUDA_SUCCESS)
        (void)cuDeviceGetAttribute(&count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    return count;""",
    loading="""\
/* The kernel on the current device, for which the driver compiles its PTX at first use. */
static inline CUresult ${name}_function(CUfunction* function) {
    static CUfunction loaded[256];
    CUdevice device = 0;
    CUlibrary library;
    CUkernel kernel = NULL;
    CUresult error = cuCtxGetDevice(&device);
    if (error != CUDA_SUCCESS) return error;
    if (device < 0 || device >= 256) return CUDA_ERROR_INVALID_DEVICE;
    *function = __atomic_load_n(&loaded[device], __ATOMIC_ACQUIRE);
    if (*function) return CUDA_SUCCESS;
    error = cuLibraryLoadData(&library, ${name}_code, NULL, NULL, 0, NULL, NULL, 0);
    if (error == CUDA_SUCCESS) error = cuLibraryGetKernel(&kernel, library, "$name");
    if (error == CUDA_SUCCESS)
        error = cuKernelSetAttribute(
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, $dynamic_lds, kernel, device);
    if (error != CUDA_SUCCESS) return error;
    *function = (CUfunction)kernel; /* a launch takes it for that of its own context */
    __atomic_store_n(&loaded[device], *function, __ATOMIC_RELEASE);
    return CUDA_SUCCESS;
}""",
    queue="""\
    void* parameters[] = {$parameters};
    CUfunction function;
    CUresult error = ${name}_function(&function);
    if (error != CUDA_SUCCESS) return error;
    /* The kernel itself waits for earlier ones, so it may start before they have ended. */
    CUlaunchAttribute early;
    memset(&early, 0, sizeof early);
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config = {
        grid[0], grid[1], grid[2], $block, $dynamic_lds, stream, &early, 1};
    return cuLaunchKernelEx(&config, function, parameters, NULL);""",
)

BY_DRIVER = {"hip": _HIP, "cuda": _CUDA}

ENCODE_MAP = """\
CUtensorMap map$index __attribute__((aligned(64)));
{
    const cuuint64_t extents[] = {$extents}, strides[] = {$strides};
    const cuuint32_t box[] = {$box}, steps[] = {1, 1, 1, 1, 1};
    const CUresult failure = cuTensorMapEncodeTiled(
        &map$index, $type, $rank, (void*)(uintptr_t)$address, extents, strides, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, $swizzle,
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (failure != CUDA_SUCCESS) return failure;
}"""
