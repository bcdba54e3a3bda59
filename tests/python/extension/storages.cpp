// An extension that gets bare storages from Python.

#include <torch/csrc/utils/pybind.h>

PYBIND11_MODULE(storages, module) {
    module.def("address_of", [](const c10::Storage& it) { return size_t(it.data()); });
}
