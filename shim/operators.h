// The kernel through which every operator of every thread passes, just above the back ends.
#pragma once

#include <c10/util/ParallelGuard.h>

#include "collectives.h"
#include "hidden.h"
#include "staging.h"
#include "pieces.h"
#include "row_wise.h"
#include "saved.h"

namespace halomem {

inline std::atomic<bool> is_watching = true;

constexpr c10::DispatchKeySet BENEATH_WATCHERS(c10::DispatchKeySet::FULL_AFTER,
                                               c10::DispatchKey::BackendSelect);

inline Phase current_phase() noexcept {
    if (is_in_backward()) return Phase::Backward;
    return current_saver() == Saver::Nobody ? Phase::Other : Phase::Forward;
}

inline uint64_t node_number(bool is_running) noexcept {
    if (!is_running) return at::sequence_number::peek();
    const auto node = torch::autograd::get_current_node();
    return node ? node->sequence_nr() : UINT64_MAX;
}

// Whether libraries have defined operators since `watch_new_operators` last ran.
inline std::atomic<bool> has_new_operators = false;
inline void watch_new_operators();

class Watcher final : public c10::OperatorKernel {
public:
    // With `selects_backend`, the watcher also does the work of a factory's BackendSelect kernel.
    Watcher(const c10::OperatorHandle& op, bool selects_backend)
        : schema_(op), form_(form_of(op)), selects_backend_(selects_backend) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
        if (selects_backend_) {
            const c10::IValue* arguments = stack->data() + stack->size() - schema_.accesses.size();
            keys = (schema_.takes_tensors ? keys : c10::DispatchKeySet()) |
                   backend_asked_for(arguments);
        }
        keys = keys & BENEATH_WATCHERS;
        const bool is_replaced = schema_.is_built_in && replacement_.is_active(op, keys);
        if (is_unwatched && !is_replaced) return run_kernel(op, keys, stack);
        std::optional<InOperator> in_operator(std::in_place);
        // Other code, such as a collective, may wait for threads that a replay has stopped.
        if (!schema_.is_built_in || is_replaced) in_operator.reset();
        if (has_new_operators && !is_forked) watch_new_operators();
        // The version check would catch a change of shape, but the script can reset the counter.
        if (schema_.reshapes && is_watching)
            Saved::follow(torch::jit::peek(*stack, 0, schema_.accesses.size()).toTensor());
        if (is_replaced) return run(op, keys, stack, false);
        if (form_ != Form::None && run_row_wise(op, keys, *stack)) return;
        // `new_zeros` reads no content, and makes its result through other operators.
        if (form_ == Form::Zeros) return op.redispatchBoxed(keys, stack);
        const auto whole = [&](torch::jit::Stack* call) {
            run(op, keys, call, schema_.is_built_in);
        };
        const bool may_split = schema_.may_run_in_pieces && is_watching;
        if (!may_split || !run_in_pieces(op, schema_, keys, *stack, whole)) whole(stack);
    }

private:
    void run_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) const {
        if (!schema_.is_copy || !copy_staged(keys, *stack)) op.redispatchBoxed(keys, stack);
    }

    bool run_row_wise(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack& stack) {
        if (!is_watching || c10::ParallelGuard::is_enabled()) return false;
        const size_t first = stack.size() - schema_.accesses.size();
        const auto results = RowWiseCall(op, schema_, form_, keys, stack.data() + first).run();
        if (!results) return false;
        stack.resize(first);
        stack.insert(stack.end(), results->begin(), results->end());
        return true;
    }

    // `is_known` says that both the operator and its kernel are PyTorch's own.
    void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack,
             bool is_known) {
        const size_t first = stack->size() - schema_.accesses.size();
        const c10::IValue* arguments = stack->data() + first;
        c10::SmallVector<Operand, 8> operands;
        const bool is_ours =
            OUR_DEVICE == c10::kCPU || keys.has_backend(c10::BackendComponent::CUDABit);
        const bool draws = is_known && is_ours && !is_forked && schema_.draws(arguments);
        if (!find_operands(arguments, operands) && !is_watching)
            return with_generators(draws, false, [&] { op.redispatchBoxed(keys, stack); });
        for (Operand& operand : operands) {
            if (!is_known && operand.access == Access::Read) operand.access = Access::Unknown;
        }
        // A parallel loop's results belong to its own operator, and the barrier is forbidden there.
        const bool is_in_loop = c10::ParallelGuard::is_enabled();
        bool wants_recording = is_known && schema_.is_repeatable && !is_in_loop &&
                               keys.highestPriorityTypeId() == OUR_KEY;
        const uint64_t replaced_before = Replacement::calls;
        check(runtime->begin_operator(schema_.id, operands.data(), operands.size(),
                                      &wants_recording));
        std::unique_ptr<Call> call;
        try {
            const Unwatched unwatched(is_known);
            const bool is_async = schema_.is_async(arguments);
            const c10::ArrayRef<c10::IValue> all(arguments, schema_.accesses.size());
            const Hiding hiding(!schema_.is_collective &&
                                std::any_of(all.begin(), all.end(), is_opaque));
            std::optional<References> references;
            if (!is_known && !schema_.is_collective) references.emplace(all);
            with_generators(draws, wants_recording, [&] {
                if (wants_recording) call = Call::record(op, schema_, keys, arguments);
                is_known ? run_kernel(op, keys, stack) : op.redispatchBoxed(keys, stack);
            });
            if (references) fix_kept(*references, c10::ArrayRef<c10::IValue>(*stack).slice(first));
            if (schema_.is_collective) {
                Work* work = work_among(c10::ArrayRef<c10::IValue>(*stack).slice(first));
                check(runtime->outlast_operator(operands.data(), operands.size(), work, is_async));
            }
        } catch (...) {
            runtime->end_operator(nullptr, 0, nullptr);
            throw;
        }
        if (is_in_loop) return runtime->end_operator(nullptr, 0, nullptr);
        const auto results = c10::ArrayRef<c10::IValue>(*stack).slice(first);
        c10::SmallVector<void*, 8> storages;
        for (const c10::IValue& result : results) {
            for_each_tensor(result,
                            [&](const at::Tensor& it) { storages.push_back(our_storage(it)); });
        }
        if (call == nullptr || Replacement::calls != replaced_before ||
            !call->pin_dtype(schema_, results))
            return runtime->end_operator(storages.data(), storages.size(), nullptr);
        const Recording recording = call.release()->finish(results);
        runtime->end_operator(storages.data(), storages.size(), &recording);
    }

    void fix_kept(const References& references, c10::ArrayRef<c10::IValue> results) const {
        c10::SmallVector<Operand, 2> kept;
        references.for_each_kept(results, [&](c10::StorageImpl& storage) {
            const std::lock_guard held(barrier_mutex);
            kept.push_back({context_of(storage), Access::Keep, false, false, false});
        });
        if (kept.empty()) return;
        bool wants_recording = false;
        check(runtime->begin_operator(schema_.id, kept.data(), kept.size(), &wants_recording));
        runtime->end_operator(nullptr, 0, nullptr);
    }

    c10::DispatchKeySet backend_asked_for(const c10::IValue* arguments) const {
        return c10::DispatchKeySet(
            c10::computeDispatchKey(arguments[schema_.dtype].toOptional<c10::ScalarType>(),
                                    arguments[schema_.layout].toOptional<c10::Layout>(),
                                    arguments[schema_.device].toOptional<c10::Device>()));
    }

    // Collects the call's operands. False if none of their storages is claimed.
    bool find_operands(const c10::IValue* arguments,
                       c10::SmallVectorImpl<Operand>& operands) const {
        bool has_claimed = false;
        const std::lock_guard held(barrier_mutex);
        for (size_t index = 0; index < schema_.accesses.size(); index++) {
            const bool fills = schema_.fills_last && index + 1 == schema_.accesses.size() &&
                               is_whole(arguments[index].toTensor());
            const auto add = [&](c10::StorageImpl* storage, bool requires_grad) {
                if (storage == nullptr) return;
                if (is_forked) return is_claimed(context_of(*storage)) ? disarm(*storage) : void();
                operands.push_back({context_of(*storage), schema_.access(arguments, index),
                                    !schema_.updates(arguments, index), fills, requires_grad});
                has_claimed |= is_claimed(operands.back().context);
            };
            if (arguments[index].isStorage())
                add(arguments[index].toStorage().unsafeGetStorageImpl(), false);
            for_each_tensor(arguments[index], [&](const at::Tensor& tensor) {
                if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
                for_each_part(tensor, [&](const at::Tensor& part) {
                    add(our_storage(part), tensor.requires_grad());
                });
            });
        }
        return has_claimed;
    }

    const Schema schema_;
    const Form form_;
    const bool selects_backend_;
    Replacement replacement_;
};

}  // namespace halomem
