// As much of CUDA's runtime and driver as PyTorch needs to manage memory. Kernels do nothing.
// Streams and copies go to halomem's simulated GPUs, through `__init__.py`.

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

using u64 = uint64_t;
using Forward = u64 (*)(const char* call, u64 gpu, u64 stream, u64 a, u64 b, u64 c);

namespace {

constexpr u64 FAILED = ~0ull;
constexpr int INVALID_VALUE = 1, CAPTURE_INVALIDATED = 901;

Forward forward;
thread_local int gpu;
// The number of each capturing stream's capture.
std::map<u64, u64> captures;
u64 last_capture, broken_capture, next_address = 1ull << 46;

struct Event {
    u64 gpu, stream;
};

int setting(const char* name, int otherwise) {
    const char* value = getenv(name);
    return value ? atoi(value) : otherwise;
}

int send(const char* call, u64 stream, u64 a = 0, u64 b = 0, u64 c = 0) {
    return forward(call, gpu, stream, a, b, c) == FAILED ? INVALID_VALUE : 0;
}

int succeed() { return 0; }

template <class T, class U>
int put(T* to, U value) {
    if (to != nullptr) *to = T(value);
    return 0;
}

}  // namespace

#define DOES_NOTHING(name) \
    int name() { return 0; }
#define SAME_AS(name, other) int name() __attribute__((alias(#other)));
#pragma GCC diagnostic ignored "-Wattribute-alias"

extern "C" {

void connect_fake(Forward to) { forward = to; }

// The driver.

int cuDriverGetVersion(int* version) { return put(version, setting("FAKE_DRIVER", 13020)); }
int cuDeviceGetCount(int* count) { return put(count, 2); }
int cuDeviceGet(int* device, int ordinal) { return put(device, ordinal); }
int cuDeviceGetName(char* name, int size) { return snprintf(name, size, "Fake GPU") < 0; }
int cuDeviceGetPCIBusId(char* name, int size) { return snprintf(name, size, "0:0:0.0") < 0; }
int cuDeviceTotalMem_v2(u64* size) { return put(size, 1ull << 28); }
int cuDeviceCanAccessPeer(int* can) { return put(can, setting("FAKE_LINKED", 1)); }
int cuDevicePrimaryCtxGetState(int, unsigned*, int* is_active) { return put(is_active, 1); }
int cuCtxGetCurrent(u64* context) { return put(context, 1); }
DOES_NOTHING(cuInit)
DOES_NOTHING(cuMemFree_v2)

int cuDeviceGetAttribute(int* value, int attribute) {
    constexpr int MAJOR = 75, MINOR = 76, HAS_VIRTUAL_MEMORY = 102;
    if (attribute == MAJOR) return put(value, setting("FAKE_CAPABILITY", 9));
    if (attribute == HAS_VIRTUAL_MEMORY) return put(value, setting("FAKE_VIRTUAL_MEMORY", 1));
    return put(value, attribute == MINOR);
}

int cuMemAlloc_v2(u64* address, u64 size) { return put(address, (next_address += size) - size); }
SAME_AS(cuMemAddressReserve, cuMemAlloc_v2)

// A simulated page's file holds its name, which stands for the page here.
int cuMemImportFromShareableHandle(u64* page, u64 file) { return pread(file, page, 8, 0) != 8; }
int cuMemMap(u64 address, u64 size, u64, u64 page) { return send("map", 0, address, size, page); }

int cudaGetDriverEntryPoint(const char* name, void** function, u64, int* found) {
    const std::map<std::string, void*> known = {
        {"cuMemAddressReserve", (void*)cuMemAlloc_v2},
        {"cuMemImportFromShareableHandle", (void*)cuMemImportFromShareableHandle},
        {"cuMemMap", (void*)cuMemMap},
    };
    *function = known.count(name) ? known.at(name) : (void*)succeed;
    return put(found, 0);
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, u64, int* found) {
    return cudaGetDriverEntryPoint(name, function, 0, found);
}

// Devices.

SAME_AS(cudaDriverGetVersion, cuDriverGetVersion)
SAME_AS(cudaGetDeviceCount, cuDeviceGetCount)
SAME_AS(cudaDeviceCanAccessPeer, cuDeviceCanAccessPeer)
int cudaGetDevice(int* device) { return put(device, gpu); }
int cudaSetDevice(int device) { return put(&gpu, device); }
int cudaMemGetInfo(u64* free, u64* total) { return put(free, 0) + cuDeviceTotalMem_v2(total); }
int cudaDeviceSynchronize() { return send("synchronize", 0); }
DOES_NOTHING(cudaDeviceEnablePeerAccess)
DOES_NOTHING(cudaGetLastError)
DOES_NOTHING(cudaPeekAtLastError)

// The fields that PyTorch reads lie at the same places in CUDA 12 and 13, up to the capability.
int cudaGetDeviceProperties(char* properties) {
    constexpr int TOTAL_MEMORY = 288, SIZE_LIMITS = 304, REST = 344, SMALLEST_SIZE = 1000;
    memset(properties, 0, SMALLEST_SIZE);
    cuDeviceGetName(properties, 256);
    cuDeviceTotalMem_v2(reinterpret_cast<u64*>(properties + TOTAL_MEMORY));
    for (int at = SIZE_LIMITS; at < 440; at += 4) {
        put(reinterpret_cast<int*>(properties + at), at < REST ? 1024 : 9);
    }
    return 0;
}
SAME_AS(cudaGetDeviceProperties_v2, cudaGetDeviceProperties)

// Streams, events and copies.

int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return put(least, 0) + put(most, -1); }
int cudaStreamCreateWithPriority(u64* stream) {
    return put(stream, forward("create_stream", gpu, 0, 0, 0, 0));
}

int cudaStreamSynchronize(u64 stream) {
    if (captures.count(stream) == 0) return cudaDeviceSynchronize();
    broken_capture = captures[stream];
    return CAPTURE_INVALIDATED;
}

int cudaEventCreateWithFlags(Event** event) { return put(event, new Event{}); }
int cudaEventRecord(Event* event, u64 stream) { return put(event, Event{u64(gpu), stream}); }
SAME_AS(cudaEventRecordWithFlags, cudaEventRecord)
int cudaStreamWaitEvent(u64 stream, Event* on) { return send("wait", stream, on->gpu, on->stream); }
int cudaIpcOpenEventHandle(Event** event) { return cudaEventCreateWithFlags(event); }
DOES_NOTHING(cudaEventDestroy)
DOES_NOTHING(cudaIpcGetEventHandle)

// No memory of PyTorch's own is pinned here. The kind of memory is the answer's first field.
int cudaPointerGetAttributes(int* kind) { return put(kind, 0); }

int cudaMemcpyAsync(u64 to, u64 from, u64 size, int kind, u64 stream) {
    const char* const calls[] = {"", "write", "read", "copy_on_device", "copy"};
    return captures.count(stream) ? 0 : send(calls[kind], stream, to, from, size);
}

DOES_NOTHING(cudaMemsetAsync)
DOES_NOTHING(cudaLaunchKernel)
DOES_NOTHING(__cudaLaunchKernel)
DOES_NOTHING(__cudaGetKernel)
DOES_NOTHING(__cudaPushCallConfiguration)
DOES_NOTHING(__cudaPopCallConfiguration)

// Graphs.

int cudaStreamBeginCapture(u64 stream) { return put(&captures[stream], ++last_capture); }
int cudaStreamIsCapturing(u64 stream, int* status) { return put(status, captures.count(stream)); }

int cudaStreamGetCaptureInfo(u64 stream, int* status, u64* number) {
    if (captures.count(stream)) put(number, captures[stream]);
    return cudaStreamIsCapturing(stream, status);
}
SAME_AS(cudaStreamGetCaptureInfo_v2, cudaStreamGetCaptureInfo)

int cudaStreamEndCapture(u64 stream, u64* graph) {
    const u64 number = captures[stream];
    captures.erase(stream);
    return number == broken_capture ? CAPTURE_INVALIDATED : put(graph, number);
}

int cudaGraphGetNodes(u64, void*, u64* count) { return put(count, 1); }
int cudaGraphInstantiateWithFlags(u64* executable, u64 graph) { return put(executable, graph); }
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
DOES_NOTHING(cudaGraphLaunch)
DOES_NOTHING(cudaGraphDestroy)
DOES_NOTHING(cudaGraphExecDestroy)
}
