// An extension that is no registered operator. It reads an address, allocates, and only then uses
// it.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/ParallelGuard.h>

#include <vector>

static at::Tensor tensor_of(c10::TensorImpl* impl) {
    using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
    return at::Tensor::wrap_tensor_impl(Pointer::reclaim_copy(impl));
}

extern "C" void copy_after_allocating(c10::TensorImpl* from, c10::TensorImpl* to, int count) {
    const at::Tensor source = tensor_of(from);
    const void* address = source.const_data_ptr();
    std::vector<at::Tensor> scratch;
    for (int index = 0; index < count; index++) {
        scratch.push_back(
            at::empty(source.sizes(), source.options().requires_grad(false)).fill_(7));
    }
    tensor_of(to).copy_(at::for_blob(const_cast<void*>(address), source.sizes())
                            .strides(source.strides())
                            .options(source.options().requires_grad(false))
                            .target_device(source.device())
                            .make_tensor());
}

extern "C" void* address_of(c10::TensorImpl* tensor) { return tensor->mutable_data(); }

// It jumps to PyTorch's function, and so leaves no frame. The tensor has to outlive the call.
extern "C" const float* address_by_a_jump(c10::TensorImpl* impl) {
    static auto& tensor = *new at::Tensor;
    tensor = tensor_of(impl);
    return tensor.const_data_ptr<float>();
}

extern "C" void* address_in_a_loop(c10::TensorImpl* tensor) {
    // As in the body of `at::parallel_for`.
    const c10::ParallelGuard guard(true);
    return tensor->mutable_data();
}
