// The runtime's statistics and segments, in PyTorch's types.
//
// There is one heap of mapped pages, so everything is in the "large" pool of expandable segments.
#pragma once

#include "cuda_history.h"

namespace halomem {

inline c10::CachingAllocator::StatArray stat_array(const Count& count) {
    using c10::CachingAllocator::StatType;
    c10::CachingAllocator::StatArray stats;
    for (const StatType type : {StatType::AGGREGATE, StatType::LARGE_POOL}) {
        auto& stat = stats[size_t(type)];
        stat.current = int64_t(count.current), stat.peak = int64_t(count.peak);
        stat.allocated = int64_t(count.added), stat.freed = int64_t(count.removed);
    }
    return stats;
}

inline DeviceStats device_stats(DeviceIndex device) {
    const Statistics ours = runtime->statistics(device);
    DeviceStats stats;
    stats.allocation = stats.active = stat_array(ours.blocks);
    stats.allocated_bytes = stats.active_bytes = stat_array(ours.allocated);
    stats.requested_bytes = stat_array(ours.requested);
    stats.reserved_bytes = stat_array(ours.reserved);
    stats.segment = stat_array(ours.segments);
    stats.num_device_alloc = int64_t(ours.maps);
    stats.num_device_free = int64_t(ours.unmaps);
    stats.num_ooms = int64_t(ours.refusals);
    stats.max_split_size = -1;
    const auto add = [](void* to, PoolId pool, Count reserved) {
        set_reserved(*static_cast<DeviceStats*>(to), mempool_id(pool), stat_array(reserved));
    };
    runtime->pool_statistics(device, add, &stats);
    return stats;
}

// Calls `visit` with each segment of `pool`, or with every segment if `pool` is {0, 0}.
template <class Visit>
void for_each_segment(MempoolId_t pool, Visit visit) {
    const auto forward = [](void* to, const Segment* segment) noexcept {
        (*static_cast<Visit*>(to))(*segment);
    };
    runtime->segments(pool_id(pool), forward, &visit);
}

inline stock::SegmentInfo segment_info(const Segment& segment, History& history) {
    stock::SegmentInfo info;
    info.device = DeviceIndex(segment.device);
    info.address = segment.pieces[0].address;
    info.is_large = true;
    info.is_expandable = segment.number == 0;
    info.owner_private_pool_id = mempool_id(segment.pool);
    set_order(info, int32_t(segment.number));
    for (const Piece* piece = segment.pieces; piece < segment.pieces + segment.piece_count;
         piece++) {
        stock::BlockInfo& block = info.blocks.emplace_back();
        block.size = piece->size;
        block.requested_size = piece->requested;
        block.allocated = block.active = piece->object != 0;
        block.context_when_allocated = history.birth_of(segment.device, piece->object);
        info.total_size += piece->size;
        info.requested_size += piece->requested;
        info.allocated_size = info.active_size += block.allocated ? piece->size : 0;
    }
    return info;
}

// The objects of a private pool. Inductor's CUDA graph trees save this, and later restore the pool
// from it.
struct Checkpoint final : stock::AllocatorState {
    MempoolId_t pool;
    std::vector<Piece> objects;

    Checkpoint(DeviceIndex device, MempoolId_t of) : pool(of) {
        TORCH_CHECK(runtime->pool_users(device, pool_id(pool)) > 0, "Could not find pool of id");
        for_each_segment(pool, [&](const Segment& segment) {
            if (segment.device != uint32_t(device)) return;
            std::copy_if(segment.pieces, segment.pieces + segment.piece_count,
                         std::back_inserter(objects),
                         [](const Piece& it) { return it.object != 0; });
        });
    }
};

}  // namespace halomem
