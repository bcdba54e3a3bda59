// PyTorch's CUDA allocator. Each method converts its arguments and asks the runtime.
//
// It calls only those functions of CUDA's runtime that CUDA 12 and 13 have alike, and finds them
// through PyTorch's own library. So one build serves a release's wheels for both.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include "cuda_figures.h"
#include "cuda_history.h"
#include "cuda_routes.h"
#include "replay.h"

namespace halomem {

class CudaAllocator final : public AnyRelease {
public:
    Routes routes;
    History history;

    explicit CudaAllocator(stock::CUDAAllocator* replaced) : replaced_(replaced) {}

    std::string name() override { return "halomem"; }
    void init(int device_count) override {
        replaced_->init(device_count);
        device_count_ = device_count;
    }
    bool initialized() override { return device_count_ > 0; }
    // Switching the cache off is for debugging. Blocks come from the budget either way.
    void enable(bool value) override { is_enabled_ = value; }
    bool isEnabled() const override { return is_enabled_; }

    // Blocks.

    c10::DataPtr allocate(size_t size) override { return allocate_at(size, nullptr); }

    c10::DataPtr allocate_at(size_t size, void* address) override {
        const DeviceIndex device = c10::cuda::current_device();
        return owned(size ? serve(size, device, stream_of(device), address) : nullptr, device);
    }

    void* raw_alloc(size_t size) override {
        const DeviceIndex device = c10::cuda::current_device();
        return size ? serve(size, device, stream_of(device), nullptr) : nullptr;
    }

    void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
        if (number(stream) == stream_of(c10::cuda::current_device()).handle) return raw_alloc(size);
        const JobStream anybodys = {number(stream), stream != nullptr};
        return size ? serve(size, c10::cuda::current_device(), anybodys, nullptr) : nullptr;
    }

    void raw_delete(void* address) override {
        TORCH_CHECK(address == nullptr || free(address), "invalid device pointer: ", address);
    }

    bool free(void* context) {
        const History::Caller caller(history, stock::RecordContext::ALL);
        routes.before_free();
        return runtime->free(number(context));
    }

    c10::DeleterFnPtr raw_deleter() const override { return &free_block; }

    using AnyRelease::recordStream;
    void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
        check(
            runtime->record_stream(number(data.get()), job_stream(stream), stream.device_index()));
    }

    void* getBaseAllocation(void* address, size_t* size) override {
        const Piece block = block_at(address).second;
        if (size != nullptr) *size = block.size;
        return pointer(block.address);
    }

    // The budget.

    void emptyCache(MempoolId_t pool) override {
        collect_shared_blocks();
        const History::Caller caller(history, stock::RecordContext::ALL);
        check(runtime->empty_cache(pool != MempoolId_t{0, 0}));
    }

    void cacheInfo(DeviceIndex device, size_t* largest) override {
        // cuDNN asks this before it times its algorithms.
        has_tuned = true;
        check(runtime->room_for_scratch(device, largest));
    }

    double getMemoryFraction(DeviceIndex device) override { return runtime->fraction(device); }

    void setMemoryFraction(double fraction, DeviceIndex device) override {
        check(runtime->set_fraction(checked(device), fraction));
    }

    // Statistics and history.

    DeviceStats getDeviceStats(DeviceIndex device) override {
        return device_stats(checked(device));
    }
    void resetPeakStats(DeviceIndex device) override {
        runtime->reset_statistics(checked(device), true);
    }
    void resetAccumulatedStats(DeviceIndex device) override {
        runtime->reset_statistics(checked(device), false);
    }

    stock::SnapshotInfo take_snapshot(MempoolId_t pool, bool with_history) override {
        stock::SnapshotInfo snapshot{};
        snapshot.config_metadata.expandable_segments = true;
        snapshot.config_metadata.max_split_size = SIZE_MAX;
        snapshot.device_traces.resize(device_count_);
        if (with_history) history.copy_to(snapshot);
        for_each_segment(pool, [&](const Segment& segment) {
            snapshot.segments.push_back(segment_info(segment, history));
        });
        for (int device = 0; history.is_on() && device < device_count_; device++) {
            const uint64_t allocated = runtime->statistics(device).allocated.current;
            history.note(TraceEntry::SNAPSHOT, device, {0, 0, allocated, 0, 0});
        }
        return snapshot;
    }

    void set_history(bool is_on, stock::CreateContextFn gather, size_t most_events,
                     stock::RecordContext when, bool clears,
                     const std::vector<std::string>& skipped) override {
        history.configure(is_on, gather, most_events, when, clears, skipped);
    }

    bool isHistoryEnabled() override { return history.is_on(); }
    std::string& metadata() override { return History::metadata; }

    void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& notes) override {
        if (history.is_on()) history.annotate(c10::cuda::current_device(), notes);
    }

    void annotate(const void* address, const std::string& text) override {
        const History::Caller caller(history, stock::RecordContext::ALLOC);
        const auto [device, block] = block_at(address);
        history.annotate(device, block, text);
    }

    Stack stack_of(const void* address) override {
        uint32_t device = 0;
        const Piece block = runtime->block_at(number(address), &device);
        return history.birth_of(device, block.object);
    }

    void pushCompileContext(std::string& context) override {
        History::compile_contexts.push_back(context);
    }

    void popCompileContext() override {
        if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
    }

    void attachAllocatorTraceTracker(stock::AllocatorTraceTracker tracker) override {
        history.track(std::move(tracker));
    }

    void attachOutOfMemoryObserver(stock::OutOfMemoryObserver observer) override {
        const std::lock_guard held(mutex_);
        observers_.push_back(std::move(observer));
    }

    // Private pools.

    void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, Routes::Filter filter) override {
        routes.open(checked(device), pool, std::move(filter));
    }

    void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
        routes.close(device, pool);
    }

    void retain_pool(DeviceIndex device, MempoolId_t pool, PoolAllocator own) override {
        check(runtime->retain_pool(device, pool_id(pool)));
        if (own == nullptr) return;
        set_pool(device, pool, PoolSetting::OwnAllocator);
        const std::lock_guard held(mutex_);
        pool_allocators_[{device, pool}] = std::move(own);
    }

    void releasePool(DeviceIndex device, MempoolId_t pool) override {
        check(runtime->release_pool(device, pool_id(pool)));
    }

    int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
        return int(runtime->pool_users(device, pool_id(pool)));
    }

    void set_pool(DeviceIndex device, MempoolId_t pool, PoolSetting setting) override {
        check(runtime->set_pool(device, pool_id(pool), setting));
    }

    PoolAllocator allocator_of(uint32_t device, PoolId pool) {
        const std::lock_guard held(mutex_);
        return pool_allocators_.at({device, mempool_id(pool)});
    }

    std::shared_ptr<stock::AllocatorState> getCheckpointState(DeviceIndex device,
                                                              MempoolId_t pool) override {
        return std::make_shared<Checkpoint>(device, pool);
    }

    stock::CheckpointDelta setCheckpointPoolState(
        DeviceIndex device, std::shared_ptr<stock::AllocatorState> state) override {
        const auto& saved = dynamic_cast<const Checkpoint&>(*state);
        stock::CheckpointDelta delta;
        for (const Piece& object : Checkpoint(device, saved.pool).objects) {
            raw_delete(delta.ptrs_freed.emplace_back(pointer(object.address)));
        }
        for (const Piece& object : saved.objects) {
            const Request request = {object.requested,
                                     uint32_t(device),
                                     {object.stream, false},
                                     pool_id(saved.pool),
                                     object.address};
            delta.dataptrs_allocd.push_back(owned(serve(request), device));
        }
        return delta;
    }

    bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                  const std::unordered_set<void*>& expected) override {
        const Checkpoint now(device, pool);
        const auto is_expected = [&](const Piece& it) {
            return expected.count(pointer(it.address));
        };
        return now.objects.size() == expected.size() &&
               std::all_of(now.objects.begin(), now.objects.end(), is_expected);
    }

    // Other GPUs and processes.

    void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
        // This is for the memory that other allocators have on that GPU.
        const c10::cuda::CUDAGuard guard(user);
        const cudaError_t error = cudaDeviceEnablePeerAccess(owner, 0);
        if (error == cudaErrorPeerAccessAlreadyEnabled) {
            cudaGetLastError();
        } else {
            C10_CUDA_CHECK(error);
        }
        check(runtime->grant_access(user, owner));
    }

    cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                            cudaStream_t stream, bool is_granted) override {
        const CopyRequest request = {number(to),
                                     uint32_t(to_device),
                                     number(from),
                                     uint32_t(from_device),
                                     size,
                                     number(stream),
                                     uint32_t(c10::cuda::current_device()),
                                     is_granted};
        bool is_queued = false;
        check(runtime->copy(&request, &is_queued));
        // Either end may have moved to the host, so the driver has to find the direction.
        return is_queued ? cudaSuccess : cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
    }

    void copy_data(void* to, const void* from, size_t size) const override {
        const cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();
        C10_CUDA_CHECK(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream));
    }

    stock::ShareableHandle shareIpcHandle(void* address) override {
        Shared shared{};
        check(runtime->share(number(address), &shared));
        const std::string ticket(reinterpret_cast<const char*>(shared.ticket), shared.ticket_size);
        return {ptrdiff_t(shared.offset), stock_handle(shared) + ticket};
    }

    std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
        uint64_t address = 0;
        check(runtime->open_shared(reinterpret_cast<const uint8_t*>(handle.data()), handle.size(),
                                   c10::cuda::current_device(), &address));
        if (address == 0) return replaced_->getIpcDevPtr(std::move(handle));
        return {pointer(address), [](void* start) { runtime->close_shared(number(start)); }};
    }

    static JobStream stream_of(DeviceIndex device) {
        return job_stream(c10::cuda::getCurrentCUDAStream(device));
    }

private:
    // An external stream's id is its handle. Of PyTorch's own, all but the default have odd ids.
    static JobStream job_stream(c10::cuda::CUDAStream stream) {
        return {number(stream.stream()), stream.id() != 0 && stream.id() % 2 == 0};
    }

    static c10::DataPtr owned(void* address, DeviceIndex device) {
        return {address, address, &free_block, c10::Device(c10::kCUDA, device)};
    }

    static std::pair<uint32_t, Piece> block_at(const void* address) {
        uint32_t device = 0;
        const Piece block = runtime->block_at(number(address), &device);
        TORCH_CHECK(block.object != 0, "invalid device pointer: ", address);
        return {device, block};
    }

    // PyTorch frees the blocks that other processes have finished with only when it is asked.
    static bool collect_shared_blocks() {
        bool has_freed = false;
        for (const auto& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
            has_freed |= c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
        }
        return has_freed;
    }

    DeviceIndex checked(DeviceIndex device) const {
        TORCH_CHECK(0 <= device && device < device_count_, "Invalid device argument ", int(device),
                    ": did you call init?");
        return device;
    }

    void* serve(size_t size, DeviceIndex device, JobStream stream, void* address) {
        const PoolId pool = routes.pool_for(device, cudaStream_t(pointer(stream.handle)));
        TORCH_CHECK(address == nullptr || pool.of_graph != 0 || pool.of_user != 0,
                    "halomem can allocate at a given address only within a private pool");
        return serve({size, uint32_t(device), stream, pool, number(address)});
    }

    void* serve(const Request& request) {
        const History::Caller caller(history, stock::RecordContext::STATE);
        uint64_t address = 0;
        const Status status = runtime->allocate(&request, &address);
        if (status.outcome == Outcome::OutOfMemory) {
            const std::string message = status.message;
            if (collect_shared_blocks()) return serve(request);
            tell_of_refusal(request);
            check({status.outcome, message.c_str()});
        }
        check(status);
        TORCH_CHECK(address != 0, "halomem does not work in a forked child; use 'spawn'");
        return pointer(address);
    }

    void tell_of_refusal(const Request& request) {
        const auto device = DeviceIndex(request.device);
        size_t free = 0, total = 0;
        C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
        history.note(TraceEntry::OOM, device, {0, free, request.size, 0, request.stream.handle});
        const Statistics now = runtime->statistics(device);
        c10::reportOutOfMemoryToProfiler(int64_t(request.size), now.allocated.current,
                                         now.reserved.current, c10::Device(c10::kCUDA, device));
        std::unique_lock held(mutex_);
        const auto observers = observers_;
        held.unlock();
        const auto allowed = size_t(double(total) * runtime->fraction(device));
        for (const auto& observer : observers) observer(device, request.size, allowed, free);
    }

    // The stock allocator, which still opens the IPC handles of processes that run without halomem.
    stock::CUDAAllocator* const replaced_;
    std::atomic<int> device_count_ = 0;
    std::atomic<bool> is_enabled_ = true;
    std::mutex mutex_;
    std::vector<stock::OutOfMemoryObserver> observers_;
    std::map<std::pair<int, MempoolId_t>, PoolAllocator> pool_allocators_;
};

// It is never destroyed, since tensors may die after every static object.
inline CudaAllocator* allocator;

inline void free_block(void* context) { allocator->free(context); }

inline void install_allocator() {
    TORCH_CHECK(!stock::get()->initialized(), "its CUDA allocator is in use already");
    allocator = new CudaAllocator(stock::get());
    stock::allocator.store(allocator);
    // From 2.9, `torch.accelerator` finds the allocator here. The highest priority keeps it from
    // being replaced.
    c10::SetAllocator(c10::kCUDA, allocator, UINT8_MAX);
}

inline Status current_stream(uint32_t device, JobStream* stream) noexcept {
    return without_exceptions([&] { *stream = CudaAllocator::stream_of(device); });
}

inline void record(const Event* event) noexcept {
    without_exceptions([&] {
        allocator->history.record(*event);
        if (event->piece.requested == 0 || !c10::memoryProfilingEnabled()) return;
        const bool comes = event->kind == EventKind::Allocated || event->kind == EventKind::Arrived;
        const auto size = int64_t(event->piece.size);
        c10::reportMemoryUsageToProfiler(pointer(event->piece.address), comes ? size : -size,
                                         event->allocated, event->reserved,
                                         c10::Device(c10::kCUDA, DeviceIndex(event->device)));
    });
}

inline Status get_segment(const Request* request, uint64_t* address) noexcept {
    return without_exceptions([&] {
        // The allocator may call cudaMalloc in the middle of a capture.
        const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
        *address = number(
            allocator->allocator_of(request->device, request->pool)->raw_alloc(request->size));
    });
}

inline Status put_segment(uint32_t device, PoolId pool, uint64_t address) noexcept {
    return without_exceptions(
        [&] { allocator->allocator_of(device, pool)->raw_delete(pointer(address)); });
}

}  // namespace halomem
