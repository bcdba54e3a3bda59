// Recognizing a saved input when a backward with `create_graph` saves it again.
//
// In stock PyTorch that backward gets the input itself. With hooks it gets a new tensor, on the
// same elements and with the same node.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>

#include <vector>

#include "schemas.h"

namespace halomem {

// The addresses of the inputs that this thread's running node has unpacked.
class Unpacked {
public:
    // Autograd will make the new tensor from `data`, and give it `node` and `requires_grad`.
    static void note(const void* input, const at::Tensor& data, const void* node,
                     bool requires_grad) {
        if (!c10::GradMode::is_enabled() || !is_in_backward()) return;
        if (noted_in != running_node()) all().clear();
        noted_in = running_node();
        all().push_back({input, form_of(data, node, requires_grad)});
    }

    // The input that a tensor stands for, or null.
    static const void* input_behind(const at::Tensor& tensor) {
        if (is_in_backward() && !tensor.is_view() && noted_in == running_node()) {
            const Form form = form_of(tensor, tensor.grad_fn().get(), tensor.requires_grad());
            for (const auto& [input, known] : all()) {
                if (known == form) return input;
            }
        }
        return nullptr;
    }

private:
    using Form = std::tuple<const void*, const void*, bool, c10::ScalarType, int64_t,
                            std::vector<int64_t>, std::vector<int64_t>>;
    using RunningNode = std::pair<int, const void*>;

    static Form form_of(const at::Tensor& it, const void* node, bool requires_grad) {
        return {our_storage(it),     node,
                requires_grad,       it.scalar_type(),
                it.storage_offset(), it.sizes().vec(),
                it.strides().vec()};
    }

    static RunningNode running_node() {
        return {torch::autograd::get_current_graph_task_id(),
                torch::autograd::get_current_node().get()};
    }

    static std::vector<std::pair<const void*, Form>>& all() {
        static thread_local std::vector<std::pair<const void*, Form>> inputs;
        return inputs;
    }

    static inline thread_local RunningNode noted_in = {-1, nullptr};
};

}  // namespace halomem
