// Recognizing a saved input when a backward with `create_graph` saves it again, or when the script
// asks a node for it.
//
// In stock PyTorch both get the input itself. With hooks they get a new tensor, on the same
// elements and with the same node.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>

#include <vector>

#include "schemas.h"
#include "views.h"

namespace halomem {

// What an unpacked tensor has in common with the input that it stands for.
using Likeness = std::tuple<Elements, const void*, bool>;

inline Likeness likeness_of(const at::Tensor& it, const void* node, bool requires_grad) {
    return {elements_of(it), node, requires_grad};
}

inline Likeness likeness_of(const at::Tensor& it) {
    return likeness_of(it, it.grad_fn().get(), it.requires_grad());
}

// The addresses of the inputs that this thread's running node has unpacked.
class Unpacked {
public:
    // Autograd will make the new tensor from `data`, and give it `node` and `requires_grad`.
    static void note(const void* input, const at::Tensor& data, const void* node,
                     bool requires_grad) {
        if (!c10::GradMode::is_enabled() || !is_in_backward()) return;
        if (noted_in != running_node()) all().clear();
        noted_in = running_node();
        all().push_back({input, likeness_of(data, node, requires_grad)});
    }

    // The input that a tensor stands for, or null.
    static const void* input_behind(const at::Tensor& tensor) {
        if (is_in_backward() && !tensor.is_view() && noted_in == running_node()) {
            const Likeness likeness = likeness_of(tensor);
            for (const auto& [input, known] : all()) {
                if (known == likeness) return input;
            }
        }
        return nullptr;
    }

private:
    using RunningNode = std::pair<int, const void*>;

    static RunningNode running_node() {
        return {torch::autograd::get_current_graph_task_id(),
                torch::autograd::get_current_node().get()};
    }

    static std::vector<std::pair<const void*, Likeness>>& all() {
        static thread_local std::vector<std::pair<const void*, Likeness>> inputs;
        return inputs;
    }

    static inline thread_local RunningNode noted_in = {-1, nullptr};
};

// An input that has been unpacked for the script. `tensor` is null if it has died.
struct AskedInput {
    void* address;
    at::Tensor tensor;
    Likeness likeness;
    // For a view, its outline, and its base or the successor of that.
    std::shared_ptr<const ViewOutline> view;
    std::optional<WeakTensor> base;
};

// For each attribute of a node's that this thread is reading, the inputs unpacked so far.
inline thread_local std::vector<std::vector<AskedInput>> asked;

inline void begin_asking() noexcept { asked.emplace_back(); }

inline void end_asking() noexcept {
    // A tensor's death may run a finaliser that asks in turn, so it comes after the pop.
    const std::vector<AskedInput> dying = std::move(asked.back());
    asked.pop_back();
}

}  // namespace halomem
