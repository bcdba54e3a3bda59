// Recording an operator's call, and making it again on other storages.
#pragma once

#include <ATen/ScalarOps.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/accumulate.h>
#include <c10/util/hash.h>
#include <c10/util/strides.h>

#include <memory>

#include "generators.h"
#include "kernels.h"
#include "schemas.h"
#include "settings.h"
#include "storages.h"

namespace halomem {

// Whether this thread is inside an operator whose nested ones need no watching.
inline thread_local bool is_unwatched = false;

class Unwatched {
public:
    explicit Unwatched(bool is_on = true) : before_(std::exchange(is_unwatched, is_on)) {}
    ~Unwatched() { is_unwatched = before_; }

private:
    bool before_;
};

// Whether cuDNN may have chosen an algorithm by timing. It keeps such choices for the whole job.
inline std::atomic<bool> has_tuned = false;

// A tensor without its storage.
struct Geometry {
    c10::ScalarType dtype;
    c10::DimVector sizes, strides;
    int64_t offset;

    static Geometry of(const at::Tensor& tensor) {
        return {tensor.scalar_type(), c10::DimVector(tensor.sizes()),
                c10::DimVector(tensor.strides()), tensor.storage_offset()};
    }

    static Geometry contiguous(c10::ScalarType dtype, c10::IntArrayRef sizes) {
        return {dtype, c10::DimVector(sizes), c10::contiguous_strides(sizes), 0};
    }

    at::Tensor on(c10::StorageImpl& storage) const {
        const auto key = c10::computeDispatchKey(dtype, c10::kStrided, storage.device());
        auto impl = c10::make_intrusive<c10::TensorImpl>(
            c10::Storage(StrongStorage::reclaim_copy(&storage)), c10::DispatchKeySet(key),
            c10::scalarTypeToTypeMeta(dtype));
        impl->set_sizes_and_strides(c10::IntArrayRef(sizes), c10::IntArrayRef(strides), offset);
        return at::Tensor(std::move(impl));
    }
};

class Call {
public:
    // Null if these arguments rule a replay out.
    static std::unique_ptr<Call> record(const c10::OperatorHandle& op, const Schema& schema,
                                        c10::DispatchKeySet keys, const c10::IValue* arguments) {
        if (keys.highestPriorityTypeId() != OUR_KEY) return nullptr;
        // Under `cudnn.benchmark` each thread times its own algorithms. A transposed convolution
        // may add with atomics.
        constexpr size_t TRANSPOSED = 6;
        if (schema.shape == Shape::Convolution && OUR_DEVICE == c10::kCUDA) {
            if (at::globalContext().benchmarkCuDNN()) has_tuned = true;
            if (has_tuned || arguments[TRANSPOSED].toBool()) return nullptr;
        }
        // An `out` argument of the wrong size is resized, which gives it other memory.
        if (schema.fills_last && !has_size_of_product(arguments, schema.accesses.size()))
            return nullptr;
        std::unique_ptr<Call> call(new Call(op, schema, keys));
        for (size_t index = 0; index < schema.accesses.size(); index++) {
            const bool is_left_out = schema.updates(arguments, index);
            if (!call->add(is_left_out ? c10::IValue() : arguments[index])) return nullptr;
        }
        const bool names_dtype = schema.dtype >= 0 && !arguments[schema.dtype].isNone();
        call->may_use_default_dtype_ =
            !names_dtype && call->shape_ != Shape::Cast && !call->has_floats();
        if (call->may_use_default_dtype_ && !call->inputs_.empty() && call->has_fractions())
            return nullptr;
        if (schema.draws(arguments)) {
            if (call->inputs_.empty() || has_captured || runtime->has_drawing_extension())
                return nullptr;
            call->generator_ = call->default_generator().clone();
        }
        return call;
    }

    // Makes the call independent of the default dtype, which a replay can't set, since other
    // threads use it too. False if that can't be done.
    bool pin_dtype(const Schema& schema, c10::ArrayRef<c10::IValue> results) {
        if (!may_use_default_dtype_ || results.empty() || !results[0].isTensor()) return true;
        const c10::ScalarType dtype = results[0].toTensor().scalar_type();
        if (!inputs_.empty() || schema.dtype < 0)
            return !inputs_.empty() && c10::isIntegralType(dtype, true);
        arguments_[schema.dtype] = dtype;
        return true;
    }

    // Completes the recording, once the operator has run.
    Recording finish(c10::ArrayRef<c10::IValue> results) {
        uint64_t bytes = 0, made = 0;
        for (const Input& input : inputs_) bytes += input.bytes;
        for (const c10::IValue& result : results) {
            for_each_tensor(result, [&](const at::Tensor& tensor) {
                bytes += tensor.nbytes();
                made = std::max<uint64_t>(made, tensor.numel());
                if (our_storage(tensor) != nullptr) device_ = tensor.device();
            });
        }
        const uint64_t cast = shape_ == Shape::Cast ? hash_of_cast(results[0].toTensor()) : 0;
        const uint64_t work = bytes + made * products_per_element() * 2 / operations_per_byte();
        Call* back = cast ? inverse(results[0].toTensor()).release() : nullptr;
        const uint64_t plan = shape_ == Shape::PlannedAttention ? hash_of_inputs() : 0;
        if (shape_ == Shape::BatchNorm && reuse_statistics(results))
            return {this, back, bytes, cast, plan, 2};
        return {this, back, shape_ == Shape::BatchNorm ? bytes * 2 : work, cast, plan, 0};
    }

    bool is_outdated() const {
        return settings_.is_outdated() || (generator_ && runtime->has_drawing_extension());
    }

    bool follows_default_dtype() const { return may_use_default_dtype_; }

    void replay(void* const* inputs, void** results, size_t result_count) const {
        // The script has already seen this operator's warnings, in the original call.
        const Silence silence;
        c10::SmallVector<at::Tensor, 4> tensors;
        for (const Input& input : inputs_) tensors.push_back(input.on(as_storage(*inputs++)));
        for (const c10::IValue& result : run(tensors)) {
            for_each_tensor(result, [&](const at::Tensor& tensor) {
                if (result_count == 0) return;
                result_count--;
                *results++ = StrongStorage::reclaim_copy(our_storage(tensor)).release();
            });
        }
    }

    // Makes the call on other tensors, and gives its results.
    torch::jit::Stack run(c10::ArrayRef<at::Tensor> tensors) const {
        const Unwatched unwatched;
        const c10::impl::ForceDispatchKeyGuard as_then(local_keys_.included_,
                                                       local_keys_.excluded_);
        const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
        const c10::AutoGradMode no_gradients(false);
        const c10::OptionalDeviceGuard device(device_);
        torch::jit::Stack stack = arguments_;
        auto next = tensors.begin();
        for (const Input& input : inputs_) {
            const at::Tensor& tensor = *next++;
            c10::IValue& argument = stack[input.argument];
            if (!input.is_in_list) {
                argument = tensor;
                continue;
            }
            if (argument.isNone()) argument = c10::List<at::Tensor>();
            argument.toTensorList().push_back(tensor);
        }
        for (const auto& [index, dtype] : numbers_) {
            at::Tensor number =
                at::detail::scalar_tensor_static(stack[index].toScalar(), dtype, c10::kCPU);
            number.unsafeGetTensorImpl()->set_wrapped_number(true);
            stack[index] = std::move(number);
        }
        const auto call = [&] {
            generator_ ? run_seeded(stack) : kernel_.callBoxed(op_, keys_, &stack);
        };
        with_generators(generator_.has_value(), true, [&] { settings_.run(call); });
        return stack;
    }

private:
    // A tensor among the arguments, without its storage.
    struct Input : Geometry {
        size_t argument;
        bool is_in_list;
        uint64_t bytes;
        bool is_whole;
    };

    Call(const c10::OperatorHandle& op, const Schema& schema, c10::DispatchKeySet keys)
        : op_(op),
          keys_(keys),
          kernel_(kernel_for(op, keys)),
          shape_(schema.shape),
          fills_last_(schema.fills_last),
          settings_(schema.shape) {
        arguments_.reserve(schema.accesses.size());
    }

    bool add(const c10::IValue& value) {
        bool is_plain = !value.isGenerator() && !value.isStorage(), has_tensors = false;
        if (value.isTensor() && value.toTensor().defined()) {
            const at::Tensor& tensor = value.toTensor();
            if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
                numbers_.emplace_back(arguments_.size(), tensor.scalar_type());
                arguments_.emplace_back(tensor.item());
                return true;
            }
        }
        for_each_tensor(value, [&](const at::Tensor& tensor) {
            c10::StorageImpl* storage = our_storage(tensor);
            has_tensors = true;
            is_plain &= storage != nullptr && !tensor.is_conj() && !tensor.is_neg() &&
                        (value.isTensor() || value.isTensorList());
            if (!is_plain) return;
            device_ = tensor.device();
            inputs_.push_back({Geometry::of(tensor), arguments_.size(), value.isList(),
                               std::min(tensor.nbytes(), storage->nbytes()), is_whole(tensor)});
        });
        arguments_.push_back(has_tensors ? c10::IValue() : value);
        return is_plain;
    }

    // Whether the last tensor has the size of the product of the two before it.
    static bool has_size_of_product(const c10::IValue* arguments, size_t count) {
        c10::SmallVector<c10::IntArrayRef, 4> sizes;
        for (const c10::IValue& it : c10::ArrayRef<c10::IValue>(arguments, count)) {
            if (it.isTensor()) sizes.push_back(it.toTensor().sizes());
        }
        const c10::IntArrayRef left = sizes.end()[-3], right = sizes.end()[-2], out = sizes.back();
        const size_t last = out.size() - 1;
        return !out.empty() && left.size() == out.size() && !right.empty() &&
               out.back() == right.back() && out.slice(0, last).equals(left.slice(0, last));
    }

    bool has_floats() const {
        const auto is_float = [](const Input& it) { return !c10::isIntegralType(it.dtype, true); };
        return std::any_of(inputs_.begin(), inputs_.end(), is_float);
    }

    // Whether an argument is a floating-point or complex number. With integer tensors such a number
    // takes the default dtype, even in a comparison.
    bool has_fractions() const {
        const auto is_fraction = [](const c10::IValue& it) {
            return it.isDouble() || it.isComplexDouble();
        };
        return std::any_of(arguments_.begin(), arguments_.end(), is_fraction);
    }

    // The cast that recovers the input's whole storage, or null unless this cast is lossless.
    std::unique_ptr<Call> inverse(const at::Tensor& result) const {
        constexpr size_t DTYPE = 1;
        const Input& input = inputs_[0];
        const bool is_half = input.dtype == c10::kBFloat16 || input.dtype == c10::kHalf;
        const bool has_same_layout = input.is_whole && result.strides().equals(input.strides);
        if (!is_half || result.scalar_type() != c10::kFloat || !has_same_layout) return nullptr;
        std::unique_ptr<Call> call(new Call(*this));
        call->inputs_[0].dtype = c10::kFloat;
        call->arguments_[DTYPE] = input.dtype;
        return call;
    }

    // On a GPU, turns a batch norm into `batch_norm_elemt`, its last stage, which applies the saved
    // statistics. Computing those again would take longer than applying them.
    bool reuse_statistics(c10::ArrayRef<c10::IValue> results) {
        constexpr size_t MEAN = 3, EPSILON = 7;
        const auto is_ours = [](const c10::IValue& it) { return our_storage(it.toTensor()); };
        const bool has_running = inputs_.back().argument >= MEAN;
        if (OUR_DEVICE != c10::kCUDA || has_running ||
            !std::all_of(results.begin(), results.end(), is_ours)) {
            return false;
        }
        static const c10::OperatorHandle applying =
            c10::Dispatcher::singleton().findSchemaOrThrow("aten::batch_norm_elemt", "");
        const c10::IValue epsilon = arguments_[EPSILON];
        op_ = applying;
        kernel_ = kernel_for(op_, keys_);
        arguments_.resize(MEAN);
        add(results[1]), add(results[2]), add(epsilon);
        return true;
    }

    at::Generator default_generator() const {
        return at::globalContext().defaultGenerator(*device_);
    }

    void run_seeded(torch::jit::Stack& stack) const {
        at::Generator generator = default_generator();
        const at::Tensor state = generator.get_state();
        const auto restore = c10::make_scope_exit([&] { generator.set_state(state); });
        generator.set_state(generator_->get_state());
        kernel_.callBoxed(op_, keys_, &stack);
    }

    uint64_t products_per_element() const {
        switch (shape_) {
            case Shape::Product:
                return inputs_[inputs_.size() - 2 - fills_last_].sizes.back();
            case Shape::Convolution:
                return c10::multiply_integers(inputs_[1].sizes) /
                       std::max<int64_t>(inputs_[1].sizes[0], 1);
            case Shape::Attention:
            case Shape::PlannedAttention:
                // Two products over the keys.
                return 2 * inputs_[1].sizes[inputs_[1].sizes.size() - 2];
            default:
                return 0;
        }
    }

    // How many operations a device does in the time that its memory moves a byte. This differs far
    // less between devices than either speed does.
    uint64_t operations_per_byte() const {
        if (OUR_DEVICE == c10::kCPU || inputs_.empty()) return 8;
        return c10::elementSize(inputs_[0].dtype) <= 2 ? 200 : 40;
    }

    static uint64_t mix(uint64_t hash, c10::IntArrayRef numbers) {
        for (const int64_t it : numbers) hash = c10::twang_mix64(hash + uint64_t(it) + 1);
        return hash | 1;
    }

    uint64_t hash_of_inputs() const {
        uint64_t hash = 0;
        for (const Input& it : inputs_) hash = mix(mix(hash, it.sizes), it.strides);
        return hash;
    }

    uint64_t hash_of_cast(const at::Tensor& result) const {
        if (inputs_.empty()) return 0;
        const Input& input = inputs_[0];
        const uint64_t hash = mix(hash_of_inputs(), result.strides());
        return mix(hash, {int64_t(input.dtype), int64_t(result.scalar_type()), input.offset});
    }

    c10::OperatorHandle op_;
    c10::DispatchKeySet keys_;
    // The kernel is kept, since the script may register another before a replay.
    c10::KernelFunction kernel_;
    c10::impl::LocalDispatchKeySet local_keys_ = c10::impl::tls_local_dispatch_key_set();
    Shape shape_;
    bool fills_last_;
    Settings settings_;
    bool may_use_default_dtype_ = false;
    // The arguments, with None in place of the input tensors.
    torch::jit::Stack arguments_;
    c10::SmallVector<Input, 2> inputs_;
    // The arguments that are Python numbers wrapped in tensors. They are stored as scalars, since a
    // call may be dropped under the runtime's locks and so must own no block.
    c10::SmallVector<std::pair<size_t, c10::ScalarType>, 1> numbers_;
    std::optional<c10::Device> device_;
    std::optional<at::Generator> generator_;
};

inline Status replay(void* call, void* const* inputs, void** results, size_t count) noexcept {
    return without_exceptions([&] { static_cast<Call*>(call)->replay(inputs, results, count); });
}

template <class Recorded>
bool is_outdated(void* call) noexcept {
    return static_cast<Recorded*>(call)->is_outdated();
}

inline void forget_call(void* call) noexcept { delete static_cast<Call*>(call); }

}  // namespace halomem
