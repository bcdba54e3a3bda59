// Empty slabs on the device. Those of the reserve stay until a trim. The others are *spares*, which
// go back to the host as soon as anybody needs the room.
#pragma once
#include "ring.cuh"

namespace halomem {
namespace detail {

// The host answers a request for a slab with its offset. The bits below that count the slabs after
// it that are granted too, and say whether any of them lies in the host's memory.
constexpr u64 IS_IN_HOST = 1, MORE_SHIFT = 1;

HALOMEM_FN u32* spare_bitmap(const Heap& heap) { return table(heap, heap.stock) + heap.slabs / 32; }

// Takes one off a count. Gives what that was, or 0.
HALOMEM_FN u32 count_off(u32* count) {
    if (int(load(count)) <= 0) return 0;
    const int before = atomicSub(count, 1u);
    if (before <= 0) return atomicAdd(count, 1u), 0;
    fence();
    return before;
}

// While the slabs of a bitmap are one run, each taker's first guess is its own.

HALOMEM_FN u32 take_reserved(const Heap& heap) {
    const u32 count = count_off(&control(heap).stocked), guess = heap.kept - count;
    if (count == 0) return NONE;
    u32* bitmap = table(heap, heap.stock);
    const u32 slab =
        take_bit(bitmap, guess) ? guess : take_any_bit(heap, bitmap, heap.kept, noise());
    fence();
    if (slab == NONE) atomicAdd(&control(heap).stocked, 1u);
    return slab;
}

HALOMEM_FN u32 take_spare(const Heap& heap) {
    Control& shared = control(heap);
    const u32 count = count_off(&shared.spares);
    if (count == 0) return NONE;
    u32* bitmap = spare_bitmap(heap);
    u32 slab = load(&shared.spares_end) - count;
    // Each gap in the run leaves a slab below all the guesses, so the search begins there.
    u32 from = heap.kept + noise() % 32;
    for (Patience patience; slab >= heap.slabs || !take_bit(bitmap, slab); from = noise()) {
        const bool lasts = patience.lasts(peer_limit(heap));
        slab = lasts ? find_bit(bitmap, probes_for(load(&shared.reach)), from) : NONE;
        if (!lasts) break;
    }
    fence();
    if (slab == NONE) atomicAdd(&shared.spares, 1u);
    return slab;
}

HALOMEM_FN u32 take_stocked(const Heap& heap) {
    const u32 slab = take_reserved(heap);
    return slab != NONE ? slab : take_spare(heap);
}

HALOMEM_FN void tell_of_spares(const Heap& heap) { store_system(heap.mail + HAS_SPARES, 1ull); }

HALOMEM_FN void add_spares(const Heap& heap, u32 first, u32 count) {
    fence();
#pragma unroll 1
    for (u32 slab = first; slab < first + count; ++slab)
        atomicOr(spare_bitmap(heap) + slab / 32, 1u << slab % 32);
    atomicMax(&control(heap).spares_end, first + count);
    fence();
    if (int(atomicAdd(&control(heap).spares, count)) > 0) return;
    // The host must not hear of them, and ask, before they can be found.
    fence_system();
    tell_of_spares(heap);
}

HALOMEM_FN void send_to_host(const Heap& heap, u32 slab) {
    const Reason reason = ask(heap, GIVE_SLAB, u64(slab) << SLAB_SHIFT, false).reason;
    if (reason != Reason::None) report(heap, reason, u64(slab_start(heap, slab)), true);
}

HALOMEM_FN void restock(const Heap& heap, u32 slab) {
    fence();
    atomicOr(table(heap, heap.stock) + slab / 32, 1u << slab % 32);
    fence();
    atomicAdd(&control(heap).stocked, 1u);
}

// For a slab that has become empty.
HALOMEM_FN void retire(const Heap& heap, u32 slab) {
    if (slab < heap.kept) return restock(heap, slab);
    fence();
    load(stays_of(heap, slab)) ? add_spares(heap, slab, 1) : send_to_host(heap, slab);
}

// An empty slab from the stock or, failing that, from the host. The first request is for device
// memory only, since spares may have come in by the time that it is refused.
HALOMEM_FN Reason take_slab(const Heap& heap, u32& slab) {
    Reply reply = {Reason::Full, 0};
#pragma unroll 1
    for (u32 asked = !heap.keeps_spares; (slab = take_stocked(heap)) == NONE; ++asked) {
        if (asked == 2 || reply.reason != Reason::Full) return reply.reason;
        reply = ask(heap, TAKE_SLAB, asked == 0 ? ONLY_FAST : 0, true);
        if (reply.reason != Reason::None) continue;
        slab = u32(reply.offset >> SLAB_SHIFT);
        break;
    }
    const u32 more = u32(reply.offset) % SLAB >> MORE_SHIFT;
    store(stays_of(heap, slab), u32(heap.keeps_spares && !(reply.offset & IS_IN_HOST)));
    atomicMax(&control(heap).reach, slab + 1 + more);
    if (more > 0) add_spares(heap, slab + 1, more);
    return Reason::None;
}

// Sends spares to the host until there are none. Any number of threads may do so together.
HALOMEM_FN void return_spares(const Heap& heap) {
    Control& shared = control(heap);
#pragma unroll 1
    for (u32 left = heap.slabs; int(load(&shared.spares)) > 0; --left) {
        if (left == 0) return tell_of_spares(heap);
        atomicAdd(&shared.returning, 1u);
        fence();
        const u32 slab = take_spare(heap);
        if (slab != NONE) send_to_host(heap, slab);
        fence_system();
        atomicSub(&shared.returning, 1u);
    }
    store(&shared.spares_end, 0u);
}

}  // namespace detail
}  // namespace halomem
