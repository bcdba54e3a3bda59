// What autograd keeps for a saved tensor while our hooks are the innermost.
//
// A step saves thousands, and a call through Python for each would cost the host more than all else
// that halomem does. So a plain tensor is kept here, and only the others go to the hooks in Python.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/engine.h>

#include <list>

#include "storages.h"

namespace halomem {

using torch::autograd::Engine;
using torch::autograd::SavedVariableHooks;
using PythonHooks = std::pair<c10::SafePyObject, c10::SafePyObject>;

inline const PythonHooks* our_hooks;
// What the engine would have answered: the innermost hooks in Python.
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

class Saved final : public SavedVariableHooks {
public:
    ~Saved() override { let_go(); }

    void call_pack_hook(const at::Tensor& tensor) override {
        c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
        if (is_forked || typeid(impl) != typeid(c10::TensorImpl) || impl.is_python_dispatch())
            return give_to_python(tensor);
        const auto& node = tensor.grad_fn();
        const SavedTensor saved = {python_object_of(*impl.pyobj_slot()).address, storage_of(&impl),
                                   node != nullptr};
        const Keeping keeping = runtime->how_to_keep(&saved, &context_);
        if (keeping == Keeping::InPython) return give_to_python(tensor);
        version_ = impl.version_counter().current_version();
        kept_ = keeping == Keeping::Itself ? tensor : alias_of(tensor);
        // Of a node's own result, autograd too keeps only the content.
        const bool is_result = node && node->sequence_nr() + 1 == at::sequence_number::peek();
        if (keeping == Keeping::Alias && !is_result) {
            const std::lock_guard held(barrier_mutex);
            input_ = inputs.insert(inputs.end(), {Weak(tensor.getIntrusivePtr()), {}});
        }
        if (context_ != 0) check(runtime->hold(context_));
    }

    at::Tensor call_unpack_hook() override {
        if (python_) return python_->call_unpack_hook();
        const at::Tensor followed = followed_input();
        const at::Tensor& kept = followed.defined() ? followed : kept_;
        // Hooks switch autograd's own check off.
        const uint32_t version = kept.unsafeGetTensorImpl()->version_counter().current_version();
        TORCH_CHECK(version == version_,
                    "one of the variables needed for gradient computation has been modified by an "
                    "inplace operation: [",
                    kept.toString(), " ", kept.sizes(), "] is at version ", version,
                    "; expected version ", version_,
                    " instead. To find the operation, run under "
                    "torch.autograd.set_detect_anomaly(True).");
        if (context_ == 0 || followed.defined()) return kept;
        // While only holds reach the storage, it may be parked again.
        at::Tensor tensor = alias_of(kept);
        check(runtime->unpack(context_));
        return tensor;
    }

    // Compiled autograd asks this, and so does a script that gives one saved tensor its own hooks.
    std::optional<PythonHooks> retrieve_unpack_hook_data() const override {
        auto& self = const_cast<Saved&>(*this);
        if (!python_) {
            self.give_to_python(self.call_unpack_hook());
            self.let_go();
        }
        return python_->retrieve_unpack_hook_data();
    }

    // Before a tensor gets other `.data`. Without hooks, backward would see that.
    static void follow(const at::Tensor& tensor) {
        const std::lock_guard held(barrier_mutex);
        for (Input& input : inputs) {
            if (input.tensor._unsafe_get_target() == tensor.unsafeGetTensorImpl())
                input.followed = tensor;
        }
    }

private:
    using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
    // An operator's input of which only an alias is kept.
    struct Input {
        Weak tensor;
        at::Tensor followed;
    };
    static inline auto& inputs = *new std::list<Input>;

    static at::Tensor alias_of(const at::Tensor& tensor) {
        const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::DispatchKey::Python);
        const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
        return at::Tensor(impl.shallow_copy_and_detach(impl.version_counter(), false));
    }

    at::Tensor followed_input() const {
        if (!input_) return {};
        const std::lock_guard held(barrier_mutex);
        return (*input_)->followed;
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
        // Its tensors die outside the lock.
        std::list<Input> dying;
        if (input_) {
            const std::lock_guard held(barrier_mutex);
            dying.splice(dying.end(), inputs, *std::exchange(input_, std::nullopt));
        }
        if (context_ != 0) runtime->release(std::exchange(context_, 0));
        kept_.reset();
    }

    // The tensor, or an alias of it. While the storage is parked that has no data.
    at::Tensor kept_;
    uint32_t version_ = 0;
    // That of the storage, if the alias counts among its holds.
    uint64_t context_ = 0;
    std::optional<std::list<Input>::iterator> input_;
    std::unique_ptr<SavedVariableHooks> python_;
};

inline std::unique_ptr<SavedVariableHooks> hooks_for_next_tensor(Engine* engine) {
    if (are_ours_innermost()) return std::make_unique<Saved>();
    return innermost_hooks(engine);
}

// Autograd asks its engine for each saved tensor's hooks, and Python's engine can't be derived
// from. So that gets a copy of its table of virtual functions, in which one is ours.
inline void adopt_hooks() noexcept {
    constexpr size_t BEFORE = 2, FUNCTIONS = 32;
    static void* table[BEFORE + FUNCTIONS];
    if (our_hooks != nullptr) return;
    our_hooks = new PythonHooks(at::SavedTensorDefaultHooks::get_tls_state().stack.top());
    // A pointer to a virtual function begins with one more than its offset in the table.
    const auto function = &Engine::get_default_saved_variable_hooks;
    uintptr_t offset = 0;
    std::memcpy(&offset, &function, sizeof(offset));
    void**& in_use = *reinterpret_cast<void***>(&Engine::get_default_engine());
    std::memcpy(table, in_use - BEFORE, sizeof(table));
    void*& entry = table[BEFORE + offset / sizeof(void*)];
    innermost_hooks = reinterpret_cast<decltype(innermost_hooks)>(entry);
    entry = reinterpret_cast<void*>(&hooks_for_next_tensor);
    in_use = table + BEFORE;
}

}  // namespace halomem
