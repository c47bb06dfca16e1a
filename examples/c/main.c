/* Runs an exported kernel with no Python, and checks its results.
 *
 *   python export.py build gfx942
 *   cc main.c -Ibuild -I/opt/rocm/include -L/opt/rocm/lib -lamdhip64 -o build/main && build/main
 */
#include <stdio.h>
#include <stdlib.h>

#include "layer.h"

enum { M = 3, N = 16, K = 256, GROUP = 128 };

#define CHECK(call)                                                    \
    do {                                                               \
        hipError_t error = (call);                                     \
        if (error != hipSuccess) {                                     \
            fprintf(stderr, "%s failed with %d\n", #call, (int)error); \
            exit(1);                                                   \
        }                                                              \
    } while (0)

/* A bf16 is the upper half of a float. This rounds to the nearest, and in a tie to the even one. */
static uint16_t to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static void* on_device(const void* values, size_t size) {
    void* address;
    CHECK(hipMalloc(&address, size));
    CHECK(hipMemcpyWithStream(address, values, size, hipMemcpyHostToDevice, NULL));
    return address;
}

/* Small whole numbers, so that every sum is exact. */
static int x_at(int m, int k) { return (m + k) % 5 - 2; }
static int code_at(int n, int k) { return (n * k + k / 3) % 16 - 8; }
static int scale_at(int n, int k) { return 1 + (n + k / GROUP) % 2; }

int main(void) {
    static uint16_t x[M][K], bias[N], out[M][N];
    static uint8_t codes[N][K / 2];
    static float scales[K / GROUP][N];
    for (int n = 0; n < N; n++) bias[n] = to_bf16(n);
    for (int k = 0; k < K; k++) {
        for (int m = 0; m < M; m++) x[m][k] = to_bf16(x_at(m, k));
        for (int n = 0; n < N; n++) {
            codes[n][k / 2] |= (code_at(n, k) & 15) << k % 2 * 4;
            scales[k / GROUP][n] = scale_at(n, k);
        }
    }

    /* Strides count elements, so a row of codes has a stride of K, though it takes K / 2 bytes. */
    layer_args args = {
        .m = M, .n = N, .k = K,
        .x_data = on_device(x, sizeof x), .x_stride_m = K,
        .w_data = on_device(codes, sizeof codes), .w_stride_n = K,
        .w_scales_data = on_device(scales, sizeof scales), .w_scales_stride_k = N,
        .bias_data = on_device(bias, sizeof bias),
        .out_data = on_device(out, sizeof out), .out_stride_m = N,
    };
    if (!layer_supports(&args)) {
        fprintf(stderr, "the kernel needs %s\n", layer_why_not(&args));
        return 1;
    }

    void* workspace = NULL; /* zeroed once, it serves all later launches on the same stream */
    size_t bytes = layer_workspace_bytes(&args);
    if (bytes) {
        CHECK(hipMalloc(&workspace, bytes));
        CHECK(hipMemsetAsync(workspace, 0, bytes, NULL));
    }
    CHECK(layer_launch(&args, workspace, NULL));
    CHECK(hipMemcpyWithStream(out, args.out_data, sizeof out, hipMemcpyDeviceToHost, NULL));

    int right = 0;
    for (int m = 0; m < M; m++) {
        for (int n = 0; n < N; n++) {
            int sum = n;
            for (int k = 0; k < K; k++) sum += x_at(m, k) * code_at(n, k) * scale_at(n, k);
            right += out[m][n] == to_bf16(sum > 0 ? sum : 0);
        }
    }
    printf("%d of %d results are right\n", right, M * N);
    return right != M * N;
}
