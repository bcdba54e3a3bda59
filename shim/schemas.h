// What an operator does to its arguments, and whether it can be replayed, by its schema and name.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/graph_task.h>

#include <string>
#include <string_view>
#include <vector>

#include "calls.h"

namespace halomem {

inline bool is_in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

// Whether a word is in a list of words, each with a space on either side.
inline bool is_among(std::string_view words, const std::string& word) {
    return words.find(" " + word + " ") != words.npos;
}

// Beside those that PyTorch tags as pointwise, these give the same bits each time, as do their
// forms in place. None adds with atomics, or has an effect beyond its results and its generator.
constexpr std::string_view REPEATABLE =
    " empty empty_strided zeros ones full scalar_tensor arange fill zero copy _to_copy clone cat "
    "stack repeat roll flip tril triu constant_pad_nd embedding index_select gather masked_fill "
    "celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu mish softplus "
    "softshrink _prelu_kernel _softmax _log_softmax _safe_softmax mean sum amax "
    "native_layer_norm _fused_rms_norm native_group_norm cudnn_batch_norm "
    "native_dropout bernoulli uniform normal avg_pool2d max_pool2d_with_indices "
    "upsample_nearest2d upsample_bilinear2d ";
constexpr std::string_view PRODUCTS = " mm addmm bmm baddbmm ";
constexpr std::string_view ATTENTIONS =
    " _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention ";
constexpr std::string_view PLANNED_ATTENTION = "_scaled_dot_product_cudnn_attention";
// The `_foreach_` operators that treat each position in their lists independently, as do their
// in-place forms.
constexpr std::string_view FOR_EACH =
    " add sub mul div addcmul addcdiv lerp pow sqrt rsqrt reciprocal neg abs sign exp log maximum "
    "minimum clamp_min clamp_max copy zero norm ";
constexpr std::string_view FUSED =
    " _fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_ "
    "_amp_foreach_non_finite_check_and_unscale_ ";
// The fused operators that write nothing but their weights, gradients and state.
constexpr std::string_view POSTPONABLE = " _fused_adam_ _fused_adamw_ _fused_sgd_ ";
// Arguments that PyTorch's own operators write without saying so, while they train.
constexpr std::string_view STATISTICS = " running_mean running_var ";
// Arguments that they write without saying so, whether training or not.
constexpr std::string_view WORKSPACES = " reserve reserveSpace workspace dropout_state ";

inline bool takes_tensors(const c10::FunctionSchema& schema) {
    const auto has_tensors = [](const c10::Argument& argument) {
        return argument.type()->str().find("Tensor") != std::string::npos;
    };
    return std::any_of(schema.arguments().begin(), schema.arguments().end(), has_tensors);
}

// The shapes from `Product` on multiply matrices. For `PlannedAttention`, cuDNN first
// builds a plan.
enum class Shape { Other, Cast, BatchNorm, Product, Convolution, Attention, PlannedAttention };

struct Schema {
    // For each argument.
    std::vector<Access> accesses;
    std::vector<bool> are_statistics;
    // PyTorch's own operators reach no tensor but their arguments, and keep no address.
    bool is_built_in;
    bool is_collective;
    bool takes_tensors;
    bool is_repeatable = false;
    bool is_seeded;
    // Whether it gives its first argument another shape or storage.
    bool reshapes;
    // Whether it is a matrix product that overwrites its last argument, as in a compiled graph.
    bool fills_last;
    bool is_copy = false;
    bool may_run_in_pieces = false;
    bool may_be_postponed = false;
    // Whether it returns tensors as large as those of its first list.
    bool makes_list = false;
    // Equal for calls of one operator.
    uint64_t id;
    Shape shape = Shape::Other;
    // The places of some arguments, or -1.
    int dtype, layout, device, training, async, gradients = -1, gradient_scale, steps, dropout;

    explicit Schema(const c10::OperatorHandle& op) {
        const c10::FunctionSchema& schema = op.schema();
        const size_t colons = schema.name().find("::");
        const std::string space = schema.name().substr(0, colons);
        std::string name = schema.name().substr(colons + 2);
        const auto place = [&](const char* argument) {
            return schema.argumentIndexWithName(argument).value_or(-1);
        };
        is_built_in = space == "aten";
        takes_tensors = halomem::takes_tensors(schema);
        is_collective = space == "c10d";
        is_seeded = op.hasTag(at::Tag::nondeterministic_seeded);
        reshapes = op.hasTag(at::Tag::inplace_view);
        dtype = place("dtype"), layout = place("layout"), device = place("device");
        training = place("training"), async = place("async_op");
        gradient_scale = place("grad_scale"), steps = place("state_steps");
        dropout = place("dropout_p");
        id = std::hash<c10::OperatorName>()(op.operator_name());
        if (is_built_in && name.rfind("_fused_", 0) == 0) gradients = place("grads");

        const bool is_backward = name.find("backward") != name.npos;
        // A lazy clone shares the block, and symmetric memory hands it to other processes.
        const bool keeps = name == "_lazy_clone" || space == "symm_mem";
        bool has_out = false;
        for (const c10::Argument& argument : schema.arguments()) {
            const bool is_declared = argument.alias_info() && argument.alias_info()->isWrite();
            const bool is_written = is_declared || is_collective ||
                                    is_among(WORKSPACES, argument.name()) ||
                                    (gradients >= 0 && argument.name() == "state_steps");
            // Nothing tells when the address of a bare storage is taken.
            const bool is_storage = argument.type()->kind() == c10::TypeKind::StorageType;
            accesses.push_back(keeps || (is_storage && !is_built_in) ? Access::Keep
                               : is_written                          ? Access::Write
                               : is_built_in                         ? Access::Read
                                                                     : Access::Unknown);
            are_statistics.push_back(!is_backward && is_among(STATISTICS, argument.name()));
            has_out |= argument.is_out();
        }
        fills_last = has_out && is_built_in && is_among(PRODUCTS, name);
        if (!is_built_in || (has_out && !fills_last)) return;
        is_copy = name == "copy_" && schema.overload_name().empty();
        may_run_in_pieces = is_among(FUSED, name);
        may_be_postponed = is_among(POSTPONABLE, name);
        if (name.back() == '_') name.pop_back();
        if (name.rfind("_foreach_", 0) == 0 && is_among(FOR_EACH, name.substr(9))) {
            const auto is_list = [&](int index) {
                return schema.arguments()[index].type()->kind() == c10::TypeKind::ListType;
            };
            may_run_in_pieces = is_list(0) && (place("scalars") < 0 || is_list(place("scalars")));
            makes_list = !schema.returns().empty() && name != "_foreach_norm";
        }
        shape = is_among(PRODUCTS, name)      ? Shape::Product
                : is_among(ATTENTIONS, name)  ? Shape::Attention
                : name == PLANNED_ATTENTION   ? Shape::PlannedAttention
                : name == "native_batch_norm" ? Shape::BatchNorm
                : name == "convolution"       ? Shape::Convolution
                : name == "_to_copy"          ? Shape::Cast
                                              : Shape::Other;
        is_repeatable =
            shape != Shape::Other || op.hasTag(at::Tag::pointwise) || is_among(REPEATABLE, name);
    }

    // Whether an argument is a norm's running statistic that this call updates. The call's results
    // then depend only on the batch, and not on that argument.
    bool updates(const c10::IValue* arguments, size_t index) const {
        return are_statistics[index] && (training < 0 || arguments[training].toBool());
    }

    // Whether the call may draw random numbers. Attention does so only for dropout.
    bool draws(const c10::IValue* arguments) const {
        return is_seeded && (dropout < 0 || !arguments[dropout].isDouble() ||
                             arguments[dropout].toDouble() != 0);
    }

    // Whether a collective's caller goes on without waiting for it.
    bool is_async(const c10::IValue* arguments) const {
        return is_collective && (async < 0 || arguments[async].toBool());
    }

    Access access(const c10::IValue* arguments, size_t index) const {
        // A fused optimizer writes gradients only to unscale them.
        if (int(index) == gradients && gradient_scale >= 0) {
            const c10::IValue& scale = arguments[gradient_scale];
            if (!scale.isTensor() || !scale.toTensor().defined()) return Access::Read;
        }
        return updates(arguments, index) ? Access::Write : accesses[index];
    }
};

// Calls `visit` with each defined tensor in an argument or a result.
template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit&& visit) {
    if (value.isTensor()) {
        if (value.toTensor().defined()) visit(value.toTensor());
    } else if (value.isList()) {
        for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
    } else if (value.isTuple()) {
        for (const c10::IValue& item : value.toTupleRef().elements()) for_each_tensor(item, visit);
    }
}

// A tensor's storage, on any device, or null.
inline c10::StorageImpl* any_storage(const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

// Null unless the tensor has a storage with some bytes on our kind of device.
inline c10::StorageImpl* our_storage(const at::Tensor& tensor) {
    c10::StorageImpl* storage = any_storage(tensor);
    const bool is_ours = storage != nullptr && storage->device_type() == OUR_DEVICE;
    return is_ours && storage->_mutable_data_ptr_no_checks().get() != nullptr ? storage : nullptr;
}

// Whether the tensor covers each byte of its storage exactly once.
inline bool is_whole(const at::Tensor& tensor) {
    const c10::StorageImpl* storage = our_storage(tensor);
    return storage != nullptr && tensor.nbytes() == storage->nbytes() &&
           tensor.is_non_overlapping_and_dense();
}

}  // namespace halomem
