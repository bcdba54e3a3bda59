// Runs the device header on the CPU, so that its logic is tested where there is no GPU.
//
// A lane is a fiber, and a few system threads each run many warps. Lanes give way at random before
// their atomics, so warps split and overtake each other far more than on a GPU. An exchange whose
// lanes disagree about its kind aborts. The CPU orders memory more strictly than a GPU does, so a
// missing fence does not show here.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#define HALOMEM_FN inline
#define HALOMEM_APART inline
#define __device__
#define __host__

namespace cpu {

using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 THREADS = 2, WARPS = 24, STACK = 32 << 10;

struct Lane {
    jmp_buf context;
    std::unique_ptr<char[]> stack{new char[STACK]};
    enum { DONE, READY, WAITING } state = DONE;
    u64 index = 0;
    // The exchange that it waits in, or the line at which it looks for company.
    u32 mask = 0, kind = 0, line = 0;
    u64 value = 0, values[32];
};

struct Worker {
    Lane lanes[WARPS][32];
    jmp_buf scheduler;
    u32 id = 0, warp = 0, lane = 0;
    std::minstd_rand random;
    const std::function<void(u64)>* body = nullptr;

    Lane& current() { return lanes[warp][lane]; }
};

inline thread_local Worker* worker;

__attribute__((noinline)) inline void give_way() {
    if (!_setjmp(worker->current().context)) _longjmp(worker->scheduler, 1);
}

inline void maybe_give_way() {
    if (worker->random() % 2) give_way();
}

inline void lane_main() {
    for (;;) {
        give_way();
        (*worker->body)(worker->current().index);
        worker->current().state = Lane::DONE;
    }
}

__attribute__((noinline)) inline void start_lane() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {worker->current().stack.get(), 0, STACK};
    makecontext(&context, lane_main, 0);
    if (!_setjmp(worker->scheduler)) setcontext(&context);
}

__attribute__((noinline)) inline void resume_lane() {
    if (!_setjmp(worker->scheduler)) _longjmp(worker->current().context, 1);
}

// Waits for all of `mask`, and gives each lane's value.
inline const u64* exchange(u32 kind, u32 mask, u64 value) {
    Lane *lanes = worker->lanes[worker->warp], &me = worker->current();
    if (!(mask >> worker->lane & 1))
        std::fputs("a lane is not in its own mask\n", stderr), std::abort();
    me.state = Lane::WAITING, me.mask = mask, me.kind = kind, me.value = value;
    u64 values[32];
    for (u32 i = 0; i < 32; ++i) {
        if (mask >> i & 1 && (lanes[i].state != Lane::WAITING || lanes[i].mask != mask)) {
            give_way();
            return me.values;
        }
        values[i] = mask >> i & 1 ? lanes[i].value : 0xdeadbeefdeadbeef;
    }
    for (u32 i = 0; i < 32; ++i) {
        if (!(mask >> i & 1)) continue;
        if (lanes[i].kind != kind)
            std::fputs("lanes are in different exchanges\n", stderr), std::abort();
        std::memcpy(lanes[i].values, values, sizeof values);
        lanes[i].state = Lane::READY;
    }
    return me.values;
}

// The lanes that reach the same line at about the same time.
inline u32 company(u32 line) {
    Lane *lanes = worker->lanes[worker->warp], &me = worker->current();
    me.line = line;
    give_way();
    if (me.line == 0) return me.mask;
    u32 mask = 0;
    for (u32 i = 0; i < 32; ++i) mask |= u32(lanes[i].line == line) << i;
    for (u32 i = 0; i < 32; ++i) {
        if (mask >> i & 1) lanes[i].line = 0, lanes[i].mask = mask;
    }
    return mask;
}

inline void work(u32 id, std::atomic<u64>& next, u64 count, const std::function<void(u64)>& body) {
    static std::atomic<u32> seeds{1};
    const auto owned = std::make_unique<Worker>();
    Worker& w = *(worker = owned.get());
    w.id = id, w.body = &body, w.random.seed(seeds++);
    for (w.warp = 0; w.warp < WARPS; ++w.warp) {
        for (w.lane = 0; w.lane < 32; ++w.lane) start_lane();
    }
    for (u32 finished = 0; finished != (1u << WARPS) - 1;) {
        w.warp = w.random() % WARPS;
        bool is_done = true;
        for (w.lane = 0; w.lane < 32; ++w.lane) {
            if (w.current().state == Lane::READY) resume_lane();
            is_done &= w.current().state == Lane::DONE;
        }
        if (!is_done) continue;
        const u64 first = next.fetch_add(32);
        if (first >= count) finished |= 1u << w.warp;
        for (u32 i = 0; first + i < count && i < 32; ++i) {
            w.lanes[w.warp][i].index = first + i, w.lanes[w.warp][i].state = Lane::READY;
        }
    }
}

inline void launch(u64 count, const std::function<void(u64)>& body) {
    std::atomic<u64> next{0};
    std::vector<std::thread> threads;
    for (u32 id = 0; id < THREADS; ++id)
        threads.emplace_back([&, id] { work(id, next, count, body); });
    for (std::thread& thread : threads) thread.join();
}

}  // namespace cpu

// CUDA's built-in functions.

#define __activemask() cpu::company(__LINE__)

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline void __threadfence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void __syncwarp(unsigned mask) { cpu::exchange(0, mask, 0); }

template <typename T>
T __shfl_sync(unsigned mask, T value, unsigned from) {
    return T(cpu::exchange(1, mask, value)[from % 32]);
}

inline unsigned __match_any_sync(unsigned mask, cpu::u64 value) {
    const cpu::u64* values = cpu::exchange(2, mask, value);
    unsigned same = 0;
    for (unsigned i = 0; i < 32; ++i) same |= unsigned(values[i] == value) << i;
    return same & mask;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
    const cpu::u64* values = cpu::exchange(3, mask, vote);
    unsigned votes = 0;
    for (unsigned i = 0; i < 32; ++i) votes |= unsigned(values[i] == 1) << i;
    return votes;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }

#define CPU_ATOMIC(name, builtin)                    \
    template <typename T>                            \
    T name(T* at, T value) {                         \
        cpu::maybe_give_way();                       \
        return builtin(at, value, __ATOMIC_SEQ_CST); \
    }
CPU_ATOMIC(atomicAdd, __atomic_fetch_add)
CPU_ATOMIC(atomicSub, __atomic_fetch_sub)
CPU_ATOMIC(atomicAnd, __atomic_fetch_and)
CPU_ATOMIC(atomicOr, __atomic_fetch_or)
CPU_ATOMIC(atomicExch, __atomic_exchange_n)

template <typename T>
T atomicCAS(T* at, T expected, T value) {
    cpu::maybe_give_way();
    __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    return expected;
}

template <typename T>
T atomicMax(T* at, T value) {
    T seen = 0;
    for (T was; seen < value && (was = atomicCAS(at, seen, value)) != seen;) seen = was;
    return seen;
}

// What platform.cuh supplies on a GPU.
namespace halomem::detail {

inline cpu::u32 lane() { return cpu::worker->lane; }
inline cpu::u32 multiprocessor() { return cpu::worker->id * cpu::WARPS + cpu::worker->warp; }
inline cpu::u32 cycles() { return cpu::worker->random(); }
inline cpu::u64 nanoseconds() {
    return std::chrono::steady_clock::now().time_since_epoch().count();
}
inline void fence() { __threadfence(); }
inline void fence_system() { __threadfence(); }

inline void pause(cpu::u32) {
    // The service may need this core.
    if (cpu::worker->random() % 1024 == 0) std::this_thread::yield();
    cpu::give_way();
}

template <typename T>
T load(const T* at) {
    cpu::maybe_give_way();
    return __atomic_load_n(at, __ATOMIC_ACQUIRE);
}

template <typename T>
void store(T* at, T value) {
    cpu::maybe_give_way();
    __atomic_store_n(at, value, __ATOMIC_RELEASE);
}

inline cpu::u64 load_acquire(const cpu::u64* at) { return load(at); }
inline cpu::u64 load_system(const cpu::u64* at) { return load(at); }
inline void store_system(cpu::u64* at, cpu::u64 value) { store(at, value); }
inline void clear_four(cpu::u32* at) { std::memset(at, 0, 16); }

inline void load_four(const cpu::u32* at, cpu::u32* to) {
    cpu::maybe_give_way();
    for (int i = 0; i < 4; ++i) to[i] = __atomic_load_n(at + i, __ATOMIC_RELAXED);
}

}  // namespace halomem::detail
