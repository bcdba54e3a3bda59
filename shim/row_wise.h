// The operators that give the same bits on a tile of rows as on the whole, and under what terms.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/nll_loss_forward.h>
#include <ATen/ops/zeros_like.h>

#include "rows.h"

namespace halomem {

// The CPU computes the last elements of each thread's share with scalar code, not vector code.
// These operators round alike in both.
constexpr std::string_view POINTWISE_ON_THE_CPU =
    " clone mul div neg add sub exp tanh xlogy where masked_fill clamp clamp_min clamp_max ";
// The fewest rows that fill a GPU. With fewer than `LEAST_SUMMED_ROWS`, it would split a
// row's sum differently.
constexpr uint64_t LEAST_ROWS = OUR_DEVICE == c10::kCUDA ? 512 : 16;
constexpr uint64_t LEAST_SUMMED_ROWS = OUR_DEVICE == c10::kCUDA ? 1024 : 16;
// PyTorch cuts a whole sum into parts of under 2 GiB. Each part must have `LEAST_SUMMED_ROWS` rows
// too, which limits their width.
constexpr int64_t WIDEST_SUM = 1 << 18;

enum class Form {
    None,
    Pointwise,
    Softmax,
    Sum,
    LogSumExp,
    Extreme,
    Gather,
    Scatter,
    Loss,
    LossBackward,
    SliceBackward,
    SelectBackward,
    Zeros,
    Total
};

inline Form form_of(const c10::OperatorHandle& op) {
    constexpr std::pair<std::string_view, Form> FORMS[] = {
        {" _to_copy ", Form::Pointwise},
        {" _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data ",
         Form::Softmax},
        {" sum.dim_IntList ", Form::Sum},
        {" logsumexp ", Form::LogSumExp},
        {" amax argmax ", Form::Extreme},
        {" gather ", Form::Gather},
        {" scatter_add_ ", Form::Scatter},
        {" nll_loss_forward ", Form::Loss},
        {" nll_loss_backward ", Form::LossBackward},
        {" slice_backward ", Form::SliceBackward},
        {" select_backward ", Form::SelectBackward},
        {" new_zeros ", Form::Zeros},
        {" sum mean ", Form::Total},
    };
    const c10::FunctionSchema& schema = op.schema();
    if (schema.name().rfind("aten::", 0) != 0) return Form::None;
    for (const auto& [names, form] : FORMS) {
        if (is_among(names, c10::toString(op.operator_name()).substr(6))) return form;
    }
    std::string name = schema.name().substr(6);
    if (name.back() == '_') name.pop_back();
    const bool is_exact = OUR_DEVICE == c10::kCUDA || is_among(POINTWISE_ON_THE_CPU, name);
    const bool is_plain = op.hasTag(at::Tag::pointwise) &&
                          !op.hasTag(at::Tag::nondeterministic_seeded) &&
                          schema.returns().size() == 1 && !schema.arguments().back().is_out();
    return is_exact && is_plain ? Form::Pointwise : Form::None;
}

inline bool is_deferred(const at::Tensor& tensor) {
    c10::StorageImpl* storage = our_storage(tensor);
    return storage != nullptr && number(data_of(*storage).get()) >= NOWHERE;
}

// One call of a row-wise operator, as it is offered to the runtime.
class RowWiseCall {
    using Cut = RowCall::Cut;

public:
    RowWiseCall(const c10::OperatorHandle& op, const Schema& schema, Form form,
                c10::DispatchKeySet keys, const c10::IValue* arguments)
        : op_(op), schema_(schema), form_(form), keys_(keys), given_(arguments) {}

    // The call's results, or nothing if it has to run whole.
    std::optional<torch::jit::Stack> run() {
        if (!find_shape() || shape_.size() < 2 || !is_wanted()) return {};
        at::Tensor model;
        try {
            model = describe();
        } catch (const c10::Error&) {
            // The call then runs whole, which raises the same error.
        }
        if (!model.defined()) return {};
        wise_.inputs = inputs_.data(), wise_.input_count = inputs_.size();
        wise_.row_size = model.itemsize() * (model.dim() == 2 ? model.size(1) : 1);
        wise_.call = call_.release();
        void* made = nullptr;
        // After a failure the call runs whole, which raises the error with stock's message.
        runtime->run_row_wise(&wise_, &made);
        if (made == nullptr) return {};
        const auto storage = StrongStorage::reclaim(&as_storage(made));
        if (wise_.kind == RowKind::InPlace) return {{given_[0]}};
        shape_.pop_back();
        if (model.dim() == 2) shape_.push_back(model.size(1));
        Geometry geometry = Geometry::contiguous(model.scalar_type(), shape_);
        if (keeps_strides()) geometry.strides = tensor(0).strides();
        const at::Tensor result = geometry.on(*storage);
        return form_ == Form::Loss ? loss_from(result) : torch::jit::Stack{result};
    }

private:
    const at::Tensor& tensor(size_t place) const { return given_[place].toTensor(); }
    c10::IntArrayRef leading() const {
        return c10::IntArrayRef(shape_).slice(0, shape_.size() - 1);
    }
    size_t count() const { return schema_.accesses.size(); }

    bool is_input(size_t place) const {
        return given_[place].isTensor() && tensor(place).defined() &&
               !tensor(place).unsafeGetTensorImpl()->is_wrapped_number();
    }

    // Sets `shape_` to the shape of the widest tensor, whose last dimension is the row.
    bool find_shape() {
        constexpr auto ours =
            OUR_DEVICE == c10::kCUDA ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
        if (keys_.highestPriorityTypeId() != ours || !is_input(0)) return false;
        if (form_ == Form::Zeros || form_ == Form::SliceBackward || form_ == Form::SelectBackward) {
            shape_ = given_[1].toDimVector();
            return true;
        }
        shape_ = tensor(form_ == Form::LossBackward).sizes();
        for (size_t place = 1; form_ == Form::Pointwise && place < count(); place++) {
            if (!is_input(place) || tensor(place).sizes().equals(shape_)) continue;
            const c10::IntArrayRef sizes = tensor(place).sizes();
            if (sizes.size() > shape_.size())
                shape_.insert(shape_.begin(), sizes.size() - shape_.size(), 1);
            for (size_t axis = 0, first = shape_.size() - sizes.size(); axis < sizes.size();
                 axis++) {
                int64_t& size = shape_[first + axis];
                if (size == 1) size = sizes[axis];
                if (sizes[axis] != 1 && sizes[axis] != size) return false;
            }
        }
        return true;
    }

    RowKind kind() const {
        switch (form_) {
            case Form::Pointwise:
            case Form::Scatter:
                return schema_.accesses[0] == Access::Write ? RowKind::InPlace : RowKind::Map;
            case Form::LossBackward:
                return RowKind::Map;
            case Form::Softmax:
                return RowKind::Softmax;
            case Form::LogSumExp:
                return RowKind::LogSumExp;
            case Form::SliceBackward:
            case Form::SelectBackward:
            case Form::Zeros:
                return RowKind::Spread;
            case Form::Total:
                return RowKind::Total;
            default:
                return RowKind::Reduce;
        }
    }

    bool is_wanted() {
        if (std::any_of(shape_.begin(), shape_.end(), [](int64_t it) { return it < 1; }))
            return false;
        const bool sums = form_ == Form::Sum || form_ == Form::LogSumExp;
        wise_.kind = kind();
        wise_.device = std::max<int>(tensor(0).device().index(), 0);
        wise_.rows = c10::multiply_integers(leading()), wise_.width = shape_.back();
        wise_.least_rows = sums ? LEAST_SUMMED_ROWS : LEAST_ROWS;
        if (wise_.rows < 2 * wise_.least_rows || (sums && shape_.back() > WIDEST_SUM)) return false;
        bool goes_on = false;
        for (size_t place = 0; place < count(); place++) {
            goes_on |= is_input(place) && is_deferred(tensor(place));
        }
        return runtime->wants_row_wise(&wise_, goes_on);
    }

    // Gives a tensor like the result but with no rows, or none if this call is not row-wise.
    at::Tensor describe() {
        const Directly directly;
        arguments_.assign(given_, given_ + count());
        for (size_t place = 0; place < count(); place++) {
            const bool is_odd = is_input(place) && (tensor(place).device() != tensor(0).device() ||
                                                    has_names(tensor(place)));
            if (is_odd) return {};
        }
        if (wise_.kind == RowKind::Spread || wise_.kind == RowKind::Total) {
            const bool is_plain = tensor(0).is_floating_point() && !tensor(0).is_neg();
            const bool is_known = form_ == Form::Total   ? add(0, Cut::Matrix)
                                  : form_ == Form::Zeros ? is_like_its_tensor()
                                                         : find_spread();
            return is_plain && is_known ? tensor(0).new_empty({0, shape_.back()}) : at::Tensor();
        }
        if (!cut()) return {};
        std::unique_ptr<Call> call = Call::record(op_, schema_, keys_, arguments_.data());
        if (call == nullptr || call->follows_default_dtype()) return {};
        call_ = std::make_unique<RowCall>(std::move(call), std::move(cuts_), tensor(0).device());
        const at::Tensor model = call_->run(nullptr, 0);
        const bool is_small = wise_.kind == RowKind::Reduce || wise_.kind == RowKind::LogSumExp;
        const bool is_plain =
            model.layout() == c10::kStrided && model.device() == tensor(0).device();
        return is_plain && (is_small || model.is_floating_point()) ? model : at::Tensor();
    }

    // Says how each tensor is cut into tiles, and makes the other arguments fit matrices.
    bool cut() {
        switch (form_) {
            case Form::Pointwise:
                return cut_pointwise();
            case Form::Softmax: {
                const bool has_two = is_input(1);
                return on_rows(1 + has_two) && add_like(0, shape_.back()) &&
                       (!has_two || add_like(1, shape_.back()));
            }
            case Form::Sum:
                // A sum reads its rows in place, and their alignment decides the
                // order of additions.
                return on_rows(1) && tensor(0).is_contiguous() && add(0, Cut::Matrix);
            case Form::LogSumExp:
            case Form::Extreme:
                return on_rows(1) && add(0, Cut::Matrix);
            case Form::Gather:
                return on_rows(1) && add(0, Cut::Matrix) && tensor(2).size(-1) > 0 &&
                       add_like(2, tensor(2).size(-1));
            case Form::Scatter:
                // Several additions to a row could come in any order, so only one is allowed. This
                // is only for backward, where the forward has checked the indices.
                return is_in_backward() && on_rows(1) && add(0, Cut::Matrix) && add_like(2, 1) &&
                       add_like(3, 1);
            case Form::Loss:
                // The tiles only pick the values. `loss_from` does the rest.
                arguments_[2] = c10::IValue(), arguments_[3] = int64_t(at::Reduction::None);
                return has_plain_weights(2) && add(0, Cut::Matrix) && add_targets(1);
            default: {
                const bool has_rows = given_[4].toInt() == at::Reduction::None;
                return is_in_backward() && (!has_rows || tensor(0).sizes().equals(leading())) &&
                       add(0, has_rows ? Cut::Vector : Cut::Whole) && add(1, Cut::Shape) &&
                       add_targets(2) && (!is_input(3) || add(3, Cut::Whole)) && add(6, Cut::Whole);
            }
        }
    }

    bool cut_pointwise() {
        const auto& names = op_.schema().arguments();
        for (size_t place = 0; place < count(); place++) {
            const bool is_scaled =
                names[place].name() == "alpha" && !given_[place].toScalar().equal(1);
            const bool is_rounded =
                names[place].name() == "rounding_mode" && !given_[place].isNone();
            if (OUR_DEVICE == c10::kCPU && (is_scaled || is_rounded)) return false;
            if (!is_input(place)) continue;
            // A 0-dimensional tensor stays whole, since it has lower priority in type promotion.
            const Cut cut = tensor(place).dim() == 0 ? Cut::Whole : Cut::Matrix;
            const bool overlaps = wise_.kind == RowKind::InPlace &&
                                  tensor(place).is_alias_of(tensor(0)) &&
                                  !tensor(place).is_same(tensor(0));
            if (overlaps || !is_in_order(tensor(place)) || !add(place, cut)) return false;
        }
        return wise_.kind != RowKind::InPlace || tensor(0).sizes().equals(shape_);
    }

    // Whether the strides never increase, ignoring zeros. Even a dimension of size 1 affects the
    // strides of a pointwise result.
    static bool is_in_order(const at::Tensor& tensor) {
        c10::DimVector strides(tensor.strides());
        const auto end = std::remove(strides.begin(), strides.end(), 0);
        return !tensor.is_complex() && std::is_sorted(strides.begin(), end, std::greater());
    }

    // Whether the result has exactly the strides of its only input.
    bool keeps_strides() const {
        const std::string& name = op_.schema().name();
        if (name != "aten::clone" && name != "aten::_to_copy") return false;
        const auto format = given_[count() - 1].toOptional<c10::MemoryFormat>();
        return format.value_or(c10::MemoryFormat::Preserve) == c10::MemoryFormat::Preserve &&
               tensor(0).is_non_overlapping_and_dense();
    }

    // Whether this argument names the last dimension alone.
    bool on_rows(size_t place) {
        const c10::IValue& given = given_[place];
        if (given.isNone() || (given.isList() && given.toListRef().size() != 1)) return false;
        const int64_t axis = (given.isList() ? given.toListRef()[0] : given).toInt();
        arguments_[place] = given.isList() ? c10::IValue(std::vector<int64_t>{1}) : int64_t(1);
        return axis == -1 || axis == int64_t(shape_.size()) - 1;
    }

    bool add(size_t place, Cut cut) {
        const Geometry geometry = Geometry::of(tensor(place));
        cuts_.push_back({cut, geometry});
        if (cut == Cut::Shape) return true;
        const std::optional<Rows> rows =
            cut == Cut::Whole
                ? Rows{geometry.offset * tensor(place).itemsize(), 0, 0, wise_.rows, 0}
                : rows_of(geometry, leading(), cut == Cut::Matrix);
        c10::StorageImpl* storage = our_storage(tensor(place));
        if (rows && storage != nullptr) inputs_.push_back({storage, *rows});
        return rows && storage != nullptr;
    }

    bool add_like(size_t place, int64_t width) {
        const c10::IntArrayRef sizes = tensor(place).sizes();
        return sizes.size() == shape_.size() && sizes.back() == width &&
               sizes.slice(0, sizes.size() - 1).equals(leading()) && add(place, Cut::Matrix);
    }

    bool add_targets(size_t place) {
        return shape_.size() == 2 && tensor(place).scalar_type() == c10::kLong &&
               tensor(place).sizes().equals(leading()) && add(place, Cut::Vector);
    }

    bool has_plain_weights(size_t place) const {
        return !is_input(place) || (tensor(place).sizes().equals({shape_.back()}) &&
                                    tensor(place).dtype() == tensor(0).dtype());
    }

    // Whether the options of `new_zeros` (dtype, layout, device, pinning) match its tensor's.
    bool is_like_its_tensor() const {
        const at::Tensor& it = tensor(0);
        return given_[2].toOptional<c10::ScalarType>().value_or(it.scalar_type()) ==
                   it.scalar_type() &&
               given_[3].toOptional<c10::Layout>().value_or(c10::kStrided) == c10::kStrided &&
               given_[4].toOptional<c10::Device>().value_or(it.device()) == it.device() &&
               !given_[5].toOptional<bool>().value_or(false);
    }

    // Finds which rows of the result the gradient of a slice or a selection goes to.
    bool find_spread() {
        Geometry part = Geometry::contiguous(tensor(0).scalar_type(), shape_);
        const int64_t axis = c10::maybe_wrap_dim(given_[2].toInt(), int64_t(shape_.size()));
        const auto within = [&, size = shape_[axis]](const c10::IValue& index) {
            return std::clamp<int64_t>(index.toInt() + (index.toInt() < 0 ? size : 0), 0, size);
        };
        part.offset = within(given_[3]) * part.strides[axis];
        if (form_ == Form::SliceBackward) {
            if (given_[5].toInt() != 1) return false;
            part.sizes[axis] = within(given_[4]) - within(given_[3]);
        } else {
            if (given_[3].toInt() >= shape_[axis] || given_[3].toInt() < -shape_[axis])
                return false;
            part.sizes.erase(part.sizes.begin() + axis);
            part.strides.erase(part.strides.begin() + axis);
        }
        if (!tensor(0).sizes().equals(part.sizes) || part.sizes.size() < 2) return false;
        const c10::IntArrayRef rows = c10::IntArrayRef(part.sizes).slice(0, part.sizes.size() - 1);
        const auto from = rows_of(Geometry::of(tensor(0)), rows, true),
                   to = rows_of(part, rows, true);
        const uint64_t size = shape_.back() * tensor(0).itemsize();
        c10::StorageImpl* storage = our_storage(tensor(0));
        if (!from || !to || !storage || from->size != size || to->stride != size) return false;
        inputs_.push_back({storage, *from});
        wise_.spread = *to, wise_.spread_rows = c10::multiply_integers(rows);
        return true;
    }

    // Reduces the per-row losses to the whole loss. It gives them to `nll_loss_forward` as a narrow
    // matrix, with a column for each distinct class weight, so they are added in stock's order.
    torch::jit::Stack loss_from(const at::Tensor& unweighted) const {
        constexpr int64_t IGNORED = -1;
        const at::Tensor is_ignored = tensor(1) == given_[4].toInt();
        at::Tensor weights, columns = at::zeros_like(tensor(1));
        if (is_input(2)) {
            const at::Tensor own = tensor(2).index_select(0, tensor(1).masked_fill(is_ignored, 0));
            std::tie(weights, columns, std::ignore) = at::_unique2(own, true, true);
        }
        const at::Tensor values =
            unweighted.neg().unsqueeze(1).expand({-1, is_input(2) ? weights.size(0) : 1});
        const auto [loss, total_weight] = at::nll_loss_forward(
            values, columns.masked_fill(is_ignored, IGNORED), weights, given_[3].toInt(), IGNORED);
        return {loss, total_weight};
    }

    const c10::OperatorHandle& op_;
    const Schema& schema_;
    const Form form_;
    const c10::DispatchKeySet keys_;
    const c10::IValue* const given_;
    c10::DimVector shape_;
    RowWise wise_{};
    // The arguments as the tiles get them.
    torch::jit::Stack arguments_;
    std::vector<RowCall::Input> cuts_;
    std::vector<RowInput> inputs_;
    std::unique_ptr<RowCall> call_;
};

}  // namespace halomem
