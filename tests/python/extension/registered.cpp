// Operators that read their tensors above every back end, where no watcher sees them.

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

static at::Tensor copy_of(const at::Tensor& tensor) {
    return at::for_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes())
        .strides(tensor.strides())
        .options(tensor.options().requires_grad(false))
        .target_device(tensor.device())
        .make_tensor()
        .clone();
}

TORCH_LIBRARY(registered, library) {
    library.def("composite", copy_of);
    library.def("autograd(Tensor tensor) -> Tensor");
    library.impl("autograd", c10::kAutograd, copy_of);
}
