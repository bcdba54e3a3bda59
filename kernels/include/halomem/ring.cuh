// Requests to the host's service. src/syncmalloc/ring.rs describes the protocol, and checks it.
#pragma once
#include "tools.cuh"

namespace halomem {
namespace detail {

enum Op : u32 { TAKE_SLAB = 1, TAKE_BLOCK, GIVE_SLAB, GIVE_BLOCK, CANCEL };

// Where things are in `mail`, in words.
constexpr u32 REQUESTS = 0, REPLIES = BOXES, PULSE = 2 * BOXES, FAILURES = PULSE + 16;
constexpr u32 LATE_READ = PULSE + 1, HAS_SPARES = FAILURES + 8, LATE = FAILURES + 16;
constexpr u64 STOPPED = ~0ull, LARGEST_VALUE = (1ull << 52) - 1;
// In a request for a slab, or beside a run's length or a block's size: refuse it sooner than use
// the host's memory.
constexpr u64 ONLY_FAST = 1ull << 51;
// A box's word on the device holds these, under the number of its last request.
constexpr u32 BUSY = 1, UNANSWERED = 2;

struct Reply {
    Reason reason;
    u64 offset;
};

// A power of two, so that tickets may wrap.
HALOMEM_FN u32 late_places(const Heap& heap) { return 8u << (31 - __clz(heap.slabs - 1)); }

// Leaves a reason, and the size or the address that it is about, where the host can read it.
HALOMEM_FN void report(const Heap& heap, Reason reason, u64 about, bool is_free) {
    const u64 most = (1ull << 62) - 1, flags = u64(2 + is_free) << 62;
    store_system(heap.mail + FAILURES + u32(reason), (about < most ? about : most) | flags);
}

HALOMEM_FN void send(const Heap& heap, u32 box, u32 number, Op op, u64 value) {
    // What this thread wrote to a block, or saw written, must land before the block's free does.
    fence_system();
    store_system(heap.mail + REQUESTS + box, u64(number) << 56 | u64(op) << 52 | value);
}

HALOMEM_FN void leave_box(const Heap& heap, u32 box, u32 number, u32 flags) {
    fence();
    atomicExch(control(heap).boxes + box, number << 8 | flags);
}

// Takes a box whose last request has been answered, and gives the number for the next; or NONE.
HALOMEM_FN u32 enter_box(const Heap& heap, u32 box) {
    const u32 state = atomicOr(control(heap).boxes + box, BUSY), number = state >> 8;
    if (state & BUSY) return NONE;
    fence();
    if (!(state & UNANSWERED) || load_system(heap.mail + REPLIES + box) >> 56 == number) {
        return (number + 1) % 256;
    }
    leave_box(heap, box, number, UNANSWERED);
    return NONE;
}

// Once one request has timed out, the others give up too until the host's pulse moves. Otherwise
// each call of a long kernel would wait its own timeout.
HALOMEM_FN Reason service_trouble(const Heap& heap, bool timed_out) {
    // Reads of one word of the host's queue up, a microsecond or two each. So one thread looks in
    // each tick of 65 microseconds, and tells the others.
    Control& shared = control(heap);
    const u64 tick = nanoseconds() >> 16, verdict = load(&shared.verdict);
    Reason reason = (verdict >> 8) + 1 >= tick ? Reason(verdict & 255) : Reason::None;
    const bool looks = load(&shared.looked) != tick && atomicExch(&shared.looked, tick) != tick;
    if (looks || (timed_out && reason == Reason::None)) {
        const u64 pulse = load_system(heap.mail + PULSE);
        if (timed_out) store(&shared.stalled, pulse + 1);
        reason = timed_out || load(&shared.stalled) == pulse + 1 ? Reason::Timeout : Reason::None;
        if (pulse == STOPPED) reason = Reason::Stopped;
        store(&shared.verdict, tick << 8 | u32(reason));
    }
    return reason;
}

// For a free that can't wait for a box. The queue has a place for each block that kernels can have
// allocated at once, so only blocks that the host allocated, or wrong frees, can fill it.
HALOMEM_FN bool queue_late(const Heap& heap, Op op, u64 value) {
    Control& shared = control(heap);
    const u32 places = late_places(heap), claim = atomicAdd(&shared.late_claims, 1u);
    if (int(claim - u32(load_system(heap.mail + LATE_READ))) >= int(places)) {
        atomicSub(&shared.late_claims, 1u);
        return false;
    }
    fence_system();
    const u32 place = atomicAdd(&shared.late_tickets, 1u) % places;
    fence_system();
    store_system(heap.mail + LATE + place, u64(op) << 52 | value);
    return true;
}

// One loop takes a box and waits in it, so a lane that has a box never waits for one that has none.
HALOMEM_FN Reply ask(const Heap& heap, Op op, u64 value, bool wants_reply) {
    const bool takes = op == TAKE_SLAB || op == TAKE_BLOCK;
    u32 box = atomicAdd(&control(heap).next_box, 1u) % BOXES, number = NONE;
    Patience patience;
    for (u32 polls = 1;; ++polls) {
        if (number != NONE) {
            const u64 reply = load_system(heap.mail + REPLIES + box);
            if (reply >> 56 == number) {
                fence_system();
                leave_box(heap, box, number, 0);
                return {Reason(reply >> 52 & 15), reply & LARGEST_VALUE};
            }
        } else if ((number = enter_box(heap, box)) != NONE) {
            send(heap, box, number, op, value);
            if (!wants_reply) {
                leave_box(heap, box, number, UNANSWERED);
                return {Reason::None, 0};
            }
        } else {
            box = noise() % BOXES;
        }
        const bool timed_out = !patience.lasts(heap.timeout_ns);
        if (!timed_out && polls % 8) continue;
        const Reason reason = service_trouble(heap, timed_out);
        if (reason == Reason::None) continue;
        if (number == NONE) {
            const bool is_queued =
                !takes && reason == Reason::Timeout && queue_late(heap, op, value);
            return {is_queued ? Reason::None : reason, 0};
        }
        if (takes) send(heap, box, number = (number + 1) % 256, CANCEL, 0);
        leave_box(heap, box, number, UNANSWERED);
        return {takes ? reason : Reason::None, 0};
    }
}

}  // namespace detail
}  // namespace halomem
