// Giving each operator a `Watcher`, those that libraries define later too.
//
// PyTorch can't change an operator's kernels while another thread calls it. So they are added at
// the start, or just after their operator is defined, and never removed.
#pragma once

#include <pthread.h>

#include <unordered_set>

#include "bypass.h"

namespace halomem {

// These operators read no tensor's content. Those that make a tensor do so through other operators.
constexpr std::string_view METADATA =
    " record_stream is_pinned is_set_to is_same_size _has_same_storage_numel new_empty "
    "new_empty_strided new_ones new_full empty_like zeros_like ones_like full_like "
    "rand_like randn_like _unsafe_view _assert_tensor_metadata ";

inline void add_kernel(const c10::OperatorHandle& op, c10::DispatchKey key,
                       c10::KernelFunction kernel) {
    static auto& handles = *new std::vector<c10::RegistrationHandleRAII>;
    // Replacing a kernel is intended here, so PyTorch's warning about it is silenced.
    const Silence silence;
    handles.push_back(c10::Dispatcher::singleton().registerImpl(
        op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "halomem"));
}

// Wraps a kernel that runs above the watchers and may read its arguments itself. Deferred arguments
// are computed first, and no bound storage is switched while the kernel runs.
inline void hold_still_for(const c10::OperatorHandle& op, c10::DispatchKey key) {
    struct Still final : c10::OperatorKernel {
        c10::KernelFunction composite;
        void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
            // Taking a deferred tensor's address triggers the barrier, which computes it.
            for (const c10::IValue& argument :
                 torch::jit::last(*stack, op.schema().arguments().size())) {
                for_each_tensor(argument, [](const at::Tensor& it) {
                    if (is_deferred(it)) it.mutable_data_ptr();
                });
            }
            const Hiding hiding;
            composite.callBoxed(op, keys, stack);
        }
    };
    auto still = std::make_unique<Still>();
    still->composite = kernel_of(op, key);
    auto boxed = c10::BoxedKernel::makeFromFunctor(std::move(still));
    add_kernel(op, key, c10::KernelFunction::makeFromBoxedKernel(std::move(boxed)));
}

inline void watch(const c10::OperatorHandle& op) {
    using Key = c10::DispatchKey;
    static auto& watched = *new std::unordered_set<c10::OperatorName>;
    const c10::FunctionSchema& schema = op.schema();
    const bool is_built_in = schema.name().rfind("aten::", 0) == 0;
    if (is_built_in && is_among(METADATA, schema.name().substr(6))) return;
    const auto* result = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    const bool is_view = is_built_in && result != nullptr && !result->isWrite();
    const bool is_cuda = OUR_DEVICE == c10::kCUDA;
    const bool has_backend = op.hasKernelForDispatchKey(is_cuda ? Key::CUDA : Key::CPU);
    const bool is_made_of_others =
        op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) && !has_backend;
    if (is_built_in && is_made_of_others && OUR_DEVICE == c10::kCPU &&
        is_among(READING_COMPOSITES, c10::toString(op.operator_name()).substr(6))) {
        hold_still_for(op, Key::CompositeImplicitAutograd);
    }
    // An extension may do all its work in a composite or autograd kernel, which no watcher sees.
    // Kernels in Python, which have no unboxed form, are left alone.
    const bool is_explicit = op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd);
    if (!is_built_in && !has_backend && !is_explicit && takes_tensors(schema)) {
        for (const Key key : {Key::CompositeImplicitAutograd, Key::Autograd,
                              is_cuda ? Key::AutogradCUDA : Key::AutogradCPU}) {
            if (op.hasKernelForDispatchKey(key) && kernel_of(op, key).isValidUnboxed())
                hold_still_for(op, key);
        }
    }
    if (is_view || is_made_of_others) return;

    // An operator that is defined again, as in a notebook, still has the watcher of its old schema.
    const bool selects_backend =
        op.hasKernelForDispatchKey(Key::BackendSelect) && watched.count(op.operator_name()) == 0;
    const auto has = [&](const char* name) {
        return schema.argumentIndexWithName(name).has_value();
    };
    if (selects_backend && !(is_built_in && has("dtype") && has("layout") && has("device"))) return;
    if (!selects_backend && !takes_tensors(schema)) return;
    watched.insert(op.operator_name());
    add_kernel(op, Key::BackendSelect, watcher_of(op, selects_backend));
    // A random operator is never skipped: it needs the generators' lock even while the job rests.
    const bool is_seeded = op.hasTag(at::Tag::nondeterministic_seeded);
    if (is_built_in && !selects_backend && !is_seeded) Skippable::add(op);
}

// The listener runs under the dispatcher's lock, so it only notes the new operators' names.
struct Listener final : c10::OpRegistrationListener {
    static inline std::mutex mutex;
    static inline auto& names = *new std::vector<c10::OperatorName>;

    void onOperatorRegistered(const c10::OperatorHandle& op) override {
        const std::lock_guard held(mutex);
        names.push_back(op.operator_name());
        has_new_operators = true;
    }

    void onOperatorDeregistered(const c10::OperatorHandle&) override {}
};

inline void watch_new_operators() {
    static std::mutex one_at_a_time;
    const std::lock_guard turn(one_at_a_time);
    std::unique_lock held(Listener::mutex);
    const auto names = std::exchange(Listener::names, {});
    has_new_operators = false;
    held.unlock();
    for (const c10::OperatorName& name : names) {
        if (const auto op = c10::Dispatcher::singleton().findSchema(name)) watch(*op);
    }
}

// Setting `.data` is not an operator, but it first calls `_has_compatible_shallow_copy_type`, which
// this kernel replaces.
inline void check_new_data(const c10::OperatorHandle&, torch::jit::Stack* stack) {
    const at::Tensor from = torch::jit::pop(*stack).toTensor();
    const at::Tensor self = torch::jit::pop(*stack).toTensor();
    c10::TensorImpl* impl = self.unsafeGetTensorImpl();
    Saved::follow(self);
    stack->emplace_back(impl->has_compatible_shallow_copy_type(from.key_set()));
}

inline void watch_operators() {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    const auto in_child = [] {
        is_forked = true;
        is_watching = false;
        barrier_mutex.unlock();
    };
    pthread_atfork([] { barrier_mutex.lock(); }, [] { barrier_mutex.unlock(); }, in_child);
    // A new listener hears of the operators that there are already.
    new auto(dispatcher.addRegistrationListener(std::make_unique<Listener>()));
    watch_new_operators();
    const auto check = dispatcher.findSchemaOrThrow("aten::_has_compatible_shallow_copy_type", "");
    for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA}) {
        add_kernel(check, key, c10::KernelFunction::makeFromBoxedFunction<&check_new_data>());
    }
}

}  // namespace halomem
