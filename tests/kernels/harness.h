// What the checks and the benchmark share. nvcc builds them for a GPU, and g++ for CPU threads.
#pragma once

#ifndef __CUDACC__
#include "cpu_warps.h"
#endif

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "halomem.cuh"
#include "halomem.h"

using halomem::Reason;
using halomem::u32;
using halomem::u64;

constexpr u64 KiB = 1 << 10, MiB = 1 << 20, GiB = 1 << 30;

[[noreturn]] inline void fail(int line, const std::string& what) {
    throw std::runtime_error("line " + std::to_string(line) + ": " + what);
}

#define EXPECT(a, op, b)                                                                 \
    do {                                                                                 \
        const u64 left = u64(a), right = u64(b);                                         \
        if (!(left op right)) {                                                          \
            fail(__LINE__, #a " " #op " " #b ", but " + std::to_string(left) + " and " + \
                               std::to_string(right));                                   \
        }                                                                                \
    } while (0)

#define OK(call) ((call) == HALOMEM_OK ? void() : fail(__LINE__, halomem_last_error()))

#ifdef __CUDACC__

constexpr bool ON_GPU = true;

#define CUDA(call)                                                                       \
    do {                                                                                 \
        if (const cudaError_t error = (call)) fail(__LINE__, cudaGetErrorString(error)); \
    } while (0)

template <typename Body>
__global__ void each(u64 count, Body body) {
    const u32 within = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    const u64 index = u64(blockIdx.x) * (blockDim.x * blockDim.y * blockDim.z) + within;
    if (index < count) body(index);
}

// Queues `count` threads. The odd shape leaves each block's last warp part empty.
template <typename Body>
void queue(u64 count, Body body, bool odd_shape = false) {
    const dim3 shape = odd_shape ? dim3(7, 5, 3) : dim3(256);
    const u32 threads = shape.x * shape.y * shape.z;
    each<<<u32((count + threads - 1) / threads), shape>>>(count, body);
}

inline void finish() {
    CUDA(cudaGetLastError());
    CUDA(cudaDeviceSynchronize());
}

inline void* zeros(u64 bytes) {
    void* memory;
    CUDA(cudaMalloc(&memory, bytes));
    CUDA(cudaMemset(memory, 0, bytes));
    return memory;
}

inline void release(void* memory) { cudaFree(memory); }
inline void copy_bytes(void* to, const void* from, u64 bytes) {
    CUDA(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

// Kernels of one thread, captured once and launched many times.
struct Graph {
    cudaStream_t stream;
    cudaGraphExec_t instance;

    Graph() { CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)); }
    void begin() { CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)); }
    template <typename Body>
    void add(Body body) {
        each<<<1, 1, 0, stream>>>(1, body);
    }
    void end() {
        cudaGraph_t graph;
        CUDA(cudaStreamEndCapture(stream, &graph));
        CUDA(cudaGraphInstantiate(&instance, graph));
        CUDA(cudaGraphDestroy(graph));
        CUDA(cudaGraphUpload(instance, stream));
    }
    void launch() const {
        CUDA(cudaGraphLaunch(instance, stream));
        finish();
    }
};

#else

constexpr bool ON_GPU = false;

template <typename Body>
void queue(u64 count, Body body, bool = false) {
    cpu::launch(count, body);
}

struct Graph {
    void* stream = nullptr;
    std::vector<std::function<void(u64)>> kernels;

    void begin() {}
    void add(std::function<void(u64)> body) { kernels.push_back(body); }
    void end() {}
    void launch() const {
        for (const auto& kernel : kernels) kernel(0);
    }
};

inline void finish() {}
inline void* zeros(u64 bytes) { return std::calloc(bytes, 1); }
inline void release(void* memory) { std::free(memory); }
inline void copy_bytes(void* to, const void* from, u64 bytes) { std::memcpy(to, from, bytes); }

#endif

template <typename Body>
void run(u64 count, Body body, bool odd_shape = false) {
    queue(count, body, odd_shape);
    finish();
}

// Zeroed memory for kernels, from outside the heap.
template <typename T>
struct Array {
    T* const data;

    explicit Array(u64 count) : data(static_cast<T*>(zeros(count * sizeof(T)))) {}
    Array(const Array&) = delete;
    ~Array() { release(data); }

    T operator[](u64 index) const {
        T value;
        copy_bytes(&value, data + index, sizeof value);
        return value;
    }
};

struct OpenHeap {
    halomem_heap* heap;

    OpenHeap(const char* budget, const char* host_budget, halomem_options options = {}) {
        if (ON_GPU && options.timeout_us == 0) options.timeout_us = 5000000;
        options.budget = budget, options.host_budget = host_budget;
        OK(halomem_open(&options, &heap));
    }
    OpenHeap(const OpenHeap&) = delete;
    ~OpenHeap() { halomem_close(heap); }
    operator halomem_heap*() const { return heap; }

    halomem::Heap handle() const {
        halomem::Heap handle;
        OK(halomem_prepare(heap, &handle));
        // The runtime can launch no kernel on the CPU, so there the checks recall the spares.
        if (!ON_GPU) handle.keeps_spares = 1;
        return handle;
    }

    halomem_stats stats() const {
        halomem_stats stats;
        OK(halomem_get_stats(heap, &stats));
        return stats;
    }
};

// A file without a name, which has a path as long as this lives.
struct TemporaryFile {
    std::FILE* const file = std::tmpfile();
    std::string path;

    explicit TemporaryFile(const char* text) {
        EXPECT(file && std::fputs(text, file) >= 0 && std::fflush(file) == 0, ==, true);
        path = "/proc/self/fd/" + std::to_string(fileno(file));
    }
    TemporaryFile(const TemporaryFile&) = delete;
    ~TemporaryFile() { std::fclose(file); }
};

inline halomem_options reserving(u64 bytes) {
    halomem_options options = {};
    options.reserve = bytes;
    return options;
}

inline double seconds() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
        .count();
}

__host__ __device__ inline u64 hash(u64 x) {
    x = (x + 1) * 0x9e3779b97f4a7c15ull;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93ull;
    return x ^ (x >> 32);
}

// A power of two from 16 to 4096.
HALOMEM_FN u64 mixed_size(u64 seed) { return 16ull << hash(seed) % 9; }

// Blocks are aligned to 16, so two that overlap share one of these words.
HALOMEM_FN void write_tag(void* block, u64 size, u32 tag) {
    for (u64 at = 0; at < size; at += 16) static_cast<u32*>(block)[at / 4] = tag;
}

HALOMEM_FN bool has_tag(const void* block, u64 size, u32 tag) {
    bool intact = u64(block) % 16 == 0;
    for (u64 at = 0; at < size; at += 16) intact &= static_cast<const u32*>(block)[at / 4] == tag;
    return intact;
}

struct Part {
    const char* name;
    void (*run)();
    bool by_default = true;
};

// Runs the parts that the arguments name, or the default ones, and goes on after a failure.
inline int run_parts(int argc, char** argv, const std::vector<Part>& parts) {
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    // The checks must not pass on the wrong backend.
    setenv("HALOMEM_BACKEND", ON_GPU ? "cuda" : "cpu", 1);
    std::vector<Part> chosen;
    for (const std::string name : std::vector<char*>(argv + 1, argv + argc)) {
        const auto part =
            std::find_if(parts.begin(), parts.end(), [&](auto& p) { return p.name == name; });
        if (part == parts.end()) {
            std::fprintf(stderr, "there is no part %s. There are:", name.c_str());
            for (const Part& known : parts) std::fprintf(stderr, " %s", known.name);
            return std::fputs("\n", stderr), 2;
        }
        chosen.push_back(*part);
    }
    for (const Part& part : parts) {
        if (argc == 1 && part.by_default) chosen.push_back(part);
    }
    int failures = 0;
    for (const Part& part : chosen) {
        const double began = seconds();
        try {
            part.run();
            std::printf("ok    %s (%.2f s)\n", part.name, seconds() - began);
        } catch (const std::exception& error) {
            std::printf("FAIL  %s (%.2f s): %s\n", part.name, seconds() - began, error.what());
            ++failures;
        }
    }
    return failures > 0;
}
