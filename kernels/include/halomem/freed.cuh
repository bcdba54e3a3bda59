// Slots that are freed, and used again.
//
// A free sets the slot's bit and then raises the slab's count. A taker lowers the count and then
// clears a bit. So the count never promises a bit that isn't there, and nobody touches a slab that
// it holds no slot of: an empty one may be unmapped at any time.
#pragma once
#include "fresh.cuh"
#include "runs.cuh"

namespace halomem {
namespace detail {

// After this many looks at the list, a fresh slot is the better bargain.
constexpr u32 MOST_LOOKS = 256;

struct Reservation {
    u32 slab, count, freed_before;
};

HALOMEM_FN Reservation reserve_in(const Heap& heap, u32 cls, u32 slab, u32 wanted) {
    u32* at = state_of(heap, slab);
    if (!has_freed(load(at), cls)) return {slab, 0, 0};
    const u32 state = atomicSub(at, wanted), freed = has_freed(state, cls) ? freed_in(state) : 0;
    const u32 count = smaller(freed, wanted);
    if (count < wanted) count_freed(heap, slab, wanted - count);
    if (count > 0 && count == freed) unlist(heap, cls, slab);
    return {slab, count, freed};
}

// Up to `wanted` freed slots of one slab.
HALOMEM_FN Reservation reserve(const Heap& heap, u32 cls, u32 wanted) {
    Shard& shard = shard_of(heap, cls);
    u32 found = NONE;
#pragma unroll 1
    for (u32 looks = 0; looks < MOST_LOOKS; ++looks) {
        const u32 slab = found != NONE ? found : load(&shard.recent);
        const Reservation got = reserve_in(heap, cls, slab, wanted);
        if (found != NONE && got.freed_before > got.count) store(&shard.recent, slab);
        if (got.count > 0) return got;
        if (found != NONE) unlist(heap, cls, slab);
        found = NONE;

        // A short list takes long to search, and thousands of warps would find the same few slabs.
        const int listed = load(&shard.listed);
        if (listed <= 0) break;
        if (int(load(&shard.searchers)) < listed) {
            if (int(atomicAdd(&shard.searchers, 1u)) < listed) {
                const u32 probes = probes_for(load(&control(heap).reach) | 1);
                found = find_bit(list_of(heap, cls), probes, noise());
            }
            atomicSub(&shard.searchers, 1u);
        }
        if (found == NONE) pause(256);
    }
    return {0, 0, 0};
}

// Slots for some of the lanes of `warp` whose `cls` is not NONE. False for a lane that can stop
// trying.
HALOMEM_FN bool take_freed(const Heap& heap, u32 warp, u32 cls, void*& block) {
    const Group group(warp, cls);
    Reservation got = {0, 0, 0};
    if (cls != NONE && group.leads()) {
        got = reserve(heap, cls, group.size());
        fence();
    }
    __syncwarp(warp);
    const u32 slab = group.from_leader(got.slab), count = group.from_leader(got.count);
    // Where the freed slots are the slab's first, the count is a guess that no other lane makes.
    u32 slot = group.from_leader(got.freed_before) - count + group.rank();
    const bool takes = group.rank() < count;
    const u32 slots = slots_in(takes ? cls : 0), bit = 1u << slot % 32;
    u32* bitmap = bitmap_of(heap, slab, slots);

    const Group word(warp, takes ? cls << 16 | slot / 32 : NONE);
    const u32 bits = word.later_bits(bit) | bit;
    u32 before = 0;
    if (takes && word.leads()) before = atomicAnd(bitmap + slot / 32, ~bits);
    before = word.from_leader(before);
    if (takes && !(before & bit)) {
        slot = take_any_bit(heap, bitmap, slots,
                            got.freed_before == 1 ? load(hint_of(heap, slab)) : noise());
    }
    fence();
    __syncwarp(warp);
    if (takes && slot != NONE) block = slab_start(heap, slab) + slot * slot_size(cls);
    return count > 0 && !takes;
}

// Frees the slot or the run at `offset` for each lane of `warp` that has one.
HALOMEM_FN Reason give_slot(const Heap& heap, u32 warp, bool gives, u64 offset) {
    const u32 slab = gives ? u32(offset >> SLAB_SHIFT) : 0, within = u32(offset) % SLAB;
    const u32 state = gives ? load(state_of(heap, slab)) : 0;
    const u32 cls = class_in(state) < CLASSES ? class_in(state) : 0;
    const bool gives_run = is_in_run(class_in(state));
    gives = gives && !gives_run;
    const u32 slot = within / slot_size(cls), slots = slots_in(cls), bit = 1u << slot % 32;
    Reason reason = Reason::None;
    if (gives && class_in(state) == NONE) {
        const bool was_used = offset >= heap.metadata && slab < load(&control(heap).reach);
        reason = was_used ? Reason::DoubleFree : Reason::ForeignFree;
    } else if (gives && (slot * slot_size(cls) != within || slot >= slots ||
                         (heap.checked && is_unissued(heap, cls, slab, slot)))) {
        reason = Reason::ForeignFree;
    }
    gives = gives && reason == Reason::None;

    const Group word(warp, gives ? slab << 11 | slot / 32 : NONE);
    const u32 later = word.later_bits(bit);
    // The slot's next owner must come after all that its last one did.
    __syncwarp(warp);
    fence();
    u32 before = 0;
    if (gives && word.leads()) {
        if (freed_in(state) <= 0) store(hint_of(heap, slab), slot);
        before = atomicOr(bitmap_of(heap, slab, slots) + slot / 32, later | bit);
    }
    if ((word.from_leader(before) | later) & bit && gives)
        reason = Reason::DoubleFree, gives = false;

    const Group mates(warp, gives ? slab : NONE);
    __syncwarp(warp);
    fence();
    if (gives && mates.leads()) count_freed(heap, slab, mates.size());
    return gives_run ? give_run(heap, offset, class_in(state)) : reason;
}

}  // namespace detail
}  // namespace halomem
