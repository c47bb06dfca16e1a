/* A CUDA driver of release VERSION, with one H100 PCIe that runs nothing. It has no function that is
 * asked for in the form of a later release. */
#include <string.h>

enum { MULTIPROCESSOR_COUNT = 16, COMPUTE_CAPABILITY_MAJOR = 75, SYMBOL_NOT_FOUND = 1 };

static int succeed(void) { return 0; }
static int count(int* devices) { *devices = 1; return 0; }
static int zero(int* device) { *device = 0; return 0; }
static int name(char* text) { strcpy(text, "Stand-in"); return 0; }

static int attribute(int* value, int which) {
    *value = which == MULTIPROCESSOR_COUNT ? 114 : which == COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
    return 0;
}

/* An event is a number, and the time between two is their difference. */
static int event(long* handle) { static long made; *handle = made += 4; return 0; }
int cuEventElapsedTime(float* ms, long before, long after) { *ms = after - before; return 0; }
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }

static const struct { const char* name; void* function; } FUNCTIONS[] = {
    {"cuDeviceGetCount", count}, {"cuDeviceGet", zero},   {"cuCtxGetDevice", zero},
    {"cuDeviceGetName", name},   {"cuEventCreate", event}, {"cuDeviceGetAttribute", attribute},
    {"cuEventElapsedTime", cuEventElapsedTime},
};

#if VERSION >= 12000
int cuGetProcAddress_v2(const char* wanted, void** function, int version, long flags, int* status) {
    *function = succeed;
    for (size_t i = 0; i < sizeof FUNCTIONS / sizeof *FUNCTIONS; i++)
        if (!strcmp(wanted, FUNCTIONS[i].name)) *function = FUNCTIONS[i].function;
    if (version > VERSION) *function = NULL;
    if (status) *status = *function ? 0 : SYMBOL_NOT_FOUND;
    return 0;
}
#endif
