/* A stand-in for NVIDIA's driver. It checks arguments as the driver API documents them, and hands
   memory, modules and launches to driver.py. Device 0 is an H100, and device 1 an A100. Each has
   only four multiprocessors, so that small problems are planned as large ones are. */
#include <cuda.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

struct Hooks {
    CUdeviceptr (*allocate)(size_t bytes);
    int (*release)(CUdeviceptr address);
    int (*is_on_device)(CUdeviceptr address);
    int (*load)(const void *image, int capability);
    int (*launch)(const CUlaunchConfig *config, int module, const char *name, void **arguments);
} hooks; /* Null while no test wants a GPU. */

int agree(void) { return 1; } /* A hook that takes no time. */

struct CUctx_st { int capability, multiprocessors, shared_bytes; };
struct CUmod_st { int number; CUcontext context; };
struct CUfunc_st { struct CUmod_st module; char *name; int shared_bytes; };
struct CUkern_st { struct CUfunc_st function; const void *image; };

/* The real one is opaque. ptx/tensor_copies.py reads this. */
struct TensorMap {
    uint64_t base, strides[5];
    uint32_t shape[5], box[5], rank, type, swizzle, fills_with_nan;
};

enum { DEVICES = 2, DEFAULT_SHARED_BYTES = 48 * 1024 };
static struct CUctx_st contexts[DEVICES] = {{90, 4, 232448}, {80, 4, 166912}};
static __thread CUcontext current;
const char *last_error = "no error";

#define CHECK(condition, error) \
    if (!(condition)) return last_error = "the stand-in driver needs " #condition, error
#define NEED(condition) CHECK(condition, CUDA_ERROR_INVALID_VALUE)
#define NEED_DEVICE(device) CHECK(0 <= device && device < DEVICES, CUDA_ERROR_INVALID_DEVICE)
#define NEED_CONTEXT CHECK(current && hooks.launch, CUDA_ERROR_INVALID_CONTEXT)
#define GIVE(place, value) return *(place) = (value), CUDA_SUCCESS

CUresult cuGetErrorString(CUresult error, const char **text) { GIVE(text, last_error); }
CUresult cuDriverGetVersion(int *version) { GIVE(version, CUDA_VERSION); }
CUresult cuInit(unsigned flags) { return hooks.launch ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }

/* Devices and contexts */

CUresult cuDeviceGetCount(int *count) { GIVE(count, hooks.launch ? DEVICES : 0); }
CUresult cuCtxGetCurrent(CUcontext *context) { GIVE(context, current); }
CUresult cuCtxSetCurrent(CUcontext context) { GIVE(&current, context); }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { GIVE(value, 0); }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_SUCCESS; }
CUresult cuCtxSynchronize(void) { return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return CUDA_SUCCESS; }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    GIVE(status, CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuDeviceGet(CUdevice *device, int index) {
    NEED_DEVICE(index);
    GIVE(device, index);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    NEED_DEVICE(device);
    GIVE(context, &contexts[device]);
}

CUresult cuCtxGetDevice(CUdevice *device) {
    NEED_CONTEXT;
    GIVE(device, current - contexts);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    NEED_DEVICE(device);
    CUcontext gpu = &contexts[device];
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: GIVE(value, gpu->capability / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: GIVE(value, gpu->capability % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: GIVE(value, gpu->multiprocessors);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: GIVE(value, gpu->shared_bytes);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
        GIVE(value, gpu->shared_bytes + 1024);
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: GIVE(value, 65536);
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: GIVE(value, 2048);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: GIVE(value, 32);
    default: GIVE(value, 1);
    }
}

/* Memory */

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    NEED_CONTEXT;
    NEED(bytes > 0);
    GIVE(address, hooks.allocate(bytes));
}

CUresult cuMemFree(CUdeviceptr address) {
    NEED(hooks.release(address));
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
    NEED(hooks.is_on_device(to) && hooks.is_on_device(to + bytes - 1));
    memcpy((void *)to, from, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
    NEED(hooks.is_on_device(from) && hooks.is_on_device(from + bytes - 1));
    memcpy(to, (void *)from, bytes);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    NEED(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER && hooks.is_on_device(address));
    GIVE((CUdeviceptr *)value, address);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *result, CUtensorMapDataType type, cuuint32_t rank,
                                void *base, const cuuint64_t *shape, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    static const unsigned sizes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
    NEED((uintptr_t)result % 64 == 0 && (uintptr_t)base % 16 == 0);
    NEED(1 <= rank && rank <= 5 && type < sizeof sizes / sizeof *sizes && !interleave);
    unsigned row_bytes = box[0] * sizes[type];
    NEED(row_bytes % 16 == 0 && (!swizzle || row_bytes <= 16u << swizzle));
    struct TensorMap map = {(uintptr_t)base, {sizes[type]}, {0}, {0}, rank, type, swizzle, fill};
    for (unsigned axis = 0; axis < rank; axis++) {
        NEED(0 < shape[axis] && shape[axis] <= UINT32_MAX);
        NEED(0 < box[axis] && box[axis] <= 256 && steps[axis] == 1);
        NEED(axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40));
        map.shape[axis] = shape[axis];
        map.box[axis] = box[axis];
        if (axis > 0) map.strides[axis] = strides[axis - 1];
    }
    memcpy(result, &map, sizeof map);
    return CUDA_SUCCESS;
}

/* Kernels */

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    NEED_CONTEXT;
    int number = hooks.load(image, current->capability);
    CHECK(number > 0, CUDA_ERROR_NO_BINARY_FOR_GPU);
    *module = malloc(sizeof **module);
    GIVE(*module, ((struct CUmod_st){number, current}));
}

CUresult cuModuleUnload(CUmodule module) {
    free(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = malloc(sizeof **function);
    GIVE(*function, ((struct CUfunc_st){*module, strdup(name), DEFAULT_SHARED_BYTES}));
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    GIVE(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    NEED(attribute <= CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE);
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
    NEED(value <= function->module.context->shared_bytes);
    GIVE(&function->shared_bytes, value);
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

/* A library's kernel has no context. Here it is loaded for the device that sets its attribute. */

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_options,
                           void **jit_values, unsigned jit_count, CUlibraryOption *options,
                           void **values, unsigned count) {
    NEED(jit_count == 0 && count == 0);
    GIVE(library, (CUlibrary)image);
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    *kernel = malloc(sizeof **kernel);
    GIVE(*kernel, ((struct CUkern_st){{{0}, strdup(name), DEFAULT_SHARED_BYTES}, library}));
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
    NEED_DEVICE(device);
    int number = hooks.load(kernel->image, contexts[device].capability);
    CHECK(number > 0, CUDA_ERROR_NO_BINARY_FOR_GPU);
    kernel->function.module = (struct CUmod_st){number, &contexts[device]};
    return cuFuncSetAttribute(&kernel->function, attribute, value);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra) {
    NEED_CONTEXT;
    CHECK(function->module.context == current, CUDA_ERROR_INVALID_HANDLE);
    NEED(0 < config->gridDimX && config->gridDimX <= INT32_MAX);
    NEED(0 < config->gridDimY && config->gridDimY <= 65535);
    NEED(0 < config->gridDimZ && config->gridDimZ <= 65535);
    NEED(config->blockDimX <= 1024 && config->blockDimY == 1 && config->blockDimZ == 1);
    NEED(config->sharedMemBytes <= (unsigned)function->shared_bytes && arguments && !extra);
    int has_run = hooks.launch(config, function->module.number, function->name, arguments);
    return has_run ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra) {
    CUlaunchConfig config = {grid_x,  grid_y,  grid_z,       block_x,
                             block_y, block_z, shared_bytes, stream};
    return cuLaunchKernelEx(&config, function, arguments, extra);
}
