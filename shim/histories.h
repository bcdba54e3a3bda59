// Noticing that a saved input has got another autograd history.
//
// Most such changes raise the tensor's version, so that backward fails. These do not: a call of
// `requires_grad_()`, a return from a custom `Function`, and a write whose version is put back.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

namespace halomem {

// The history that each saved input had when it was saved. Every call needs `barrier_mutex`.
class Histories {
public:
    // Whoever notes a tensor holds a weak reference to it until they `forget` it.
    static void note(const void* tensor, const c10::TensorImpl& like) {
        const History history = history_of(like);
        Entry& entry = entries.emplace(tensor, Entry{history}).first->second;
        entry.is_mixed |= entry.history != history;
        ++entry.saves;
    }

    static void forget(const void* tensor) {
        const auto entry = entries.find(tensor);
        if (--entry->second.saves == 0) entries.erase(entry);
    }

    // Whether a tensor is saved somewhere with another history than it has now.
    static bool has_changed(const c10::TensorImpl& tensor) {
        const auto entry = entries.find(&tensor);
        if (entry == entries.end()) return false;
        return entry->second.is_mixed || entry->second.history != history_of(tensor);
    }

private:
    // A tensor's node, and whether it requires a gradient.
    using History = std::pair<const void*, bool>;

    struct Entry {
        History history;
        size_t saves = 0;
        // Whether a later save found another history than the first.
        bool is_mixed = false;
    };

    static History history_of(const c10::TensorImpl& tensor) {
        // `grad_fn()` might give a view a new node.
        const auto* const meta =
            static_cast<torch::autograd::AutogradMeta*>(tensor.autograd_meta());
        return {meta ? meta->grad_fn_.get() : nullptr, tensor.requires_grad()};
    }

    static inline auto& entries = *new ska::flat_hash_map<const void*, Entry>;
};

}  // namespace halomem
