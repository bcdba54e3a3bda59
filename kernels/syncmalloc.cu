// What the host can't do to the slabs itself, since atomics don't cross the link. `make kernels`
// compiles this to syncmalloc.ptx, which the runtime embeds.

#include "halomem.cuh"

using namespace halomem::detail;

extern "C" __global__ void free_block(halomem::Heap heap, const void* block) {
    halomem::free(heap, block);
}

// These run as one block of any size.

extern "C" __global__ void close_shards(halomem::Heap heap) {
    for (unsigned i = threadIdx.x; i < CLASSES * MOST_SHARDS; i += blockDim.x) {
        close_shard(heap, i / MOST_SHARDS, i % MOST_SHARDS);
    }
}

extern "C" __global__ void return_reserve(halomem::Heap heap) {
    for (unsigned i = threadIdx.x; i < heap.kept; i += blockDim.x) {
        const unsigned slab = take_reserved(heap);
        if (slab != NONE) send_to_host(heap, slab);
    }
}

extern "C" __global__ void recall_spares(halomem::Heap heap) { return_spares(heap); }
