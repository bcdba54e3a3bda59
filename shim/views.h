// Making a saved view a view again, after the script has let go of it.
//
// Stock autograd keeps such an input itself, so a backward can reach its `_base`. Keeping it would
// stop its storage from being parked. So we keep an *outline*: all that describes the view's base,
// apart from the storage.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <memory>
#include <tuple>

#include "releases.h"
#include "schemas.h"

namespace halomem {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// Whether its own sizes, strides and storage say all about a tensor's elements.
inline bool is_strided(const at::Tensor& tensor) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    return typeid(impl) == typeid(c10::TensorImpl) && !impl.is_python_dispatch() &&
           any_storage(tensor) != nullptr;
}

// Which elements a tensor reads, and how. `is_set_to` would miss the dtype, and copy a conjugate.
using Elements =
    std::tuple<const void*, int64_t, at::DimVector, at::DimVector, c10::ScalarType, bool, bool>;

inline Elements elements_of(const at::Tensor& it) {
    return {any_storage(it),
            it.storage_offset(),
            at::DimVector(it.sizes()),
            at::DimVector(it.strides()),
            it.scalar_type(),
            it.is_conj(),
            it.is_neg()};
}

inline at::Tensor tensor_if_alive(const WeakTensor& weak) {
    auto impl = weak.lock();
    return impl ? at::Tensor(std::move(impl)) : at::Tensor();
}

// A new tensor on the same elements, with the same version counter and no autograd node.
inline at::Tensor alias_of(const at::Tensor& tensor) {
    const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::DispatchKey::Python);
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    return at::Tensor(impl.shallow_copy_and_detach(impl.version_counter(), false));
}

class ViewOutline {
public:
    explicit ViewOutline(const at::Tensor& view) : ViewOutline(view, *view_meta(view)) {}

    const WeakTensor& base() const { return base_; }

    // Turns a tensor that autograd has just unpacked into the view. Its base is `base` or, if that
    // is null, the old one or a new tensor like it.
    void restore(const at::Tensor& tensor, at::Tensor base) const {
        namespace autograd = torch::autograd;
        if (!base.defined()) base = tensor_if_alive(base_);
        if (tensor.is_view() || tensor.is_same(base)) return;
        if (!base.defined()) base = new_base(tensor);
        c10::TensorImpl* const impl = tensor.unsafeGetTensorImpl();
        auto meta = std::make_unique<autograd::DifferentiableViewMeta>(
            impl,
            autograd::ViewInfo(std::move(base), make_view_ ? make_view_->clone_and_set() : nullptr,
                               undo_view_),
            std::nullopt, is_for_both_modes_, creation_);
        if (autograd::AutogradMeta* const unpacked = autograd::impl::get_autograd_meta(tensor)) {
            meta->grad_fn_ = std::move(unpacked->grad_fn_);
            meta->output_nr_ = unpacked->output_nr_;
            meta->requires_grad_ = unpacked->requires_grad_;
            meta->grad_accumulator_ = std::move(unpacked->grad_accumulator_);
            meta->fw_grad_ = std::move(unpacked->fw_grad_);
        }
        impl->set_autograd_meta(std::move(meta));
    }

private:
    static const torch::autograd::DifferentiableViewMeta* view_meta(const at::Tensor& view) {
        return torch::autograd::impl::get_view_autograd_meta(view);
    }

    ViewOutline(const at::Tensor& view, const torch::autograd::DifferentiableViewMeta& meta)
        : base_(meta.get_backward_view().base_.getIntrusivePtr()),
          creation_(meta.get_creation_meta()),
          is_for_both_modes_(meta.shared_view_info()) {
        const torch::autograd::ViewInfo& info = meta.get_backward_view();
        if (info.has_view_fn()) {
            make_view_ = info.view_fn().clone_and_set();
            undo_view_ = info.rev_view_fn();
        }
        const at::Tensor& base = info.base_;
        if (!can_be_made_from(view, base)) {
            kept_base_ = base;
            return;
        }
        sizes_.assign(base.sizes().begin(), base.sizes().end());
        strides_.assign(base.strides().begin(), base.strides().end());
        offset_ = base.storage_offset();
        dtype_ = base.dtype();
        is_conjugate_ = base.is_conj();
        is_negated_ = base.is_neg();
        if (const auto* const its = torch::autograd::impl::get_autograd_meta(base))
            edge_ = {its->grad_fn_, its->output_nr_};
    }

    // Whether a new tensor on the view's storage could take the base's place. None can for a leaf
    // that requires a gradient, since the gradient accumulates in the leaf itself.
    static bool can_be_made_from(const at::Tensor& view, const at::Tensor& base) {
        const auto* const meta = torch::autograd::impl::get_autograd_meta(base);
        void* const object = python_object_of(*base.unsafeGetTensorImpl()->pyobj_slot()).address;
        return is_strided(base) && runtime->is_replaceable(object) &&
               any_storage(base) == any_storage(view) &&
               (meta == nullptr || !(meta->requires_grad_ || meta->fw_grad_));
    }

    at::Tensor new_base(const at::Tensor& view) const {
        at::Tensor base = alias_of(view);
        c10::TensorImpl& impl = *base.unsafeGetTensorImpl();
        impl.set_storage_and_dtype(impl.unsafe_storage(), dtype_);
        impl.set_sizes_and_strides(sizes_, strides_, offset_);
        impl._set_conj(is_conjugate_);
        impl._set_neg(is_negated_);
        if (edge_.is_valid()) torch::autograd::impl::set_gradient_edge(base, edge_);
        return base;
    }

    WeakTensor base_;
    // How the view was made.
    torch::autograd::CreationMeta creation_;
    // Whether it is a view of the same base for forward-mode gradients too.
    bool is_for_both_modes_;
    // For a view that strides can't describe, such as `view_as_complex`.
    std::unique_ptr<torch::autograd::ViewFunc> make_view_;
    std::function<at::Tensor(const at::Tensor&)> undo_view_;
    // A base that can't be made again. Otherwise the fields below describe it.
    at::Tensor kept_base_;
    at::DimVector sizes_, strides_;
    int64_t offset_ = 0;
    caffe2::TypeMeta dtype_;
    bool is_conjugate_ = false, is_negated_ = false;
    torch::autograd::Edge edge_;
};

}  // namespace halomem
