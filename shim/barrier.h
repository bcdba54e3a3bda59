// The barrier: while a storage is armed, the runtime hears of whatever takes its mutable address.
//
// Every function here needs `barrier_mutex`, except those that PyTorch calls.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/impl/COWDeleter.h>
#include <sched.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <vector>

#include "releases.h"

namespace halomem {

// A spin lock, since it is taken several times for each operand, and only for a few instructions.
class BriefLock {
public:
    void lock() {
        while (is_held_.exchange(true, std::memory_order_acquire)) sched_yield();
    }
    void unlock() { is_held_.store(false, std::memory_order_release); }

private:
    std::atomic<bool> is_held_ = false;
};

// It is never held while the runtime is called.
inline BriefLock barrier_mutex;

// The storage's `DataPtr`. The checked accessors would trigger the barrier, or throw for a stale
// output of a CUDA graph.
inline c10::DataPtr& data_of(c10::StorageImpl& storage) {
    return storage._mutable_data_ptr_no_checks();
}

// Another thread may read the address meanwhile, and sees the old or the new one.
inline void overwrite(c10::StorageImpl& storage, void* address, void* context,
                      c10::DeleterFnPtr deleter) {
    static_cast<void>(data_of(storage).release_context());
    storage.set_data_ptr_noswap({address, context, deleter, storage.device()});
}

inline uint64_t plain_context(c10::StorageImpl& storage) {
    const c10::DataPtr& data = data_of(storage);
    return data.get_deleter() == &free_block ? number(data.get_context()) : 0;
}

#ifdef HALOMEM_HAS_MATERIALIZER

inline uint64_t context_of(c10::StorageImpl& storage) { return plain_context(storage); }
inline bool is_armed(c10::StorageImpl& storage) { return storage.has_materializer(); }
inline void disarm(c10::StorageImpl& storage) { storage.clear_materializer(); }
inline void add_barrier(c10::StorageImpl&) {}
inline void remove_barrier(c10::StorageImpl& storage) { disarm(storage); }

inline void arm(c10::StorageImpl& storage) {
    storage.set_materializer([](c10::StorageImpl* taken) {
        std::unique_lock held(barrier_mutex);
        const uint64_t context = context_of(*taken);
        held.unlock();
        check(runtime->expose(context));
    });
}

#else

// An armed storage poses as copy-on-write. At the first mutable access PyTorch then asks the
// storage's allocator for a clone, and a `Trap` answers with the block itself.
struct Trap final : c10::Allocator {
    c10::StorageImpl* storage = nullptr;
    c10::Allocator* usual = nullptr;
    // The storage's own deleter context, kept here while the storage is armed.
    uint64_t context = 0;

    c10::DataPtr allocate(size_t size) override;

    void copy_data(void* to, const void* from, size_t size) const override {
        if (!std::exchange(has_sprung, false)) usual->copy_data(to, from, size);
    }

    c10::DeleterFnPtr raw_deleter() const override { return usual->raw_deleter(); }

    static inline thread_local bool has_sprung = false;
    // Other storages may have copied a trap's address, so none is ever deleted.
    static inline auto& spare = *new std::vector<Trap*>;
};

// The context of all armed storages. Its count never falls to the last reference.
inline c10::impl::cow::COWDeleterContext* shared_context() {
    static auto* const shared = [] {
        auto* context = new c10::impl::cow::COWDeleterContext({nullptr, [](void*) {}});
        for (int racing = 0; racing < 4096; racing++) context->increment_refcount();
        return context;
    }();
    return shared;
}

// The return address of `allocate` when PyTorch calls it to clone a storage. It tells that call
// from one for a resize.
inline void* place_of_cloning() {
    struct Probe final : c10::Allocator {
        void* caller = nullptr;
        c10::DataPtr allocate(size_t) override {
            caller = __builtin_return_address(0);
            return {};
        }
        void copy_data(void*, const void*, size_t) const override {}
    };
    static void* const place = [] {
        Probe probe;
        shared_context()->increment_refcount();
        c10::DataPtr data(nullptr, shared_context(), c10::impl::cow::cow_deleter, c10::kCPU);
        c10::StorageImpl({}, 0, std::move(data), &probe, false).mutable_data();
        return probe.caller;
    }();
    return place;
}

inline bool is_armed(c10::StorageImpl& storage) {
    return data_of(storage).get_context() == shared_context();
}

inline Trap* trap_of(c10::StorageImpl& storage) {
    c10::Allocator* allocator = storage.allocator();
    if (allocator == nullptr || typeid(*allocator) != typeid(Trap)) return nullptr;
    auto* trap = static_cast<Trap*>(allocator);
    return trap->storage == &storage ? trap : nullptr;
}

inline uint64_t context_of(c10::StorageImpl& storage) {
    if (!is_armed(storage)) return plain_context(storage);
    return static_cast<Trap*>(storage.allocator())->context;
}

inline void arm(c10::StorageImpl& storage) {
    static_cast<Trap*>(storage.allocator())->context = plain_context(storage);
    shared_context()->increment_refcount();
    overwrite(storage, data_of(storage).get(), shared_context(), c10::impl::cow::cow_deleter);
}

inline void disarm(c10::StorageImpl& storage) {
    if (!is_armed(storage)) return;
    overwrite(storage, data_of(storage).get(), pointer(context_of(storage)), &free_block);
}

inline void remove_barrier(c10::StorageImpl& storage) {
    disarm(storage);
    if (Trap* trap = trap_of(storage)) {
        storage.set_allocator(trap->usual);
        trap->storage = nullptr;
        Trap::spare.push_back(trap);
    }
}

// The shared context would hide an armed storage's death from our deleter. So a storage with a
// barrier gets the vtable of this subclass, which adds no fields.
struct StorageWithBarrier final : c10::StorageImpl {
    StorageWithBarrier() : StorageImpl({}, 0, c10::DataPtr(), nullptr, false) {}

    // PyTorch calls it in place of the destructor, since a claim is a weak reference.
    void release_resources() override {
        std::unique_lock held(barrier_mutex);
        remove_barrier(*this);
        const c10::DataPtr dying = std::move(data_of(*this));
        StorageImpl::release_resources();
        held.unlock();
    }
};

inline void add_barrier(c10::StorageImpl& storage) {
    static const auto* const model = new StorageWithBarrier;
    static_assert(sizeof(StorageWithBarrier) == sizeof(c10::StorageImpl));
    std::memcpy(static_cast<void*>(&storage), static_cast<const void*>(model), sizeof(void*));
    if (trap_of(storage) != nullptr) return;
    if (Trap::spare.empty()) Trap::spare.push_back(new Trap);
    Trap* trap = Trap::spare.back();
    Trap::spare.pop_back();
    trap->storage = &storage;
    trap->usual = c10::GetAllocator(OUR_DEVICE);
    storage.set_allocator(trap);
}

inline c10::DataPtr Trap::allocate(size_t size) {
    const bool is_cloning = __builtin_return_address(0) == place_of_cloning();
    std::unique_lock held(barrier_mutex);
    c10::StorageImpl* const taken = storage;
    const uint64_t claim = taken ? context_of(*taken) : 0;
    const bool is_exposed = is_claimed(claim) && (is_cloning || is_armed(*taken));
    held.unlock();
    // Restore the reference that PyTorch has dropped, since the storage stays armed if this fails.
    if (is_cloning) shared_context()->increment_refcount();
    if (is_exposed) check(runtime->expose(claim));
    if (!is_cloning || !is_exposed) return usual->allocate(size);
    held.lock();
    has_sprung = true;
    return {data_of(*taken).get(), pointer(context_of(*taken)), &free_block, taken->device()};
}

#endif

}  // namespace halomem
