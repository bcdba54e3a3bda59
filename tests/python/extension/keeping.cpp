// Operators that keep an address beyond their call, each taken in another way.

#include <ATen/TensorIterator.h>
#include <ATen/ops/ones_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

static const void* kept;

static Tensor keep(const Tensor& tensor, const std::string& how) {
    Tensor result = at::ones_like(tensor);
    if (how == "mutable") kept = tensor.data_ptr();
    if (how == "constant") kept = tensor.const_data_ptr();
    if (how == "typed") kept = tensor.const_data_ptr<float>();
    if (how == "storage") kept = tensor.storage().data();
    if (how == "iterator") kept = at::TensorIterator::unary_op(result, tensor).data_ptr(1);
    if (how == "result") kept = result.copy_(tensor).const_data_ptr();
    return result;
}

struct KeepInBackward : torch::autograd::Function<KeepInBackward> {
    static Tensor forward(AutogradContext* context, const Tensor& tensor) {
        context->save_for_backward({tensor});
        return tensor.sum();
    }

    static variable_list backward(AutogradContext* context, const variable_list&) {
        kept = context->get_saved_variables()[0].const_data_ptr();
        return {Tensor()};
    }
};

TORCH_LIBRARY(keeping, library) {
    library.def("keep(Tensor tensor, str how) -> Tensor");
    library.impl("keep", c10::DispatchKey::CompositeExplicitAutograd, keep);
    library.def("keep_in_backward", [](const Tensor& it) { return KeepInBackward::apply(it); });
    library.def("keep_address", [](const Tensor& it) { kept = it.const_data_ptr(); });
    library.def("kept", [] { return reinterpret_cast<int64_t>(kept); });
}

static Tensor trace(const Tensor& tensor) {
    kept = tensor.const_data_ptr<float>();
    return tensor.diagonal().sum();
}

TORCH_LIBRARY_IMPL(aten, CPU, library) { library.impl("trace", trace); }
TORCH_LIBRARY_IMPL(aten, CUDA, library) { library.impl("trace", trace); }
