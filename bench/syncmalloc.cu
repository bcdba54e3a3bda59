// malloc and free in GPU threads, beside CUDA's built-in ones. `syncmalloc [PART...]`
//
// Each thread allocates one block. Separate kernels write tags, check them and free. Times are by
// CUDA events, and a warm time is the median of 5 rounds.

#include <functional>

#include "../tests/kernels/harness.h"

constexpr u64 MIXED = 0, MILLION = 1 << 20;

struct Halomem {
    halomem::Heap heap;
    HALOMEM_FN void* take(u64 size) const { return halomem::malloc(heap, size); }
    HALOMEM_FN void give(void* block) const { halomem::free(heap, block); }
};

HALOMEM_FN u64 size_for(u64 size, u64 thread) { return size == MIXED ? mixed_size(thread) : size; }

// Of 262,144 mixed blocks a round, a random 1 in 16 survives to the end.
void fragmentation() {
    const u64 threads = 1 << 18, rounds = 100;
    const OpenHeap heap("8GiB", "0");
    const Array<void*> blocks(threads);
    const Array<u64> live(1);
    u64 peak = 0;
    for (u64 round = 0; round < rounds; ++round) {
        run(threads,
            [=, h = heap.handle(), blocks = blocks.data, live = live.data] __device__(u64 i) {
                blocks[i] = halomem::malloc(h, mixed_size(round * threads + i));
                atomicAdd(live, mixed_size(round * threads + i));
            });
        peak = std::max(peak, live[0]);
        run(threads,
            [=, h = heap.handle(), blocks = blocks.data, live = live.data] __device__(u64 i) {
                if (hash(~(round * threads + i)) % 16 == 0) return;
                halomem::free(h, blocks[i]);
                atomicAdd(live, 0 - mixed_size(round * threads + i));
            });
    }
    OK(halomem_check(heap));
    const halomem_stats stats = heap.stats();
    const double allowed = 1.25 * peak + 64 * MiB, bitmaps = stats.slab_bytes / 127.0;
    std::printf(
        "      %llu blocks a round: peak live %.0f MiB, peak reserved %.0f MiB (%.3f times; "
        "allowed %.0f MiB)\n",
        threads, 1.0 * peak / MiB, 1.0 * stats.peak_bytes / MiB, 1.0 * stats.peak_bytes / peak,
        allowed / MiB);
    std::printf("      metadata at most %.2f%% of the heap\n",
                100 * (stats.table_bytes + bitmaps) / stats.peak_bytes);
}

#ifdef __CUDACC__

struct BuiltIn {
    HALOMEM_FN void* take(u64 size) const { return ::malloc(size); }
    HALOMEM_FN void give(void* block) const { ::free(block); }
};

template <typename Allocator>
__global__ void take_all(Allocator allocator, void** blocks, u64 threads, u64 size) {
    const u64 i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < threads) blocks[i] = allocator.take(size_for(size, i));
}

template <typename Allocator>
__global__ void give_all(Allocator allocator, void** blocks, u64 threads) {
    const u64 i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < threads) allocator.give(blocks[i]);
}

template <typename Launch>
float milliseconds(Launch launch) {
    cudaEvent_t began, ended;
    CUDA(cudaEventCreate(&began));
    CUDA(cudaEventCreate(&ended));
    CUDA(cudaEventRecord(began));
    launch();
    CUDA(cudaEventRecord(ended));
    finish();
    float time;
    CUDA(cudaEventElapsedTime(&time, began, ended));
    cudaEventDestroy(began), cudaEventDestroy(ended);
    return time;
}

struct Round {
    float take, give;
    bool operator<(const Round& other) const { return take + give < other.take + other.give; }
};

// Tags go at both ends of each block.
void check_tags(void** blocks, u64 threads, u64 size) {
    const Array<u64> wrong(1);
    const auto last = [=] __device__(u64 i) { return (size_for(size, i) - 4) / 4; };
    queue(threads, [=] __device__(u64 i) {
        if (u32* words = static_cast<u32*>(blocks[i])) words[0] = words[last(i)] = u32(i);
    });
    run(threads, [=, wrong = wrong.data] __device__(u64 i) {
        const u32* words = static_cast<u32*>(blocks[i]);
        if (!words || words[0] != i || words[last(i)] != i) atomicAdd(wrong, 1ull);
    });
    EXPECT(wrong[0], ==, 0);
}

// Prints the warm and the first round. `get` gives the allocator, before each launch.
template <typename Get>
void measure(const char* label, u64 threads, u64 size, Get get) {
    const Array<void*> blocks(threads);
    const u32 grid = u32((threads + 255) / 256);
    // Loading a kernel is no part of the cold round.
    take_all<<<1, 256>>>(get(), blocks.data, 0, size);
    give_all<<<1, 256>>>(get(), blocks.data, 0);
    finish();
    std::vector<Round> rounds(6);
    for (Round& round : rounds) {
        auto allocator = get();
        round.take =
            milliseconds([&] { take_all<<<grid, 256>>>(allocator, blocks.data, threads, size); });
        check_tags(blocks.data, threads, size);
        allocator = get();
        round.give =
            milliseconds([&] { give_all<<<grid, 256>>>(allocator, blocks.data, threads); });
    }
    std::sort(rounds.begin() + 1, rounds.end());
    const Round cold = rounds[0], warm = rounds[3];
    std::printf(
        "      %-10s %8llu threads %11s  warm %8.3f + %7.3f = %8.3f ms  cold %8.3f + %7.3f ms\n",
        label, threads, size == MIXED ? "mixed" : (std::to_string(size) + " B").c_str(), warm.take,
        warm.give, warm.take + warm.give, cold.take, cold.give);
}

void measure(const char* label, u64 threads, u64 size, const OpenHeap& heap) {
    measure(label, threads, size, [&] { return Halomem{heap.handle()}; });
    OK(halomem_check(heap));
}

constexpr u64 SIZES[] = {16, 64, 512, 4096, MIXED};

// In a new heap of 8 GiB for each size, all mapped ahead, as its peers have theirs.
void reserved() {
    for (const u64 size : SIZES) {
        const double began = seconds();
        const OpenHeap heap("8GiB", "0", reserving(8 * GiB));
        if (size == SIZES[0])
            std::printf("      opening the heap takes %.0f ms\n", 1e3 * (seconds() - began));
        measure("reserved", MILLION, size, heap);
    }
}

// With no reserve: the cold round gets each slab from the service, and maps every page.
void on_demand() {
    for (const u64 size : SIZES) measure("on demand", MILLION, size, OpenHeap("8GiB", "0"));
}

void built_in() {
    CUDA(cudaDeviceSetLimit(cudaLimitMallocHeapSize, 8 * GiB));
    for (const u64 size : SIZES) measure("built-in", MILLION / 8, size, [] { return BuiltIn{}; });
    for (const u64 size : {8 * KiB, MiB, GiB})
        measure("built-in", 1, size, [] { return BuiltIn{}; });
}

void scaling() {
    const OpenHeap heap("8GiB", "0", reserving(8 * GiB));
    for (u64 threads = 1; threads <= MILLION; threads *= 16) measure("scaling", threads, 64, heap);
    for (const u64 size : {4, 24, 100, 1000, 3001, 7000}) measure("odd", MILLION, size, heap);
}

void large() {
    const OpenHeap heap("8GiB", "0");
    for (const u64 size : {8 * KiB, 64 * KiB, 128 * KiB, MiB, 32 * MiB, GiB}) {
        OK(halomem_trim(heap, nullptr));
        measure("latency", 1, size, heap);
    }
    for (const u64 size : {8 * KiB, 128 * KiB, MiB, 4 * MiB})
        measure("many", 2 * GiB / size, size, heap);
}

__global__ void never_launched_before() {}

// The service needs the driver to map pages. Which of the program's own calls keep it waiting?
void beside_calls() {
    halomem_options options = {};
    options.timeout_us = 200000;
    const Array<void*> block(1);
    void* spare = zeros(8 * MiB);
    const std::pair<const char*, std::function<void(halomem_heap*)>> calls[] = {
        {"cudaDeviceSynchronize", [](auto) {}},
        {"cudaMemcpy", [&](auto) { block[0]; }},
        {"a kernel's first launch", [](auto) { never_launched_before<<<1, 1>>>(); }},
        {"cudaFree", [&](auto) { release(spare); }},
        {"halomem_trim", [](auto heap) { OK(halomem_trim(heap, nullptr)); }},
        {"halomem_begin_capture",
         [](auto heap) {
             OK(halomem_begin_capture(heap, 1));
             OK(halomem_end_capture(heap));
         }},
    };
    for (const auto& call : calls) {
        const OpenHeap heap("1GiB", "0", options);
        queue(1, [h = heap.handle(), block = block.data] __device__(u64) {
            for (halomem::detail::Patience delay; delay.lasts(10000000);) continue;
            *block = halomem::malloc(h, 64 * MiB);
        });
        call.second(heap);
        finish();
        std::printf("      the heap grows during %s: %s\n", call.first, block[0] ? "yes" : "NO");
    }
}

// One thread allocates one block of `size`, and later kernels write and check every word of it.
void oversubscribe(u64 size, const char* budget, const char* host_budget) {
    halomem_options options = {};
    options.timeout_us = 300000000;
    const Array<void*> block(1);
    const Array<u64> wrong(1);
    const OpenHeap heap(budget, host_budget, options);
    const float took =
        milliseconds([&] { take_all<<<1, 1>>>(Halomem{heap.handle()}, block.data, 1, size); });
    OK(halomem_check(heap));
    u64* const words = static_cast<u64*>(block[0]);
    const double began = seconds();
    run(MILLION, [=] __device__(u64 first) {
        for (u64 i = first; i < size / 8; i += MILLION) words[i] = hash(i);
    });
    run(MILLION, [=, wrong = wrong.data] __device__(u64 first) {
        for (u64 i = first; i < size / 8; i += MILLION) {
            if (words[i] != hash(i)) atomicAdd(wrong, 1ull);
        }
    });
    const halomem_stats stats = heap.stats();
    std::printf(
        "      %.1f GB in %.1f GiB of device pages and %.1f GiB of host pages: malloc %.2f s, "
        "write and check %.2f s\n",
        size / 1e9, 1.0 * stats.device_bytes / GiB, 1.0 * stats.host_bytes / GiB, took / 1e3,
        seconds() - began);
    EXPECT(wrong[0], ==, 0);
}

#endif

int main(int argc, char** argv) {
    return run_parts(argc, argv,
                     {
#ifdef __CUDACC__
                         // First, since its heap can't be sized once a kernel has used it.
                         {"built-in", built_in},
                         {"reserved", reserved},
                         {"on-demand", on_demand},
                         {"scaling", scaling},
                         {"large", large},
                         {"beside-calls", beside_calls},
                         {"past-budget", [] { oversubscribe(5 * GiB, "4GiB", "2GiB"); }},
                         // It needs a card of 141 GB to itself.
                         {"200GB", [] { oversubscribe(200000000000, nullptr, "64GiB"); }, false},
#endif
                         {"fragmentation", fragmentation},
                     });
}
