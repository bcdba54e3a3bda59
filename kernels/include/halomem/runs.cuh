// Blocks that are too large for a slot, and take a *run* of whole slabs side by side.
//
// A run has no room for a slab's own records, so the slabs' states say all there is to know of it.
// It always lies in the device's memory, and its slabs become spares when it is freed.
#pragma once
#include "slabs.cuh"

namespace halomem {
namespace detail {

// The class of a run's first slab is this plus its length. That of its other slabs is this alone.
constexpr u32 IN_RUN = CLASSES;
// After this many looks for empty slabs side by side, the host is the better bargain.
constexpr u32 MOST_RUN_LOOKS = 8;

HALOMEM_FN bool is_in_run(u32 cls) { return cls >= IN_RUN && cls != NONE; }

// Clears `length` bits from `first` on, all or none.
HALOMEM_FN bool take_bits(u32* bitmap, u32 first, u32 length) {
    u32 end = first;
#pragma unroll 1
    while (end < first + length && take_bit(bitmap, end)) ++end;
    if (end == first + length) return true;
#pragma unroll 1
    for (u32 bit = first; bit < end; ++bit) atomicOr(bitmap + bit / 32, 1u << bit % 32);
    return false;
}

// The first of `length` empty slabs of the reserve or the spares, or NONE.
HALOMEM_APART u32 find_run(const Heap heap, u32 length, bool of_spares) {
    Control& shared = control(heap);
    u32* count = of_spares ? &shared.spares : &shared.stocked;
    if (int(load(count)) < int(length)) return NONE;
    u32* bitmap = of_spares ? spare_bitmap(heap) : table(heap, heap.stock);
    const int before = atomicSub(count, length);
    fence();
    u32 first = (of_spares ? load(&shared.spares_end) : heap.kept) - before;
#pragma unroll 1
    for (u32 looks = 0; looks < MOST_RUN_LOOKS && before >= int(length); ++looks) {
        if (first <= heap.slabs - length && take_bits(bitmap, first, length)) return fence(), first;
        const u32 probes = probes_for(of_spares ? load(&shared.reach) : heap.kept);
        first = find_bit(bitmap, probes, looks % 2 ? noise() : noise() / 32 * 32);
    }
    fence();
    atomicAdd(count, length);
    // The host may have asked for the spares while these were not counted.
    if (of_spares) fence_system(), tell_of_spares(heap);
    return NONE;
}

HALOMEM_FN Reply open_run(const Heap& heap, u32 first, u32 length) {
    atomicMax(&control(heap).reach, first + length);
#pragma unroll 1
    for (u32 i = 0; i < length; ++i)
        atomicAdd(state_of(heap, first + i), tag(i == 0 ? IN_RUN + length : IN_RUN));
    fence();
    return {Reason::None, u64(first) << SLAB_SHIFT};
}

// What to ask the host for, in this order. One loop asks for all, which spares each kernel
// registers.
enum Wish : u32 { A_RUN, A_FAST_BLOCK, ANY_BLOCK };

// A run, or else a block from the host, which gets the spares first if it has no other room on the
// device.
HALOMEM_FN Reply take_large(const Heap& heap, u64 size) {
    Control& shared = control(heap);
    const u32 length = size <= LARGEST_RUN && heap.keeps_spares ? (u32(size) + SLAB - 1) / SLAB : 0;
    u32 first = NONE;
#pragma unroll 1
    for (u32 of_spares = 0; length > 0 && of_spares < 2 && first == NONE; ++of_spares)
        first = find_run(heap, length, of_spares);
#pragma unroll 1
    for (u32 wish = length > 0 ? A_RUN : A_FAST_BLOCK; first == NONE; ++wish) {
        if (wish == A_FAST_BLOCK && int(load(&shared.spares)) <= 0) {
            fence();
            if (load(&shared.returning) == 0) wish = ANY_BLOCK;
        }
        const u64 value = wish == A_RUN ? length : size < ONLY_FAST ? size : ONLY_FAST - 1;
        const Reply reply = ask(heap, wish == A_RUN ? TAKE_SLAB : TAKE_BLOCK,
                                wish == ANY_BLOCK ? value : value | ONLY_FAST, true);
        if (wish == A_RUN && reply.reason == Reason::None) {
            first = u32(reply.offset >> SLAB_SHIFT);
        } else if (wish == ANY_BLOCK || reply.reason != Reason::Full) {
            return reply;
        } else if (wish == A_FAST_BLOCK) {
            return_spares(heap);
            fence();
            for (Patience patience; load(&shared.returning) > 0 && patience.lasts(heap.timeout_ns);)
                continue;
        }
    }
    return open_run(heap, first, length);
}

// Frees the run at `offset`, whose slab was seen to be of class `cls`.
HALOMEM_FN Reason give_run(const Heap& heap, u64 offset, u32 cls) {
    if (offset % SLAB != 0 || cls == IN_RUN) return Reason::ForeignFree;
    const u32 first = u32(offset >> SLAB_SHIFT), length = cls - IN_RUN;
    u32* at = state_of(heap, first);
    fence();
    // A warp that looks for slots of the slab's earlier class may change the count meanwhile.
    for (u32 state = load(at), seen;; state = seen) {
        if (class_in(state) != cls) return Reason::DoubleFree;
        if ((seen = atomicCAS(at, state, state - tag(cls))) == state) break;
    }
#pragma unroll 1
    for (u32 i = 1; i < length; ++i) atomicSub(state_of(heap, first + i), tag(IN_RUN));
#pragma unroll 1
    for (u32 slab = first; slab < first + length; ++slab)
        slab < heap.kept ? restock(heap, slab) : add_spares(heap, slab, 1);
    return Reason::None;
}

}  // namespace detail
}  // namespace halomem
