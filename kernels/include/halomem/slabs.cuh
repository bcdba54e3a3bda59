// A slab's life: from the stock or the host, onto its class's list while it has freed slots, and
// back once all its slots are free.
#pragma once
#include "stock.cuh"

namespace halomem {
namespace detail {

HALOMEM_FN Shard& shard_of(const Heap& heap, u32 cls, u32 step = 0) {
    return control(heap).shards[cls][(multiprocessor() + step) & heap.shard_mask];
}

// An empty slab, made ready for `cls` with all its slots counted as handed out.
HALOMEM_FN Reason open_slab(const Heap& heap, u32 cls, u32& slab) {
    const Reason reason = take_slab(heap, slab);
    if (reason != Reason::None) return reason;
    u32* end = hint_of(heap, slab) + 4;
#pragma unroll 1
    for (u32* at = bitmap_of(heap, slab, slots_in(cls)); at < end; at += 4) clear_four(at);
    atomicAdd(state_of(heap, slab), tag(cls));
    fence();
    return Reason::None;
}

HALOMEM_FN u32* list_of(const Heap& heap, u32 cls) {
    return table(heap, heap.open) + cls * (heap.slabs / 32);
}

HALOMEM_FN bool has_freed(u32 state, u32 cls) {
    return class_in(state) == cls && freed_in(state) > 0;
}

HALOMEM_FN void count_listed(const Heap& heap, u32 cls, u32 change) {
#pragma unroll 1
    for (u32 i = 0; i <= heap.shard_mask; ++i)
        atomicAdd(&control(heap).shards[cls][i].listed, change);
}

HALOMEM_FN void list(const Heap& heap, u32 cls, u32 slab) {
    fence();
    const u32 bit = 1u << slab % 32;
    if (!(atomicOr(list_of(heap, cls) + slab / 32, bit) & bit)) count_listed(heap, cls, 1);
}

HALOMEM_FN void unlist(const Heap& heap, u32 cls, u32 slab) {
    if (!take_bit(list_of(heap, cls), slab)) return;
    fence();
    // A free that came in between found the slab listed, and left it at that.
    if (has_freed(load(state_of(heap, slab)), cls)) list(heap, cls, slab);
    count_listed(heap, cls, ~0u);
}

// Adds to a slab's count of freed slots. Their bits are set already.
HALOMEM_FN void count_freed(const Heap& heap, u32 slab, u32 count) {
    u32* at = state_of(heap, slab);
    const u32 state = atomicAdd(at, count) + count, cls = class_in(state);
    const int freed = freed_in(state);
    if (cls == NONE || freed <= 0) return;
    if (u32(freed) == slots_in(cls) && atomicCAS(at, state, 0u) == state) {
        unlist(heap, cls, slab);
        retire(heap, slab);
    } else if (u32(freed) <= count) {
        store(&shard_of(heap, cls).recent, slab);
        list(heap, cls, slab);
        // Others may have emptied it meanwhile. The next kernel's warps would all find that out.
        if (class_in(load(at)) != cls) unlist(heap, cls, slab);
    }
}

}  // namespace detail
}  // namespace halomem
