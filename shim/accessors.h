// Hooks that report when C++ code takes a tensor's address, even a constant one, whether or not the
// storage's barrier is armed.
//
// PyTorch's accessors are inlined into their callers, but each begins with a virtual call that can
// be replaced: `has_storage` for a tensor's data, and `storage` for its storage's data.
#pragma once

#include <c10/core/TensorImpl.h>

#include "bypass.h"
#include "virtuals.h"

namespace halomem {

// The vtables of the tensor classes whose storages can move.
extern void* tensor_table[] asm("_ZTVN3c1010TensorImplE");
extern void* quantized_tensor_table[] asm("_ZTVN2at11QTensorImplE");
extern void* nested_tensor_table[] asm("_ZTVN2at6native16NestedTensorImplE");

// Reports an access if an extension made it. `barrier_mutex` is taken only in that case, since the
// shim's own calls may hold it already.
inline void hear(const c10::TensorImpl& tensor, void* caller, bool takes_storage) {
    if (is_bypassed || is_unwatched || is_forked) return;
    c10::StorageImpl* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
    if (storage == nullptr || storage->device_type() != OUR_DEVICE) return;
    const Taker taker = runtime->find_taker(number(caller), takes_storage);
    if (taker != Taker::PyTorch) check(runtime->give_address(view_storage(storage).context, taker));
}

template <void** table>
struct Accessors {
    static inline bool (*stock_has_storage)(const c10::TensorImpl*);
    static inline const c10::Storage& (*stock_storage)(const c10::TensorImpl*);

    static bool has_storage(const c10::TensorImpl* tensor) {
        hear(*tensor, __builtin_return_address(0), false);
        return stock_has_storage(tensor);
    }

    static const c10::Storage& storage(const c10::TensorImpl* tensor) {
        hear(*tensor, __builtin_return_address(0), true);
        return stock_storage(tensor);
    }

    static void watch() {
        replace_for_class(table, &c10::TensorImpl::has_storage, &has_storage, stock_has_storage);
        replace_for_class(table, &c10::TensorImpl::storage, &storage, stock_storage);
    }
};

inline void watch_accessors() {
    Accessors<tensor_table>::watch();
    Accessors<quantized_tensor_table>::watch();
    Accessors<nested_tensor_table>::watch();
}

}  // namespace halomem
