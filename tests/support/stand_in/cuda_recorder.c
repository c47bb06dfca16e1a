/* The few calls of CUDA's driver that an exported header makes. They print what they are given. */
#include <cuda.h>
#include <stdio.h>
#include <string.h>

extern const int parameter_bytes[]; /* with 0 for a tensor map, and -1 after the last */

CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) {
    return *value = 132, CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option* options,
                           void** values, unsigned count, CUlibraryOption* library_options,
                           void** library_values, unsigned library_count) {
    printf("code %zu\n", strlen(code));
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
    return *kernel = (CUkernel)name, CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute name, int value, CUkernel kernel, CUdevice on) {
    printf("shared %d\n", value);
    return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    printf("map %zu", (size_t)address);
    for (unsigned i = 0; i < rank; i++) printf(" %zu", (size_t)extents[i]);
    for (unsigned i = 0; i + 1 < rank; i++) printf(" %zu", (size_t)strides[i]);
    for (unsigned i = 0; i < rank; i++) printf(" %u", box[i]);
    printf("\n");
    return (size_t)map % 64 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
    printf("launch %s %u %u", (const char*)function, config->gridDimX, config->blockDimX);
    for (int i = 0; parameter_bytes[i] >= 0; i++) {
        size_t value = 0;
        memcpy(&value, parameters[i], parameter_bytes[i]);
        if (parameter_bytes[i]) printf(" %zu", value);
    }
    printf("\n");
    return CUDA_SUCCESS;
}
