// Letting operators skip their watchers while no storage is watched.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/empty_ops.h>
#include <ATen/ops/empty_strided_ops.h>

#include "operators.h"

namespace halomem {

// Whether no storage is watched, so that PyTorch's own operators can skip their watchers.
inline std::atomic<bool> is_bypassed = false;

// The operators whose watchers do nothing but watch, and so can be skipped. Removing a kernel while
// another thread dispatches is unsafe. Marking it as a fallthrough is safe, since the dispatch
// table stays as it is.
struct Skippable {
    static inline std::mutex mutex;
    static inline auto& operators = *new std::vector<c10::OperatorHandle>;

    static void add(const c10::OperatorHandle& op) {
        const std::lock_guard held(mutex);
        operators.push_back(op);
    }

    static void skip(bool is_on) {
        const std::lock_guard held(mutex);
        if (is_bypassed.exchange(is_on) == is_on) return;
        for (const c10::OperatorHandle& op : operators) {
            const auto& extractor = (op.*member_of(Definition{}))->op.dispatchKeyExtractor();
            const_cast<c10::DispatchKeyExtractor&>(extractor).setOperatorHasFallthroughForKey(
                c10::DispatchKey::BackendSelect, is_on);
        }
    }
};

inline void set_watching(bool is_on, bool has_claims) noexcept {
    Skippable::skip(!is_on && !has_claims);
    is_watching = is_on;
}

// A factory operator's watcher also selects its back end, so it can't be skipped. This kernel
// selects it without boxing the arguments, for the few factories that nearly every operator calls.
template <class Op, class Signature = typename Op::schema>
class Factory;

template <class Op, class... Arguments>
class Factory<Op, at::Tensor(Arguments...)> final : public c10::OperatorKernel {
public:
    explicit Factory(const c10::OperatorHandle& op)
        : op_(op),
          watcher_(c10::BoxedKernel::makeFromFunctor(std::make_unique<Watcher>(op, true))) {}

    at::Tensor operator()(c10::DispatchKeySet keys, Arguments... arguments) {
        if (!is_bypassed && !is_unwatched) {
            return c10::impl::BoxedKernelWrapper<at::Tensor(Arguments...)>::call(
                watcher_, op_, keys, arguments...);
        }
        const auto all = std::tie(arguments...);
        const c10::DispatchKeySet asked(c10::computeDispatchKey(
            std::get<std::optional<at::ScalarType>&>(all),
            std::get<std::optional<at::Layout>&>(all), std::get<std::optional<at::Device>&>(all)));
        constexpr bool takes_tensors = (std::is_same_v<Arguments, const at::Tensor&> || ...);
        return Op::redispatch((takes_tensors ? keys & BENEATH_WATCHERS : asked) | asked,
                              arguments...);
    }

    static bool is(const c10::OperatorHandle& op) {
        return op.operator_name() == c10::OperatorName(Op::name, Op::overload_name);
    }

    static c10::KernelFunction kernel(const c10::OperatorHandle& op) {
        return c10::KernelFunction::makeFromUnboxedFunctor<false, Factory>(
            std::make_unique<Factory>(op));
    }

private:
    const c10::OperatorHandle op_;
    const c10::BoxedKernel watcher_;
};

inline c10::KernelFunction watcher_of(const c10::OperatorHandle& op, bool selects_backend) {
    using Empty = Factory<at::_ops::empty_memory_format>;
    using Strided = Factory<at::_ops::empty_strided>;
    using Cast = Factory<at::_ops::_to_copy>;
    if (selects_backend && Empty::is(op)) return Empty::kernel(op);
    if (selects_backend && Strided::is(op)) return Strided::kernel(op);
    if (selects_backend && Cast::is(op)) return Cast::kernel(op);
    return c10::KernelFunction::makeFromBoxedKernel(
        c10::BoxedKernel::makeFromFunctor(std::make_unique<Watcher>(op, selects_backend)));
}

}  // namespace halomem
