// malloc and free for GPU threads, from halomem's heap. For nvcc and NVRTC. See docs/kernels.md.
//
// Any thread may call these, from divergent code too. Threads of a warp that call together, on
// one heap, share their atomics.
#pragma once
#include "halomem/freed.cuh"

namespace halomem {

// `size` bytes, aligned to 16. On failure it gives null, and the reason both in `*why` and to the
// host.
HALOMEM_FN void* malloc(const Heap& heap, u64 size, Reason* why = nullptr) {
    using namespace detail;
    if (heap.version != VERSION) {
        if (why) *why = Reason::BadHandle;
        return nullptr;
    }
    const u32 warp = __match_any_sync(__activemask(), u64(heap.base));
    const u32 cls = size <= LARGEST_SMALL ? class_for(u32(size)) : NONE;
    void* block = nullptr;
    Reason reason = Reason::None;

    // Freed slots come first. They are tried again if there is no fresh one.
#pragma unroll 1
    for (u32 pass = 0; pass < 2 && __any_sync(warp, cls != NONE && !block); ++pass) {
        bool reuses = cls != NONE && !block && int(load(&shard_of(heap, cls).listed)) > 0;
        while (__any_sync(warp, reuses))
            reuses = take_freed(heap, warp, reuses ? cls : NONE, block);

        // With no slab to be had, any shard may still have slots in its newest.
        const u32 steps = pass == 0 ? heap.shard_mask + 2 : 0;
#pragma unroll 1
        for (u32 step = 0; step < steps && __any_sync(warp, cls != NONE && !block); ++step) {
            const bool tries = cls != NONE && !block && (step == 0 || has_fresh(heap, cls, step));
            const Reason outcome = take_fresh(heap, warp, tries ? cls : NONE, step, block);
            if (tries) reason = outcome;
        }
    }

    if (cls == NONE) {
        const Reply reply = take_large(heap, size);
        reason = reply.reason;
        if (reason == Reason::None) block = heap.base + reply.offset;
    }
    if (!block) report(heap, reason, size, false);
    if (why) *why = block ? Reason::None : reason;
    return block;
}

// Frees a block of this heap, whoever allocated it. Null is ignored. A free that is seen to be
// wrong does nothing but give its reason, to the host too.
HALOMEM_FN Reason free(const Heap& heap, const void* block) {
    using namespace detail;
    if (heap.version != VERSION) return Reason::BadHandle;
    const u32 warp = __match_any_sync(__activemask(), u64(heap.base));
    const u64 offset = u64(block) - u64(heap.base), large = u64(heap.slabs) << SLAB_SHIFT;
    Reason reason = give_slot(heap, warp, offset < large, offset);
    if (block && offset >= large) {
        const bool is_ours = (offset - large) >> heap.page_shift < heap.large_pages;
        reason = is_ours ? ask(heap, GIVE_BLOCK, offset, heap.checked).reason : Reason::ForeignFree;
    }
    if (reason != Reason::None) report(heap, reason, u64(block), true);
    return reason;
}

// Says that the thread is using the memory at `address`, so that halomem_rebalance can keep the
// hottest pages on the device. One call in 64 is counted; the others touch no memory.
HALOMEM_FN void touch(const Heap& heap, const void* address) {
    using namespace detail;
    if (scramble(cycles()) % 64 != 0 || heap.version != VERSION) return;
    const u64 page = (u64(address) - u64(slab_start(heap, heap.slabs))) >> heap.page_shift;
    if (page < heap.large_pages) atomicAdd(table(heap, heap.heat) + page, 1u);
}

}  // namespace halomem
