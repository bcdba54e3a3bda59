// Hearing of the addresses that C++ takes, constant ones included, whether or not a storage is
// armed.
//
// PyTorch's accessors are inlined into their callers, but each begins with a virtual call: those of
// a tensor's data with `has_storage`, and the way to its storage's with `storage`.
#pragma once

#include <c10/core/TensorImpl.h>

#include "bypass.h"
#include "virtuals.h"

namespace halomem {

// Those of the classes whose tensors have a storage that can move.
extern void* tensor_table[] asm("_ZTVN3c1010TensorImplE");
extern void* quantized_tensor_table[] asm("_ZTVN2at11QTensorImplE");
extern void* nested_tensor_table[] asm("_ZTVN2at6native16NestedTensorImplE");

// The shim's own calls may hold `barrier_mutex`, so that is taken only for an extension's.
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
