// Addresses that an operator uses beyond what its arguments show, or keeps beyond its end.
#pragma once

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include "schemas.h"

namespace halomem {

// These operators are composites, so no watcher sees them, yet they hold a constant address while
// they call other operators. The host reads that address, so this matters only in the CPU build.
constexpr std::string_view READING_COMPOSITES =
    " max_pool1d lstm.data gru.data rnn_tanh.data rnn_relu.data _pad_packed_sequence "
    "_pack_padded_sequence_backward tensor_split.tensor_indices_or_sections ctc_loss.Tensor "
    "choose_qparams_optimized _rowwise_prune _saturate_weight_to_fp16 _sobol_engine_draw "
    "_sobol_engine_ff_ _sobol_engine_scramble_ _sobol_engine_initialize_state_ "
    "fbgemm_linear_int8_weight fbgemm_linear_int8_weight_fp32_activation "
    "fbgemm_linear_quantize_weight fbgemm_pack_gemm_matrix_fp16 fbgemm_linear_fp16_weight "
    "fbgemm_linear_fp16_weight.out fbgemm_linear_fp16_weight_fp32_activation "
    "fbgemm_linear_fp16_weight_fp32_activation.out fbgemm_pack_quantized_matrix "
    "fbgemm_pack_quantized_matrix.KN quantized_lstm_cell quantized_gru_cell "
    "quantized_rnn_relu_cell quantized_rnn_tanh_cell ";

// While a `Hiding` exists, this thread may hold the address of any storage, so none is switched.
class Hiding {
public:
    explicit Hiding(bool is_on = true) : before_(std::exchange(is_on_, is_on_ || is_on)) {}
    Hiding(const Hiding&) = delete;
    ~Hiding() { is_on_ = before_; }
    static bool is_on() noexcept { return is_on_; }

private:
    static inline thread_local bool is_on_ = false;
    const bool before_;
};

// Whether an argument may have tensors inside it that `for_each_part` can't reach.
inline bool is_opaque(const c10::IValue& argument) {
    if (!argument.isTensor()) return argument.isObject();
    return argument.toTensor().is_quantized() || argument.toTensor().is_nested();
}

// Calls `visit` with the dense tensors that hold a tensor's content.
template <class Visit>
void for_each_part(const at::Tensor& tensor, Visit&& visit) {
    const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    const c10::DispatchKeySet keys = impl->key_set();
    if (keys.has(c10::DispatchKey::Sparse)) {
        if (const auto* it = dynamic_cast<const at::SparseTensorImpl*>(impl)) {
            for (const at::Tensor& part : {it->indices(), it->values()}) visit(part);
        }
    } else if (keys.has(c10::DispatchKey::SparseCsr)) {
        if (const auto* it = dynamic_cast<const at::SparseCsrTensorImpl*>(impl)) {
            visit(it->compressed_indices()), visit(it->plain_indices()), visit(it->values());
        }
    } else {
        visit(tensor);
    }
}

// Another library's operator may keep a view of an argument, such as NumPy's or DLPack's. Such a
// view has the address, and shows up as an extra reference after the call.
class References {
public:
    explicit References(c10::ArrayRef<c10::IValue> arguments) {
        for (const c10::IValue& argument : arguments) {
            for_each_tensor(argument, [&](const at::Tensor& tensor) {
                if (our_storage(tensor) != nullptr) entries_.push_back({tensor, 0});
            });
            // Keep a list alive, so that its references count the same before and after the call.
            if (!argument.isTensor()) lists_.push_back(argument);
        }
        for (auto& [tensor, count] : entries_) count = count_beside(tensor, arguments);
    }

    template <class Visit>
    void for_each_kept(c10::ArrayRef<c10::IValue> results, Visit&& visit) const {
        for (const auto& [tensor, count] : entries_) {
            if (our_storage(tensor) != nullptr && count_beside(tensor, results) > count) {
                visit(*our_storage(tensor));
            }
        }
    }

private:
    static int64_t count_beside(const at::Tensor& tensor, c10::ArrayRef<c10::IValue> stack) {
        const auto is_it = [&](const c10::IValue& it) {
            return it.isTensor() && it.toTensor().is_same(tensor);
        };
        const size_t all = tensor.use_count() + tensor.storage().use_count();
        return int64_t(all) - std::count_if(stack.begin(), stack.end(), is_it);
    }

    c10::SmallVector<std::pair<at::Tensor, int64_t>, 4> entries_;
    c10::SmallVector<c10::IValue, 4> lists_;
};

}  // namespace halomem
