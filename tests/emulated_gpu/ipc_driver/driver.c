// A stand-in for libcuda, just large enough for UCX's real CUDA transports to run without a GPU.
//
// It has one device. An allocation is a memfd, an IPC handle names that memfd in /proc, and opening
// a handle maps it. So, as on a GPU, a mapping keeps the memory allocated after its owner's death.
// Copies happen at once. The numbers are those of cuda.h.

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500, UNSUPPORTED = 801 };
enum { MEMORY_TYPE_DEVICE = 2 };
enum {
    POINTER_CONTEXT = 1,
    POINTER_MEMORY_TYPE = 2,
    POINTER_BUFFER_ID = 7,
    POINTER_IS_MANAGED = 8,
    POINTER_DEVICE_ORDINAL = 9,
    POINTER_IS_LEGACY_IPC_CAPABLE = 10,
    POINTER_RANGE_START = 11,
    POINTER_RANGE_SIZE = 12,
    POINTER_ALLOWED_HANDLE_TYPES = 14,
    POINTER_MEMPOOL = 17,
};
enum { MAX_RANGES = 256 };

typedef struct { char *start; size_t size; int fd; } Range;
typedef struct { char path[56]; size_t size; } IpcHandle;

static Range ranges[MAX_RANGES];
static int range_count;
static char primary_context;
static _Thread_local int context_depth;

// For the tests to read and set.
int fake_ipc_opens, fake_ipc_mappings, fake_ipc_copies, fake_events_pending;

static Range *range_of(const char *address) {
    for (Range *range = ranges; range < ranges + range_count; range++)
        if (address >= range->start && address < range->start + range->size) return range;
    return NULL;
}

static int map_range(char **address, size_t size, int fd) {
    if (fd < 0 || range_count == MAX_RANGES) return INVALID_VALUE;
    *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    ranges[range_count++] = (Range){*address, size, fd};
    return SUCCESS;
}

int cuMemFree_v2(char *address) {
    Range *range = range_of(address);
    if (!range) return INVALID_VALUE;
    munmap(range->start, range->size);
    close(range->fd);
    range->size = 0;
    return SUCCESS;
}

int cuMemAlloc_v2(char **address, size_t size) {
    int fd = memfd_create("fake-gpu", MFD_CLOEXEC);
    return ftruncate(fd, size) ? INVALID_VALUE : map_range(address, size, fd);
}

int cuMemGetAddressRange_v2(char **start, size_t *size, char *address) {
    Range *range = range_of(address);
    if (!range) return NOT_FOUND;
    if (start) *start = range->start;
    if (size) *size = range->size;
    return SUCCESS;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **values, char *address) {
    Range *range = range_of(address);
    for (unsigned i = 0; i < count; i++) {
        int *narrow = values[i];
        uint64_t *wide = values[i];
        switch (attributes[i]) {
        case POINTER_CONTEXT: *wide = range ? (uintptr_t)&primary_context : 0; break;
        case POINTER_MEMORY_TYPE: *narrow = range ? MEMORY_TYPE_DEVICE : 0; break;
        case POINTER_BUFFER_ID: *wide = range ? range - ranges + 1 : 0; break;
        case POINTER_IS_MANAGED: case POINTER_DEVICE_ORDINAL: *narrow = 0; break;
        case POINTER_IS_LEGACY_IPC_CAPABLE: *narrow = range != NULL; break;
        case POINTER_RANGE_START: *wide = range ? (uintptr_t)range->start : 0; break;
        case POINTER_RANGE_SIZE: *wide = range ? range->size : 0; break;
        case POINTER_ALLOWED_HANDLE_TYPES: case POINTER_MEMPOOL: *wide = 0; break;
        default: return UNSUPPORTED;
        }
    }
    return SUCCESS;
}

int cuPointerGetAttribute(void *value, int attribute, char *address) {
    if (!range_of(address)) return INVALID_VALUE;
    return cuPointerGetAttributes(1, &attribute, &value, address);
}

int cuIpcGetMemHandle(IpcHandle *handle, char *address) {
    Range *range = range_of(address);
    if (!range) return INVALID_VALUE;
    *handle = (IpcHandle){.size = range->size};
    snprintf(handle->path, sizeof handle->path, "/proc/%d/fd/%d", getpid(), range->fd);
    return SUCCESS;
}

int cuIpcOpenMemHandle_v2(char **address, IpcHandle handle, unsigned flags) {
    if (!context_depth) return INVALID_CONTEXT;
    int status = map_range(address, handle.size, open(handle.path, O_RDWR | O_CLOEXEC));
    if (status == SUCCESS) fake_ipc_opens++, fake_ipc_mappings++;
    return status;
}

int cuIpcCloseMemHandle(char *address) {
    if (!context_depth) return INVALID_CONTEXT;
    int status = cuMemFree_v2(address);
    if (status == SUCCESS) fake_ipc_mappings--;
    return status;
}

int cuMemcpyAsync(void *to, const void *from, size_t size, void *stream) {
    memcpy(to, from, size);
    return SUCCESS;
}

// Of UCX's transports, only cuda_ipc calls this one.
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t size, void *stream) {
    fake_ipc_copies++;
    return cuMemcpyAsync(to, from, size, stream);
}

int cuEventQuery(void *event) {
    enum { NOT_READY = 600 };
    return fake_events_pending ? NOT_READY : SUCCESS;
}

int cuStreamAddCallback(void *stream, void (*callback)(void *, int, void *), void *data, int flags) {
    callback(stream, SUCCESS, data);
    return SUCCESS;
}

// A thread has no context until it pushes one, as is true of NIXL's threads on a GPU.
int cuCtxPushCurrent_v2(void *context) { context_depth++; return SUCCESS; }
int cuCtxGetDevice(int *device) { *device = 0; return context_depth ? SUCCESS : INVALID_CONTEXT; }

int cuCtxGetCurrent(void **context) {
    *context = context_depth ? &primary_context : NULL;
    return SUCCESS;
}

int cuCtxPopCurrent_v2(void **context) {
    if (!context_depth) return INVALID_CONTEXT;
    if (context) *context = &primary_context;
    context_depth--;
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0, *is_active = 1;
    return SUCCESS;
}

int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Fake", size); return SUCCESS; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 1, 16); return SUCCESS; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return cuDeviceGetUuid(uuid, device); }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 0; return SUCCESS; }
int cuGetErrorString(int error, const char **text) { *text = "fake error"; return SUCCESS; }
int cuCtxGetId(void *context, uint64_t *id) { *id = 1; return SUCCESS; }

// These answer through their first argument, and ignore the rest.
#define ANSWERS(name, type, value) int name(type *answer) { *answer = value; return SUCCESS; }
ANSWERS(cuCtxGetFlags, unsigned, 0)
ANSWERS(cuDeviceGet, int, 0)
ANSWERS(cuDeviceGetCount, int, 1)
ANSWERS(cuDevicePrimaryCtxRetain, void *, &primary_context)
ANSWERS(cuDeviceTotalMem_v2, size_t, 1ul << 34)
ANSWERS(cuEventCreate, void *, &primary_context)
ANSWERS(cuStreamCreate, void *, &primary_context)

#define RETURNS(name, status) int name(void) { return status; }
RETURNS(cuDevicePrimaryCtxRelease_v2, SUCCESS)
RETURNS(cuEventDestroy_v2, SUCCESS)
RETURNS(cuEventRecord, SUCCESS)
RETURNS(cuInit, SUCCESS)
RETURNS(cuMemHostRegister_v2, SUCCESS)
RETURNS(cuMemHostUnregister, SUCCESS)
RETURNS(cuPointerSetAttribute, SUCCESS)
RETURNS(cuStreamDestroy_v2, SUCCESS)
RETURNS(cuStreamSynchronize, SUCCESS)
RETURNS(cuGetProcAddress_v2, NOT_FOUND)
RETURNS(cuMemCreate, UNSUPPORTED)
RETURNS(cuMemGetAllocationGranularity, UNSUPPORTED)
RETURNS(cuMemRetainAllocationHandle, INVALID_VALUE)

// The same library stands in for NVML, which UCX can do without.
enum { NVML_DRIVER_NOT_LOADED = 9 };
RETURNS(nvmlInit_v2, NVML_DRIVER_NOT_LOADED)
const char *nvmlErrorString(int error) { return "fake error"; }
