/* A HIP with two devices, by default gfx942s of six compute units. Device memory is host memory, and
 * each launch goes, byte for byte, to `on_launch`. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define __HIP_PLATFORM_AMD__
#include "hip/hip_runtime_api.h"

struct ihipModule_t { char* image; size_t size; int device; };
struct ihipModuleSymbol_t { hipModule_t module; char* name; };

int (*on_launch)(const char* image, size_t image_size, const char* name, const unsigned* geometry,
                 void* stream, const char* arguments, size_t size, int device);
void (*on_memory)(void* address, size_t size); /* a size of 0 frees */
int capturing, modules_loaded, live_events;
int is_6_0; /* which waits for no stream during a capture */
int xccs;   /* 0 as before HIP 7, which lacks the attribute */

#ifndef ARCH
#define ARCH "gfx942:sramecc+:xnack-"
#define COMPUTE_UNITS 6
#endif

enum { DEVICES = 2, RELAXED = 2, NUMBER_OF_XCCS = 10018 };
static _Thread_local int current, capture_mode;
static int launches;

#define REFUSE_IN_CAPTURE \
    if (capturing && capture_mode != RELAXED) return hipErrorStreamCaptureUnsupported

const char* hipGetErrorName(int code) { return code == 2 ? "hipErrorOutOfMemory" : "hipErrorOther"; }
int hipGetLastError(void) { return 0; }
hipError_t hipGetDevice(int* device) { *device = current; return 0; }

#ifdef ATTACH
/* As a whole machine's HIP, it has the Python that loaded it run ATTACH, which sets the hooks. */
int PyGILState_Ensure(void), PyRun_SimpleString(const char* code);
void PyGILState_Release(int state);

static int attach(void) {
    int state = PyGILState_Ensure(), failed = PyRun_SimpleString(ATTACH);
    PyGILState_Release(state);
    return failed ? hipErrorInvalidDevice : 0;
}
#else
static int attach(void) { return 0; }
#endif

int hipGetDeviceCount(int* count) {
    *count = DEVICES;
    return on_launch ? 0 : attach();
}

int hipSetDevice(int device) {
    if (device < 0 || device >= DEVICES) return hipErrorInvalidDevice;
    current = device;
    return 0;
}

int hipGetDevicePropertiesR0600(char* properties, int device) {
    memset(properties, 0, 1472);
    strcpy(properties, "Stand-in");
    *(int*)(properties + 388) = COMPUTE_UNITS;
    strcpy(properties + 1160, ARCH);
    return 0;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
    if ((int)attribute == NUMBER_OF_XCCS && xccs) {
        *value = xccs;
        return 0;
    }
    *value = COMPUTE_UNITS;
    return attribute == hipDeviceAttributeMultiprocessorCount ? 0 : hipErrorInvalidValue;
}

hipError_t hipMalloc(void** address, size_t size) {
    REFUSE_IN_CAPTURE;
    if (size > 1u << 30 || posix_memalign(address, 256, size)) return hipErrorOutOfMemory;
    memset(*address, 0xff, size);
    on_memory(*address, size);
    return 0;
}

int hipFree(void* address) {
    REFUSE_IN_CAPTURE;
    on_memory(address, 0);
    free(address);
    return 0;
}

hipError_t hipMemsetAsync(void* to, int value, size_t size, hipStream_t stream) {
    memset(to, value, size);
    return 0;
}

hipError_t hipMemcpyWithStream(void* to, const void* from, size_t size, hipMemcpyKind kind,
                               hipStream_t stream) {
    REFUSE_IN_CAPTURE;
    memcpy(to, from, size);
    return kind == 1 || kind == 2 ? 0 : hipErrorInvalidValue;
}

int hipStreamCreateWithFlags(void** stream, unsigned flags) { *stream = malloc(1); return 0; }
int hipStreamDestroy(void* stream) { free(stream); return 0; }

int hipStreamSynchronize(void* stream) {
    REFUSE_IN_CAPTURE;
    return capturing && is_6_0 ? hipErrorStreamCaptureUnsupported : 0;
}

int hipThreadExchangeStreamCaptureMode(int* mode) {
    int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return 0;
}

/* Each launch takes one millisecond. */
int hipEventCreate(int** event) { *event = malloc(sizeof(int)); live_events++; return 0; }
int hipEventDestroy(int* event) { free(event); live_events--; return 0; }
int hipEventRecord(int* event, void* stream) { *event = launches; return 0; }
int hipEventSynchronize(int* event) { return 0; }
int hipEventElapsedTime(float* ms, int* start, int* stop) { *ms = *stop - *start; return 0; }

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
    uint64_t table;
    uint16_t sections;
    memcpy(&table, (const char*)image + 40, sizeof table);
    memcpy(&sections, (const char*)image + 60, sizeof sections);
    size_t size = table + 64 * sections; /* HIP is given no size either */
    *module = malloc(sizeof **module);
    **module = (struct ihipModule_t){memcpy(malloc(size), image, size), size, current};
    modules_loaded++;
    return 0;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
    *function = malloc(sizeof **function);
    **function = (struct ihipModuleSymbol_t){module, strdup(name)};
    return 0;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned lds, hipStream_t stream,
                                 void** parameters, void** extra) {
    hipModule_t module = function->module;
    unsigned geometry[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, lds};
    if (module->device != current) return hipErrorInvalidDevice;
    if (parameters || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER ||
        extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != HIP_LAUNCH_PARAM_END)
        return hipErrorInvalidValue;
    launches++;
    if (!on_launch) return 0;
    return on_launch(module->image, module->size, function->name, geometry, stream, extra[1],
                     *(size_t*)extra[3], current);
}
