// What the runtime calls to keep a saved input alive, or to give one that has died a *successor*: a
// new tensor that counts as the input from then on.
#pragma once

#include <string_view>

#include "histories.h"
#include "saved.h"
#include "unpacked.h"
#include "views.h"

namespace halomem {

inline void follow_saved(void* tensor) noexcept {
    // Until 2.10, a tensor that is being destroyed takes its Python object with it.
    auto* const impl = static_cast<c10::TensorImpl*>(tensor);
    if (c10::raw::intrusive_ptr::use_count(impl) > 0) Saved::follow(tensor_at(tensor));
}

inline void replace_saved(void* tensor, void* successor) noexcept {
    Saved::replace(tensor, tensor_at(successor));
}

inline bool is_same_view(void* one, void* other) noexcept {
    const at::Tensor a = tensor_at(one), b = tensor_at(other);
    return is_strided(a) && is_strided(b) && elements_of(a) == elements_of(b);
}

inline void* outline_view(void* view) noexcept {
    const at::Tensor tensor = tensor_at(view);
    return tensor.is_view() ? new ViewOutline(tensor) : nullptr;
}

inline void forget_outline(void* outline) noexcept { delete static_cast<ViewOutline*>(outline); }

inline Status restore_view(void* outline, void* tensor, void* base) noexcept {
    return without_exceptions([&] {
        static_cast<const ViewOutline*>(outline)->restore(tensor_at(tensor),
                                                          base ? tensor_at(base) : at::Tensor());
    });
}

// As `Saved::replace`, and for what custom `Function`s have saved too.
inline void succeed(void* dead, const at::Tensor& successor) {
    Saved::replace(dead, successor);
    runtime->note_successor(dead, successor.unsafeGetTensorImpl());
}

// Makes `tensor` the view that has died. If the base has died too, the new one is its successor.
inline void restore_asked_view(const AskedInput& input, const at::Tensor& tensor) {
    const WeakTensor old = *input.base;
    const at::Tensor base = tensor_if_alive(old);
    input.view->restore(tensor, base);
    if (base.defined() || !tensor.is_view()) return;
    const at::Tensor successor = tensor_at(tensor._base().unsafeGetTensorImpl());
    succeed(old._unsafe_get_target(), successor);
    for (AskedInput& other : asked.back()) {
        if (other.base == old) other.base = WeakTensor(successor.getIntrusivePtr());
    }
}

inline void* asked_input(void* unpacked) noexcept {
    if (asked.back().empty()) return nullptr;
    const at::Tensor tensor = tensor_at(unpacked);
    if (our_storage(tensor) == nullptr || tensor.is_nested() || tensor.is_view()) return nullptr;
    const Likeness likeness = likeness_of(tensor);
    for (AskedInput& input : asked.back()) {
        if (input.likeness != likeness) continue;
        if (!input.tensor.defined()) {
            if (input.view) restore_asked_view(input, tensor);
            succeed(input.address, tensor);
            input.tensor = tensor;
        }
        // The script may make a constant require a gradient, which must outlast its reference.
        if (!tensor.requires_grad()) Saved::follow(input.tensor);
        return input.tensor.unsafeGetTensorImpl();
    }
    return nullptr;
}

inline void remember_tensor(void* tensor) noexcept {
    auto* const impl = static_cast<c10::TensorImpl*>(tensor);
    c10::raw::weak_intrusive_ptr::incref(impl);
    const std::lock_guard held(barrier_mutex);
    Histories::note(impl, *impl);
}

inline void forget_tensor(void* tensor) noexcept {
    std::unique_lock held(barrier_mutex);
    Histories::forget(tensor);
    held.unlock();
    c10::raw::weak_intrusive_ptr::decref(static_cast<c10::TensorImpl*>(tensor));
}

inline bool is_shared(void* tensor) noexcept {
    auto* const impl = static_cast<c10::TensorImpl*>(tensor);
    return impl != nullptr && c10::raw::intrusive_ptr::use_count(impl) > 1;
}

inline bool has_own_state(void* tensor) noexcept {
    const auto* const impl = static_cast<c10::TensorImpl*>(tensor);
    if (impl == nullptr) return false;
    const auto* const meta = static_cast<torch::autograd::AutogradMeta*>(impl->autograd_meta());
    if (meta != nullptr && (meta->grad_.defined() || meta->retains_grad_)) return true;
    const std::lock_guard held(barrier_mutex);
    return Histories::has_changed(*impl);
}

inline void* backward_hooks(void* tensor) noexcept {
    // The layout of `PyFunctionTensorPreHook`, whose header needs Python's.
    struct PythonHook : torch::autograd::FunctionPreHook {
        void* dictionary;
        size_t output;
    };
    const std::string_view name = "N5torch8autograd23PyFunctionTensorPreHookE";
    const auto* const meta = torch::autograd::impl::get_autograd_meta(tensor_at(tensor));
    if (meta == nullptr || !meta->grad_fn_) return nullptr;
    for (const auto& any : meta->grad_fn_->tensor_pre_hooks()) {
        const torch::autograd::FunctionPreHook& hook = *any;
        if (typeid(hook).name() != name) continue;
        const auto& python = static_cast<const PythonHook&>(hook);
        if (python.output == meta->output_nr_) return python.dictionary;
    }
    return nullptr;
}

inline void visit_saved(void (*visit)(void*, void*), void* visitor) noexcept {
    Saved::visit_inputs(visit, visitor);
}

}  // namespace halomem
