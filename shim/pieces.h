// Running an operator on lists a few tensors at a time, so that they need not all be resident.
#pragma once

#include "replay.h"

namespace halomem {

// The list arguments of a call that can be split into pieces with bit-identical results.
class Lists {
public:
    // On a GPU, one irregular tensor sends a whole call to other kernels, which round differently.
    // A piece without that tensor would not use them, so such a call gets length 0 and
    // is not split.
    Lists(const Schema& schema, const c10::IValue* arguments) : arguments_(arguments) {
        const c10::ArrayRef<c10::IValue> firsts = arguments[0].toListRef();
        if (firsts.size() < 2) return;
        for (size_t place = 0; place < schema.accesses.size(); place++) {
            if (!arguments[place].isList() || arguments[place].toListRef().empty()) continue;
            const c10::ArrayRef<c10::IValue> list = arguments[place].toListRef();
            if (list.size() != firsts.size()) return;
            for (size_t index = 0; index < list.size() && int(place) != schema.steps; index++) {
                if (!is_regular(list[index], list[0], firsts[index].toTensor())) return;
            }
            places_.push_back(place);
        }
        length_ = firsts.size();
    }

    size_t length() const { return length_; }

    uint64_t bytes_at(size_t index) const {
        uint64_t bytes = 0;
        for (const size_t place : places_) {
            const c10::IValue& item = arguments_[place].toListRef()[index];
            bytes += item.isTensor() ? item.toTensor().nbytes() : 0;
        }
        return bytes;
    }

    // The arguments for the tensors from `start` up to `end`.
    torch::jit::Stack piece(size_t count, size_t start, size_t end) const {
        torch::jit::Stack stack(arguments_, arguments_ + count);
        for (const size_t place : places_) {
            c10::impl::GenericList part(arguments_[place].toList().elementType());
            for (const auto& item : arguments_[place].toListRef().slice(start, end - start)) {
                part.push_back(item);
            }
            stack[place] = std::move(part);
        }
        return stack;
    }

private:
    static bool is_regular(const c10::IValue& item, const c10::IValue& first_of_its_list,
                           const at::Tensor& model) {
        if (!item.isTensor()) return item.isDouble() || item.isInt();
        const at::Tensor &tensor = item.toTensor(), &first = first_of_its_list.toTensor();
        if (!tensor.defined() || tensor.layout() != c10::kStrided || tensor.is_nested() ||
            !tensor.is_floating_point() || tensor.dtype() != first.dtype() ||
            tensor.device() != first.device() || tensor.sizes() != model.sizes()) {
            return false;
        }
        if (OUR_DEVICE == c10::kCPU) return true;
        for (int64_t axis = 0; axis < tensor.dim(); axis++) {
            if (tensor.size(axis) > 1 && tensor.stride(axis) != model.stride(axis)) return false;
        }
        return tensor.is_non_overlapping_and_dense() && tensor.numel() > 0;
    }

    const c10::IValue* arguments_;
    c10::SmallVector<size_t, 8> places_;
    size_t length_ = 0;
};

// Offers the runtime a piece of an optimizer's update, to run later. False if it has to run now.
inline bool postpone(const c10::OperatorHandle& op, const Schema& schema, c10::DispatchKeySet keys,
                     const torch::jit::Stack& piece) {
    std::unique_ptr<Call> call = Call::record(op, schema, keys, piece.data());
    if (call == nullptr) return false;
    std::vector<Operand> operands;
    std::vector<void*> storages;
    for (size_t place = 0; place < piece.size(); place++) {
        const bool is_step = int(place) == schema.steps;
        const Access access = is_step ? Access::Read : schema.access(piece.data(), place);
        for_each_tensor(piece[place], [&](const at::Tensor& tensor) {
            if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
            operands.push_back({0, access, true, false, false});
            storages.push_back(our_storage(tensor));
        });
    }
    bool is_taken = false;
    check(runtime->postpone(call.release(), operands.data(), storages.data(), storages.size(),
                            &is_taken));
    return is_taken;
}

// Has `run` make the call at the top of the stack in pieces. False if it should be made whole.
template <class Run>
bool run_in_pieces(const c10::OperatorHandle& op, const Schema& schema, c10::DispatchKeySet keys,
                   torch::jit::Stack& stack, Run&& run) {
    const size_t count = schema.accesses.size(), first = stack.size() - count;
    const c10::ArrayRef<c10::IValue> firsts = stack[first].toListRef();
    if (firsts.empty() || !firsts[0].toTensor().defined()) return false;
    if (our_storage(firsts[0].toTensor()) == nullptr) return false;
    uint64_t new_bytes = 0;
    for (const c10::IValue& item : schema.makes_list ? firsts : firsts.slice(0, 0)) {
        new_bytes += item.toTensor().numel() * item.toTensor().itemsize();
    }
    const int device = std::max<int>(firsts[0].toTensor().device().index(), 0);
    const uint64_t most = runtime->piece_size(device, new_bytes);
    if (most == 0) return false;
    const Lists lists(schema, stack.data() + first);
    if (lists.length() == 0) return false;

    uint64_t left = 0;
    for (size_t index = 0; index < lists.length(); index++) left += lists.bytes_at(index);
    const uint64_t tail = schema.may_be_postponed ? runtime->tail_of_update(device, left) : 0;

    c10::impl::GenericList results(c10::TensorType::get());
    for (size_t start = 0, end = 0; start < lists.length(); start = end) {
        uint64_t bytes = lists.bytes_at(end++);
        while (end < lists.length() && bytes + lists.bytes_at(end) <= most)
            bytes += lists.bytes_at(end++);
        torch::jit::Stack piece = lists.piece(count, start, end);
        const bool is_in_tail = std::exchange(left, left - bytes) <= tail && tail > 0;
        if (is_in_tail && postpone(op, schema, keys, piece)) continue;
        run(&piece);
        if (!piece.empty()) results.append(piece[0].toList());
    }
    stack.resize(first);
    if (!results.empty()) stack.emplace_back(std::move(results));
    return true;
}

}  // namespace halomem
