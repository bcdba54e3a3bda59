// An extension that gets its tensors through pybind11, as those of `cpp_extension` do.

#include <torch/csrc/utils/pybind.h>

PYBIND11_MODULE(pybind, module) {
    module.def("address_of", [](const at::Tensor& it) { return size_t(it.mutable_data_ptr()); });
    module.def("constant_address_of",
               [](const at::Tensor& it) { return size_t(it.const_data_ptr()); });
}
