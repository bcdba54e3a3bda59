// What autograd keeps for a saved tensor while our hooks are the innermost.
//
// A tensor that can't move gets no hooks at all. A step saves thousands that can, and a call
// through Python for each is slow, so most of them are handled here in C++.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/core/VariableHooksInterface.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>

#include <list>
#include <unordered_map>

#include "histories.h"
#include "hook_references.h"
#include "schemas.h"
#include "storages.h"
#include "unpacked.h"
#include "views.h"
#include "virtuals.h"

namespace halomem {

using torch::autograd::Engine;
using torch::autograd::SavedVariableHooks;
using PythonHooks = std::pair<c10::SafePyObject, c10::SafePyObject>;

inline const PythonHooks* our_hooks;
// The engine's original `get_default_saved_variable_hooks`, which gives the innermost Python hooks.
inline std::unique_ptr<SavedVariableHooks> (*innermost_hooks)(Engine*);

inline bool are_ours_innermost() {
    const auto& hooks = at::SavedTensorDefaultHooks::get_tls_state();
    if (our_hooks == nullptr || hooks.stack.empty() || hooks.is_tracing) return false;
    const auto object = [](const c10::SafePyObject& it) { return it.ptr(&it.pyinterpreter()); };
    return object(hooks.stack.top().first) == object(our_hooks->first);
}

// The forward of a custom `Function` runs with both kinds of gradient off.
inline Saver current_saver() noexcept {
    const c10::AutogradState& state = c10::AutogradState::get_tls_state();
    if (!state.get_grad_mode() && (state.get_fw_grad_mode() || state.get_inference_mode()))
        return Saver::Nobody;
    return are_ours_innermost() ? Saver::Us : Saver::Others;
}

inline Keeping how_to_keep(const at::TensorBase& tensor, uint64_t& context) {
    c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    // A dispatch mode, such as a tracer, may know tensors by their identity.
    const bool is_observed = c10::impl::TorchDispatchModeTLS::stack_len() > 0 ||
                             c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch);
    if (is_forked || typeid(impl) != typeid(c10::TensorImpl)) return Keeping::AsStock;
    // The first call of a compiled graph runs under a mode that only checks its operators.
    if (is_observed && !runtime->has_graph_returned(at::sequence_number::peek()))
        return Keeping::AsStock;
    void* const object = python_object_of(*impl.pyobj_slot()).address;
    return runtime->how_to_keep(object, storage_of(&impl), &context);
}

// A tensor's autograd node and that node's reference count. Empty if another thread made the node.
using NodeUse = std::pair<const void*, size_t>;

inline NodeUse node_use(const at::TensorBase& tensor) {
    // `grad_fn()` might give a view a new node.
    const auto* const meta = torch::autograd::impl::get_autograd_meta(tensor);
    if (meta == nullptr || !meta->grad_fn_) return {};
    if (meta->grad_fn_->thread_id() != at::RecordFunction::currentThreadId()) return {};
    return {meta->grad_fn_.get(), meta->grad_fn_.use_count()};
}

// The `NodeUse` of the tensor that is being saved, from just before autograd began to save it.
inline thread_local NodeUse node_before_saving;
// Whether the tensor that our hook in Python is given is a result of the node that saves it.
inline thread_local bool is_packing_result = false;

// Whether a tensor that is being saved is a result of the node that saves it. Autograd does not
// say, but by now it has taken a reference to the node of any other tensor.
inline bool is_result(const at::Tensor& tensor) {
    return node_before_saving != NodeUse() && node_use(tensor) == node_before_saving;
}

// Repeats autograd's check for in-place changes, which it skips for a tensor that has hooks.
inline void check_version(const at::Tensor& kept, uint32_t expected) {
    const uint32_t version = kept.unsafeGetTensorImpl()->version_counter().current_version();
    if (version == expected) return;
    const auto node = torch::autograd::get_current_node();
    TORCH_CHECK(false,
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: [",
                kept.toString(), kept.is_nested() ? "" : c10::str(" ", kept.sizes()), "]",
                node ? ", which " + node->name() + " needs," : "", " is at version ", version,
                "; expected version ", expected,
                " instead. To find the operation, run under "
                "torch.autograd.set_detect_anomaly(True).");
}

class Saved final : public SavedVariableHooks {
public:
    ~Saved() override { let_go(); }

    void call_pack_hook(const at::Tensor& tensor) override {
        const bool is_own_result = is_result(tensor);
        uint64_t context = 0;
        if (how_to_keep(tensor, context) != Keeping::Alias) {
            is_packing_result = is_own_result;
            return give_to_python(tensor);
        }
        version_ = tensor.unsafeGetTensorImpl()->version_counter().current_version();
        node_ = tensor.grad_fn().get();
        requires_grad_ = tensor.requires_grad();
        kept_ = alias_of(tensor);
        // Of a node's own result, autograd too keeps only the content.
        if (!is_own_result) note_inputs(tensor, context);
        check(runtime->hold(context_ = context));
    }

    at::Tensor call_unpack_hook() override {
        if (python_) return python_->call_unpack_hook();
        const auto [input, followed] = own_input();
        const at::Tensor& kept = followed.defined() ? followed : kept_;
        check_version(kept, version_);
        if (!inputs_.empty()) {
            check_unchanged(tensor_if_alive(input));
            Unpacked::note(input._unsafe_get_target(), kept, node_, requires_grad_);
            if (!asked.empty()) note_asked(likeness_of(kept, node_, requires_grad_));
        }
        if (followed.defined()) return kept;
        // While only holds reach the storage, it may be parked again.
        at::Tensor tensor = alias_of(kept);
        check(runtime->unpack(context_));
        return tensor;
    }

    // A script calls this to give one saved tensor its own hooks. Compiled autograd calls it before
    // any node has run, and gets nothing, since it would trace our hooks.
    std::optional<PythonHooks> retrieve_unpack_hook_data() const override {
        if (is_in_backward() && !torch::autograd::get_current_node()) return std::nullopt;
        auto& self = const_cast<Saved&>(*this);
        if (!python_) {
            self.give_to_python(self.call_unpack_hook());
            self.let_go();
        }
        return python_->retrieve_unpack_hook_data();
    }

    // Call it before a tensor gets new `.data` or a new shape. Stock's backward would see that
    // change, so the tensor itself is kept from now on, in place of its alias.
    static void follow(const at::Tensor& tensor) {
        c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
        runtime->before_new_data(python_object_of(*impl.pyobj_slot()).address);
        const std::lock_guard held(barrier_mutex);
        for_each_living([&](Input& input) {
            if (input.tensor._unsafe_get_target() == &impl) input.followed = tensor;
        });
    }

    // Makes `successor` the input wherever a tensor that has died was saved.
    static void replace(const void* tensor, const at::Tensor& successor) {
        const std::lock_guard held(barrier_mutex);
        for_each_living([](Input&) {});
        auto found = dead.extract(tensor);
        if (!found) return;
        for (Input& input : found.mapped()) {
            if (!input.is_inherited) {
                Histories::forget(tensor);
                Histories::note(successor.unsafeGetTensorImpl(), *successor.unsafeGetTensorImpl());
            }
            input.tensor = WeakTensor(successor.getIntrusivePtr());
            input.is_dead = false;
        }
        inputs.splice(inputs.end(), found.mapped());
    }

    static void visit_inputs(void (*visit)(void*, void*), void* visitor) noexcept {
        const std::lock_guard held(barrier_mutex);
        for_each_living([&](const Input& input) {
            c10::TensorImpl& impl = *input.tensor._unsafe_get_target();
            void* const object = python_object_of(*impl.pyobj_slot()).address;
            if (object != nullptr && !input.followed.defined()) visit(visitor, object);
        });
    }

private:
    // An operator's input of which only an alias is kept.
    struct Input {
        WeakTensor tensor;
        at::Tensor followed;
        // The deleter context of the tensor's storage.
        uint64_t context = 0;
        // Whether it was taken over from another saved tensor.
        bool is_inherited = false;
        // Set if the tensor is a view, and is the one that was saved.
        std::shared_ptr<const ViewOutline> view = nullptr;
        // Whether it is known to be dead, and so among `dead`.
        bool is_dead = false;
    };
    static inline auto& inputs = *new std::list<Input>;
    // The inputs whose tensors have died, by the tensor's address. Their weak references keep that
    // address from being reused.
    static inline auto& dead = *new std::unordered_map<const void*, std::list<Input>>;

    // Visits the live inputs, and moves those that have died to `dead`. It needs `barrier_mutex`.
    template <class Visit>
    static void for_each_living(Visit visit) {
        for (auto next = inputs.begin(); next != inputs.end();) {
            const auto input = next++;
            input->is_dead = input->tensor.expired();
            if (input->is_dead) {
                std::list<Input>& same = dead[input->tensor._unsafe_get_target()];
                same.splice(same.end(), inputs, input);
            } else {
                visit(*input);
            }
        }
    }

    void note_inputs(const at::Tensor& tensor, uint64_t context) {
        c10::SmallVector<WeakTensor, 2> all = {WeakTensor(tensor.getIntrusivePtr())};
        std::shared_ptr<const ViewOutline> view;
        if (tensor.is_view()) {
            all.emplace_back(tensor._base().getIntrusivePtr());
            view = std::make_shared<ViewOutline>(tensor);
        }
        const void* const unpacked = Unpacked::input_behind(tensor);
        const std::lock_guard held(barrier_mutex);
        // With `create_graph`, backward saves what it has unpacked, or a view of that. In stock
        // PyTorch that would be the input itself, or would keep the input and its base alive.
        if (is_in_backward()) {
            const auto stand_for = [&](const Input& it) {
                all[0] = it.tensor;
                if (it.view) view = it.view;
            };
            for_each_living([&](const Input& it) {
                if (it.tensor._unsafe_get_target() == unpacked) stand_for(it);
                if (it.context == context && !it.is_inherited &&
                    std::find(all.begin(), all.end(), it.tensor) == all.end())
                    all.push_back(it.tensor);
            });
            if (const auto it = dead.find(unpacked); it != dead.end())
                std::for_each(it->second.begin(), it->second.end(), stand_for);
        }
        for (WeakTensor& it : all) {
            const bool is_inherited = inputs_.size() > size_t(tensor.is_view());
            if (!is_inherited) {
                const at::TensorBase& like = inputs_.empty() ? tensor : tensor._base();
                Histories::note(it._unsafe_get_target(), *like.unsafeGetTensorImpl());
            }
            inputs_.push_back(
                inputs.insert(inputs.end(), {std::move(it), {}, context, is_inherited}));
        }
        inputs_[0]->view = std::move(view);
    }

    void note_asked(Likeness likeness) const {
        std::unique_lock held(barrier_mutex);
        const Input& input = *inputs_[0];
        const WeakTensor tensor = input.tensor;
        const bool follows_base = inputs_.size() > 1 && !inputs_[1]->is_inherited;
        std::optional<WeakTensor> base;
        if (input.view) base = follows_base ? inputs_[1]->tensor : input.view->base();
        held.unlock();
        // A strong reference may take the GIL.
        asked.back().push_back({tensor._unsafe_get_target(), tensor_if_alive(tensor),
                                std::move(likeness), input.view, std::move(base)});
    }

    // Checks for changes to an input since it was saved, which hooks hide from autograd.
    void check_unchanged(const at::Tensor& input) const {
        if (!input.defined()) return;
        TORCH_CHECK(
            node_ == nullptr || input.requires_grad(),
            "Trying to use a saved tensor that has been detached in-place, i.e. with "
            ".detach_(). This is not supported, please use out-of-place `.detach()` instead");
        // A script that asks for the input gets the input itself.
        if (!asked.empty() || !c10::GradMode::is_enabled()) return;
        TORCH_CHECK(input.grad_fn().get() == node_,
                    "halomem: a tensor got another autograd history after it was saved, and a "
                    "backward with create_graph=True would miss that. Clone the tensor before you "
                    "write to it or return it from a Function.");
        TORCH_CHECK(requires_grad_ || !input.requires_grad(),
                    "halomem: a tensor began to require a gradient after it was saved, and a "
                    "backward with create_graph=True would miss that. Call requires_grad_() before "
                    "the forward, or make the tensor a Parameter.");
    }

    // A weak reference to the saved input, and a strong one if `follow` has been called on it.
    std::pair<WeakTensor, at::Tensor> own_input() const {
        if (inputs_.empty()) return {WeakTensor(at::Tensor().getIntrusivePtr()), {}};
        const std::lock_guard held(barrier_mutex);
        return {inputs_[0]->tensor, inputs_[0]->followed};
    }

    void give_to_python(const at::Tensor& tensor) {
        using Hooks = at::SavedTensorDefaultHooks;
        std::optional<at::impl::SavedTensorDefaultHooksTLS> before;
        if (!are_ours_innermost()) {
            before.emplace(Hooks::get_tls_state());
            Hooks::set_tls_state({});
            Hooks::push_hooks(our_hooks->first, our_hooks->second);
        }
        std::unique_ptr<SavedVariableHooks> hooks = innermost_hooks(&Engine::get_default_engine());
        if (before) Hooks::set_tls_state(*before);
        hooks->call_pack_hook(tensor);
        python_ = std::move(hooks);
    }

    void let_go() {
        // The inputs' tensors are destroyed with this list, outside the lock.
        std::list<Input> dying;
        if (!inputs_.empty()) {
            const std::lock_guard held(barrier_mutex);
            for (const auto input : std::exchange(inputs_, {})) {
                const void* const tensor = input->tensor._unsafe_get_target();
                if (!input->is_inherited) Histories::forget(tensor);
                dying.splice(dying.end(), input->is_dead ? dead[tensor] : inputs, input);
                if (input->is_dead && dead[tensor].empty()) dead.erase(tensor);
            }
        }
        if (context_ != 0) runtime->release(std::exchange(context_, 0));
        kept_.reset();
    }

    // An alias of the saved tensor, which is a hold on the storage with `context_`. It has no data
    // while that storage is parked.
    at::Tensor kept_;
    uint64_t context_ = 0;
    // The tensor's state when it was saved.
    uint32_t version_ = 0;
    const void* node_ = nullptr;
    bool requires_grad_ = false;
    // The saved tensor and then the others that stock autograd would keep alive through it. Empty
    // for a node's own result.
    c10::SmallVector<std::list<Input>::iterator, 2> inputs_;
    std::unique_ptr<SavedVariableHooks> python_;
};

inline at::Tensor tensor_at(void* impl) {
    using Strong = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
    return at::Tensor(Strong::reclaim_copy(static_cast<c10::TensorImpl*>(impl)));
}

inline Status check_saved(void* tensor, uint32_t version) noexcept {
    return without_exceptions([&] { check_version(tensor_at(tensor), version); });
}

inline bool packs_result() noexcept { return std::exchange(is_packing_result, false); }

// Autograd does not say which tensor it wants hooks for, but it calls `is_leaf` on that tensor just
// before. So `is_leaf` sets this.
inline thread_local bool needs_no_hooks = false;
inline bool (*stock_is_leaf)(const at::impl::VariableHooksInterface*, const at::TensorBase&);

inline bool is_leaf(const at::impl::VariableHooksInterface* self, const at::TensorBase& tensor) {
    uint64_t context = 0;
    const bool may_be_saved = tensor.defined() && are_ours_innermost();
    needs_no_hooks = may_be_saved && how_to_keep(tensor, context) == Keeping::AsStock;
    node_before_saving = may_be_saved ? node_use(tensor) : NodeUse();
    return stock_is_leaf(self, tensor);
}

inline std::unique_ptr<SavedVariableHooks> hooks_for_next_tensor(Engine* engine) {
    if (!are_ours_innermost()) return innermost_hooks(engine);
    return std::exchange(needs_no_hooks, false) ? nullptr : std::make_unique<Saved>();
}

inline void adopt_hooks() noexcept {
    if (our_hooks != nullptr) return;
    our_hooks = new PythonHooks(at::SavedTensorDefaultHooks::get_tls_state().stack.top());
    HookReferences<>::reuse(our_hooks->first, our_hooks->second);
    replace_virtual(*at::impl::GetVariableHooks(), &at::impl::VariableHooksInterface::is_leaf,
                    &is_leaf, stock_is_leaf);
    replace_virtual(Engine::get_default_engine(), &Engine::get_default_saved_variable_hooks,
                    &hooks_for_next_tensor, innermost_hooks);
}

}  // namespace halomem
