// PyTorch's CPU allocator, for jobs that tier the CPU's memory.
#pragma once

#include <c10/core/CPUAllocator.h>

#include "calls.h"

namespace halomem {

inline c10::Allocator* stock_allocator;

inline void free_block(void* context) {
    // Raw pointers are freed here too, and may have come from the stock allocator before ours.
    if (!runtime->free(number(context))) stock_allocator->raw_deleter()(context);
}

struct CpuAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        uint64_t address = 0;
        const Request request = {size, 0, {}, {}, 0};
        if (size > 0) check(runtime->allocate(&request, &address));
        if (address == 0) return stock_allocator->allocate(size);
        return {pointer(address), pointer(address), &free_block, c10::Device(c10::kCPU)};
    }

    c10::DeleterFnPtr raw_deleter() const override { return &free_block; }

    void copy_data(void* to, const void* from, size_t size) const override {
        default_copy_data(to, from, size);
    }
};

inline void install_allocator() {
    stock_allocator = c10::GetCPUAllocator();
    c10::SetCPUAllocator(new CpuAllocator);
}

inline Status current_stream(uint32_t, JobStream* stream) noexcept {
    *stream = {};
    return {Outcome::Done, nullptr};
}

inline void record(const Event* event) noexcept {
    if (event->piece.requested == 0 || !c10::memoryProfilingEnabled()) return;
    const bool comes = event->kind == EventKind::Allocated || event->kind == EventKind::Arrived;
    const auto size = int64_t(event->piece.requested);
    without_exceptions([&] {
        c10::reportMemoryUsageToProfiler(pointer(event->piece.address), comes ? size : -size,
                                         event->allocated, event->reserved, c10::Device(c10::kCPU));
    });
}

inline Status get_segment(const Request*, uint64_t*) noexcept {
    return {Outcome::Failed, "the CPU has no private pools"};
}

inline Status put_segment(uint32_t, PoolId, uint64_t) noexcept { return get_segment({}, {}); }

}  // namespace halomem
