// Lets the runtime speed up a `copy_` that only moves bytes from pageable memory to a GPU.
#pragma once

#include <ATen/core/stack.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "kernels.h"
#include "releases.h"
#include "schemas.h"

namespace halomem {

// Whether the tensor's elements are exactly the bytes from its address on.
inline bool is_plain_bytes(const at::Tensor& tensor) {
    return tensor.is_non_overlapping_and_dense() && !tensor.is_conj() && !tensor.is_neg() &&
           !tensor._is_zerotensor() && !has_names(tensor) &&
           tensor.storage_offset() * tensor.itemsize() + tensor.nbytes() <=
               tensor.unsafeGetTensorImpl()->unsafe_storage().nbytes();
}

// True if the runtime has made the copy, whose result is then on the stack.
inline bool copy_staged(c10::DispatchKeySet keys, torch::jit::Stack& stack) {
    const bool is_non_blocking = stack.back().toBool();
    if (OUR_DEVICE != c10::kCUDA || keys.highestPriorityTypeId() != OUR_KEY || is_non_blocking ||
        is_forked)
        return false;
    const at::Tensor& to = torch::jit::peek(stack, 0, 3).toTensor();
    const at::Tensor& from = torch::jit::peek(stack, 1, 3).toTensor();
    if (!from.is_cpu() || our_storage(to) == nullptr || to.nbytes() < SMALLEST_STAGED_COPY) return false;
    if (!is_plain_bytes(from) || !is_plain_bytes(to) || from.dtype() != to.dtype() ||
        from.sizes() != to.sizes() || from.strides() != to.strides() || from.is_pinned())
        return false;
    bool is_done = false;
    check(runtime->copy_staged(static_cast<const uint8_t*>(from.const_data_ptr()), from.nbytes(),
                        number(to.mutable_data_ptr()), to.get_device(), &is_done));
    if (!is_done) return false;
    // The stream is already idle. This call only lets `set_sync_debug_mode` report the wait.
    c10::impl::VirtualGuardImpl(OUR_DEVICE).getStream(to.device()).synchronize();
    torch::jit::drop(stack, 2);
    return true;
}

}  // namespace halomem
