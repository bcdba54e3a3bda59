// Which private pool a request goes to, and when graphs are being captured.
//
// PyTorch opens a route to a pool with a filter on streams, both for `use_mem_pool` and just before
// it captures a graph. A capture's filter accepts only streams that are capturing, which tells the
// two apart. PyTorch may never close the route of a capture that failed.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "generators.h"
#include "releases.h"

namespace halomem {

inline PoolId pool_id(MempoolId_t pool) { return {pool.first, pool.second}; }
inline MempoolId_t mempool_id(PoolId pool) { return {pool.of_graph, pool.of_user}; }

class Routes {
public:
    using Filter = std::function<bool(cudaStream_t)>;

    void open(DeviceIndex device, MempoolId_t pool, Filter filter) {
        const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device).stream();
        const std::lock_guard held(mutex_);
        end_finished_captures();
        TORCH_CHECK(find(device, pool) == routes_.end(),
                    "beginAllocateToPool: already recording to mempool_id");
        const bool is_capture = !filter(stream);
        if (is_capture) has_captured = true;
        if (is_capture) check(runtime->begin_capture(device, pool_id(pool)));
        check(runtime->retain_pool(device, pool_id(pool)));
        if (is_capture) captures_.push_back({device, pool, stream, std::this_thread::get_id()});
        routes_.push_back({device, pool, std::move(filter)});
        is_in_use_ = true;
    }

    void close(DeviceIndex device, MempoolId_t pool) {
        const std::lock_guard held(mutex_);
        const auto route = find(device, pool);
        TORCH_CHECK(route != routes_.end(),
                    "endAllocatePool: not currently recording to mempool_id");
        routes_.erase(route);
        end_finished_captures();
    }

    // The newest route that accepts the stream wins.
    PoolId pool_for(DeviceIndex device, cudaStream_t stream) {
        if (!is_in_use_) return {0, 0};
        const std::lock_guard held(mutex_);
        end_finished_captures();
        const auto route = std::find_if(routes_.rbegin(), routes_.rend(), [&](const Route& it) {
            return it.device == device && it.accepts && it.accepts(stream);
        });
        return route == routes_.rend() ? PoolId{0, 0} : pool_id(route->pool);
    }

    // A block that is freed after a failed capture must not be kept for its graph.
    void before_free() noexcept {
        if (!is_in_use_) return;
        const std::lock_guard held(mutex_);
        without_exceptions([&] { end_finished_captures(); });
    }

private:
    struct Route {
        DeviceIndex device;
        MempoolId_t pool;
        // Empty once its capture is over, since it refers to a graph that may be gone.
        Filter accepts;
    };

    struct Capture {
        DeviceIndex device;
        MempoolId_t pool;
        cudaStream_t stream;
        // The capturing thread. Another can't tell a capture that has ended from one yet to start.
        std::thread::id thread;
    };

    std::vector<Route>::iterator find(DeviceIndex device, MempoolId_t pool) {
        const auto is_it = [&](const Route& it) { return it.device == device && it.pool == pool; };
        return std::find_if(routes_.begin(), routes_.end(), is_it);
    }

    static bool is_capturing(cudaStream_t stream) {
        auto status = cudaStreamCaptureStatusNone;
        if (stream != nullptr && cudaStreamIsCapturing(stream, &status) != cudaSuccess) {
            cudaGetLastError();
        }
        return status != cudaStreamCaptureStatusNone;
    }

    void end_finished_captures() {
        for (size_t index = captures_.size(); index-- > 0;) {
            const Capture capture = captures_[index];
            const auto route = find(capture.device, capture.pool);
            const bool has_started =
                route == routes_.end() || capture.thread == std::this_thread::get_id();
            if (!has_started || is_capturing(capture.stream)) continue;
            if (route != routes_.end()) route->accepts = nullptr;
            captures_.erase(captures_.begin() + index);
            const auto is_here = [&](const Capture& it) { return it.device == capture.device; };
            if (std::none_of(captures_.begin(), captures_.end(), is_here)) {
                check(runtime->end_capture(capture.device));
            }
        }
        const auto is_live = [](const Route& it) { return bool(it.accepts); };
        is_in_use_ = !captures_.empty() || std::any_of(routes_.begin(), routes_.end(), is_live);
    }

    std::mutex mutex_;
    std::vector<Route> routes_;
    std::vector<Capture> captures_;
    std::atomic<bool> is_in_use_ = false;
};

}  // namespace halomem
