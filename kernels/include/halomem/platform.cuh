// What the allocator needs of the GPU. It includes nothing, so that NVRTC takes it as it is.
#pragma once

namespace halomem {
typedef unsigned int u32;
typedef unsigned long long u64;
}  // namespace halomem

// Tests define this, and supply the same functions for CPU threads.
#ifndef HALOMEM_FN
#define HALOMEM_FN __device__ __forceinline__
// For rare work that would cost every kernel registers, and so threads.
#define HALOMEM_APART inline __device__ __noinline__

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error \
    "halomem needs compute capability 7.0 or later, where a warp's threads can wait for each other"
#endif

namespace halomem {
namespace detail {

HALOMEM_FN u32 lane() {
    u32 id;
    asm("mov.u32 %0, %%laneid;" : "=r"(id));
    return id;
}

HALOMEM_FN u32 multiprocessor() {
    u32 id;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
    return id;
}

HALOMEM_FN u32 cycles() {
    u32 count;
    asm volatile("mov.u32 %0, %%clock;" : "=r"(count));
    return count;
}

HALOMEM_FN u64 nanoseconds() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

HALOMEM_FN void pause(u32 ns) { asm volatile("nanosleep.u32 %0;" ::"r"(ns) : "memory"); }

HALOMEM_FN void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
HALOMEM_FN void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Every access below is atomic, and relaxed unless its name says otherwise.

#define HALOMEM_AT(pointer) "l"(__cvta_generic_to_global(pointer))

HALOMEM_FN u32 load(const u32* at) {
    u32 value;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : HALOMEM_AT(at) : "memory");
    return value;
}

HALOMEM_FN u64 load(const u64* at) {
    u64 value;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : HALOMEM_AT(at) : "memory");
    return value;
}

HALOMEM_FN u64 load_acquire(const u64* at) {
    u64 value;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : HALOMEM_AT(at) : "memory");
    return value;
}

HALOMEM_FN void load_four(const u32* at, u32* to) {
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : HALOMEM_AT(at)
                 : "memory");
}

HALOMEM_FN u64 load_system(const u64* at) {
    u64 value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : HALOMEM_AT(at) : "memory");
    return value;
}

HALOMEM_FN void store(u32* at, u32 value) {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::HALOMEM_AT(at), "r"(value) : "memory");
}

HALOMEM_FN void store(u64* at, u64 value) {
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::HALOMEM_AT(at), "l"(value) : "memory");
}

HALOMEM_FN void clear_four(u32* at) {
    asm volatile("st.global.v4.u32 [%0], {0, 0, 0, 0};" ::HALOMEM_AT(at) : "memory");
}

HALOMEM_FN void store_system(u64* at, u64 value) {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::HALOMEM_AT(at), "l"(value) : "memory");
}

#undef HALOMEM_AT

}  // namespace detail
}  // namespace halomem

#endif
