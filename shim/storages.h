// Reading storages, counting their users, and changing their addresses.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/TensorImpl.h>
#include <c10/util/ScopeExit.h>

#include <atomic>

#include "barrier.h"

namespace halomem {

using StrongStorage = c10::intrusive_ptr<c10::StorageImpl>;

inline c10::StorageImpl& as_storage(void* storage) {
    return *static_cast<c10::StorageImpl*>(storage);
}

inline void* storage_of(void* tensor) noexcept {
    const auto* impl = static_cast<c10::TensorImpl*>(tensor);
    try {
        return impl->has_storage() ? impl->storage().unsafeGetStorageImpl() : nullptr;
    } catch (const c10::Error&) {
        // The wrappers of `torch.func` refuse.
        return nullptr;
    }
}

inline uint64_t size_of(c10::StorageImpl& storage) {
    const c10::SymInt size = storage.sym_nbytes();
    return size.is_heap_allocated() ? 0 : size.as_int_unchecked();
}

inline StorageView view_storage(void* raw) noexcept {
    const std::lock_guard held(barrier_mutex);
    c10::StorageImpl& storage = as_storage(raw);
    const int device = std::max<int>(storage.device().index(), 0);
    return {number(data_of(storage).get()), context_of(storage), size_of(storage),
            uint32_t(device)};
}

inline void claim_storage(void* raw, uint64_t context) noexcept {
    const std::lock_guard held(barrier_mutex);
    c10::StorageImpl& storage = as_storage(raw);
    c10::raw::weak_intrusive_ptr::incref(&storage);
    if (!is_claimed(context)) return;
    add_barrier(storage);
    overwrite(storage, data_of(storage).get(), pointer(context), &free_block);
}

inline void unclaim_storage(void* raw, uint64_t context) noexcept {
    const std::lock_guard held(barrier_mutex);
    c10::StorageImpl& storage = as_storage(raw);
    if (context_of(storage) != context) return;
    remove_barrier(storage);
    overwrite(storage, data_of(storage).get(), data_of(storage).get(), &free_block);
}

inline void forget_storage(void* storage) noexcept {
    c10::raw::weak_intrusive_ptr::decref(&as_storage(storage));
}

inline void set_barrier(void* raw, uint64_t context, bool arms) noexcept {
    const std::lock_guard held(barrier_mutex);
    c10::StorageImpl& storage = as_storage(raw);
    if (context_of(storage) != context) return;
    if (arms != is_armed(storage)) arms ? arm(storage) : disarm(storage);
}

inline void repoint_storage(void* raw, uint64_t context, uint64_t address) noexcept {
    const std::lock_guard held(barrier_mutex);
    c10::StorageImpl& storage = as_storage(raw);
    if (context_of(storage) != context) return;
    const bool was_armed = is_armed(storage);
    overwrite(storage, pointer(address), pointer(context), &free_block);
    disarm(storage);
    if (was_armed) arm(storage);
}

inline bool retain_storage(void* storage) noexcept {
    auto weak = c10::weak_intrusive_ptr<c10::StorageImpl>::reclaim(&as_storage(storage));
    const bool is_alive = weak.lock().release() != nullptr;
    static_cast<void>(weak.release());
    return is_alive;
}

inline void release_storage(void* storage) noexcept {
    StrongStorage::reclaim(&as_storage(storage));
}

inline Status copy_storage(void* raw, void** copy) noexcept {
    return without_exceptions([&] {
        c10::StorageImpl& storage = as_storage(raw);
        const c10::DeviceGuard guard(storage.device());
        c10::Allocator* allocator = c10::GetAllocator(OUR_DEVICE);
        const size_t size = storage.nbytes();
        c10::DataPtr data = allocator->allocate(size);
        allocator->copy_data(data.get(), data_of(storage).get(), size);
        const c10::StorageImpl::use_byte_size_t in_bytes;
        *copy = StrongStorage::make(in_bytes, size, std::move(data), allocator, true).release();
    });
}

inline StorageUsers storage_users(void* storage, uint64_t context, uint32_t most) noexcept {
    // A quick answer first, since most storages are plainly in use and are polled often. The Python
    // object may account for one reference.
    auto weak = c10::weak_intrusive_ptr<c10::StorageImpl>::reclaim(&as_storage(storage));
    const auto keep = c10::make_scope_exit([&] { static_cast<void>(weak.release()); });
    if (weak.use_count() > uint64_t(most) + 1) return {most + 1, true, nullptr};
    if (view_storage(storage).context != context) return {0, true, nullptr};
    const PythonObject python = python_object_of(*as_storage(storage).pyobj_slot());
    // A user can turn a strong reference into a weak one and back, so one look could miss both.
    const uint32_t strong_before = weak.use_count();
    std::atomic_thread_fence(std::memory_order_acquire);
    // One weak reference is ours, and all the strong references together hold another.
    const bool has_weak = weak.weak_use_count() > 2;
    std::atomic_thread_fence(std::memory_order_acquire);
    const uint32_t strong = std::max(strong_before, weak.use_count());
    // Look again: a Python object made or freed meanwhile would be miscounted as a tensor, or a
    // tensor as the object.
    const PythonObject again = python_object_of(*as_storage(storage).pyobj_slot());
    const bool has_changed = again.address != python.address || again.is_held != python.is_held;
    return {strong - std::min<uint32_t>(strong, python.counts_as_user),
            has_weak || python.is_held || has_changed, python.address};
}

}  // namespace halomem
