// The heap's memory as the device sees it. src/syncmalloc/layout.rs is the host's side of this.
#pragma once
#include "platform.cuh"

// What halomem_prepare fills in. Pass it to a kernel by value.
struct halomem_handle {
    halomem::u32 version;
    halomem::u32 slabs;        // The addresses from `base` on hold this many slabs,
    halomem::u32 large_pages;  // and then this many pages of large blocks.
    halomem::u32 kept;         // The slabs below this are the tables and the reserve.
    unsigned char page_shift, shard_mask, checked, keeps_spares;
    halomem::u32 stock, heat, states, open, metadata;  // Offsets of the tables, and of their end.
    halomem::u64 timeout_ns;
    char* base;
    halomem::u64* mail;
};

namespace halomem {

typedef halomem_handle Heap;

// Why a call failed. The numbers are those of halomem_status in halomem.h.
enum class Reason : u32 {
    None,
    Full,
    Timeout,
    Stopped,
    DoubleFree,
    ForeignFree,
    BadHandle,
    Driver
};

namespace detail {

constexpr u32 VERSION = 0x484d0002;
constexpr u32 NONE = ~0u;

constexpr u32 SLAB_SHIFT = 20, SLAB = 1u << SLAB_SHIFT;
constexpr u32 CLASSES = 55, LARGEST_SMALL = 448 * 1024, LARGEST_RUN = 4 * SLAB;
constexpr u32 MOST_SHARDS = 8, OPENINGS = 64, BOXES = 1024;
// Bitmaps are searched this many words at a time, and are a whole number of probes long.
constexpr u32 PROBE = 8, PROBE_BITS = PROBE * 32;

// One of several entrances to a size class, so that no counter takes every warp's atomic.
struct alignas(128) Shard {
    u64 tickets;    // Fresh slots handed out so far.
    u32 listed;     // How many slabs of the class have freed slots. Every shard has a copy.
    u32 recent;     // One that had, lately.
    u32 searchers;  // Warps that are looking for another.
    alignas(128) u64 openings[OPENINGS];
};

// It lies at `base`, and starts as zeros but for `stocked`.
struct Control {
    alignas(128) u32 stocked;  // Empty slabs of the reserve.
    alignas(128) u32 spares;   // Other empty slabs, which the host may ask for.
    alignas(128) u32 reach;    // The device has had no slab from here on.
    u32 spares_end;            // A guess at where the spares end.
    u32 returning;             // Threads that are sending a spare to the host.
    alignas(128) u32 next_box;
    u32 late_claims, late_tickets;  // For the queue of frees that found no box.
    u64 stalled;                    // One more than the host's pulse when a request last timed out.
    u64 looked;                     // The tick in which a thread last looked at that pulse.
    u64 verdict;                    // Such a tick, over the reason that it found.
    alignas(128) u32 boxes[BOXES];
    Shard shards[CLASSES][MOST_SHARDS];
};
static_assert(sizeof(Control) <= 320 * 1024 && sizeof(Heap) == 64, "see layout.rs");

HALOMEM_FN Control& control(const Heap& heap) { return *reinterpret_cast<Control*>(heap.base); }

HALOMEM_FN u32* table(const Heap& heap, u32 offset) {
    return reinterpret_cast<u32*>(heap.base + offset);
}

// Sizes rise by 16 up to 128, and then by a quarter of each power of two.
HALOMEM_FN u32 class_for(u32 size) {
    if (size <= 128) return size ? (size - 1) / 16 : 0;
    const u32 power = 31 - __clz(size - 1);
    return 4 * power - 24 + ((size - 1) >> (power - 2));
}

HALOMEM_FN u32 slot_size(u32 cls) {
    return cls < 8 ? 16 * (cls + 1) : (5 + cls % 4) << (cls / 4 + 3);
}

// A slab holds its slots, then a bitmap of those that were freed, then a hint at one of those.
HALOMEM_FN u32 slots_in(u32 cls) { return (SLAB - 64) * 8 / (slot_size(cls) * 8 + 1); }
HALOMEM_FN u32 probes_for(u32 bits) { return (bits + PROBE_BITS - 1) / PROBE_BITS; }

HALOMEM_FN char* slab_start(const Heap& heap, u32 slab) {
    return heap.base + (u64(slab) << SLAB_SHIFT);
}

HALOMEM_FN u32* hint_of(const Heap& heap, u32 slab) {
    return reinterpret_cast<u32*>(slab_start(heap, slab) + SLAB - 32);
}

// Whether the slab may stay on the device once it is empty. Clearing the hint leaves this alone.
HALOMEM_FN u32* stays_of(const Heap& heap, u32 slab) { return hint_of(heap, slab) + 4; }

HALOMEM_FN u32* bitmap_of(const Heap& heap, u32 slab, u32 slots) {
    return hint_of(heap, slab) - probes_for(slots) * PROBE;
}

// Neighbouring slabs are busy together, so their states lie in different cache lines.
HALOMEM_FN u32* state_of(const Heap& heap, u32 slab) {
    return table(heap, heap.states) + slab % 64 * (heap.slabs / 64) + slab / 64;
}

// A state is a class's tag, or zero, plus the freed slots that nobody has reserved. That count is
// too low, even negative, while a warp that asked for too many has yet to give them back.
HALOMEM_FN u32 tag(u32 cls) { return (cls + 1) << 24; }
HALOMEM_FN u32 class_in(u32 state) { return ((state + (1u << 23)) >> 24) - 1; }
HALOMEM_FN int freed_in(u32 state) { return int(state << 8) >> 8; }

}  // namespace detail
}  // namespace halomem
