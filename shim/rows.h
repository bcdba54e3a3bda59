// Tensors as matrices of rows, and calls on some of those rows.
#pragma once

#include <ATen/ops/empty.h>

#include "replay.h"

namespace halomem {

// The fewest rows in a run of evenly spaced rows. Shorter runs would need a copy every few rows.
constexpr uint64_t SHORTEST_RUN = 16;

// Has this thread's calls go straight to the back end, whatever the script has switched on.
class Directly {
    const Unwatched unwatched_;
    const c10::impl::ForceDispatchKeyGuard keys_{
        c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
            c10::python_ks};
};

// Where the rows of a tensor lie, once it is broadcast to `leading`. Without `has_width` each row
// is one element. Nothing if they are in no simple order, in which case an operator's result would
// not be contiguous either.
inline std::optional<Rows> rows_of(const Geometry& tensor, c10::IntArrayRef leading,
                                   bool has_width) {
    const uint64_t item = c10::elementSize(tensor.dtype);
    const bool is_wide = has_width && tensor.sizes.back() > 1 && tensor.strides.back() != 0;
    if (is_wide && tensor.strides.back() != 1) return {};
    Rows rows = {tensor.offset * item, is_wide ? tensor.sizes.back() * item : item, 0, 1, 0};
    uint64_t runs = 1;
    int64_t axis = int64_t(tensor.sizes.size()) - has_width;
    for (auto count = leading.rbegin(); count != leading.rend(); count++) {
        const bool moves = --axis >= 0 && tensor.sizes[axis] > 1;
        const uint64_t stride = moves ? tensor.strides[axis] * item : 0;
        if (*count == 1) continue;
        if (rows.run == 1) rows.stride = stride;
        if (runs == 1 && stride == rows.stride * rows.run) {
            rows.run *= *count;
            continue;
        }
        if (runs == 1) rows.run_stride = stride;
        if (stride != rows.run_stride * runs) return {};
        runs *= *count;
    }
    if (runs == 1) rows.run_stride = rows.stride * rows.run;
    const auto clears = [](uint64_t stride, uint64_t size) {
        return stride == 0 || stride >= size;
    };
    const bool has_plain_runs =
        rows.run >= SHORTEST_RUN && clears(rows.run_stride, rows.stride + rows.size);
    if (!clears(rows.stride, rows.size) || (runs > 1 && !has_plain_runs)) return {};
    return rows;
}

// A recorded call that treats each row by itself, with a matrix for each of its tensors.
class RowCall {
public:
    // How a tensor is passed: unchanged (`Whole`), as a tile (`Vector`, `Matrix`), or as any tensor
    // of a tile's shape (`Shape`).
    enum class Cut { Whole, Vector, Matrix, Shape };
    struct Input {
        Cut cut;
        Geometry geometry;
    };

    RowCall(std::unique_ptr<Call> call, std::vector<Input> inputs, c10::Device device)
        : call_(std::move(call)), inputs_(std::move(inputs)), device_(device) {}

    bool is_outdated() const { return call_->is_outdated(); }

    // Runs the call and returns its first result. With no `places` it runs on new, empty tensors,
    // which shows the result's type.
    at::Tensor run(const Place* places, int64_t rows) const {
        const Directly directly;
        c10::SmallVector<at::Tensor, 4> tensors;
        for (auto [cut, tile] : inputs_) {
            if (cut == Cut::Vector) {
                tile.sizes = {rows}, tile.strides = {0};
            } else if (cut != Cut::Whole) {
                tile.sizes = {rows, tile.sizes.back()}, tile.strides = {0, tile.strides.back()};
            }
            if (places == nullptr || cut == Cut::Shape) {
                tensors.push_back(at::empty(tile.sizes, at::device(device_).dtype(tile.dtype)));
                continue;
            }
            const uint64_t item = c10::elementSize(tile.dtype);
            tile.offset = int64_t(places->offset / item);
            if (cut != Cut::Whole) tile.strides[0] = int64_t(places->stride / item);
            tensors.push_back(tile.on(as_storage(places++->storage)));
        }
        return call_->run(tensors)[0].toTensor();
    }

private:
    const std::unique_ptr<Call> call_;
    const std::vector<Input> inputs_;
    const c10::Device device_;
};

inline Status run_on_rows(void* call, const Place* places, uint64_t rows, void** result) noexcept {
    return without_exceptions([&] {
        const Silence silence;
        const at::Tensor tile = static_cast<RowCall*>(call)->run(places, int64_t(rows));
        TORCH_CHECK(tile.is_contiguous() && tile.storage_offset() == 0, "a tile is out of order");
        *result = StrongStorage::reclaim_copy(our_storage(tile)).release();
    });
}

inline void forget_row_call(void* call) noexcept { delete static_cast<RowCall*>(call); }

inline Status copy_rows(const Place* to, const Place* from, uint64_t size, uint64_t rows) noexcept {
    return without_exceptions([&] {
        const auto bytes = [&](const Place& it) {
            const c10::DimVector sizes = {int64_t(rows), int64_t(size)};
            const Geometry geometry = {
                c10::kByte, sizes, {int64_t(it.stride), 1}, int64_t(it.offset)};
            return geometry.on(as_storage(it.storage));
        };
        const Directly directly;
        bytes(*to).copy_(bytes(*from));
    });
}

inline Status new_storage(uint32_t index, uint64_t size, Content content, void** made) noexcept {
    return without_exceptions([&] {
        const c10::Device device(OUR_DEVICE, OUR_DEVICE == c10::kCPU ? -1 : int(index));
        const c10::DeviceGuard guard(device);
        c10::Allocator* allocator = c10::GetAllocator(OUR_DEVICE);
        c10::DataPtr data = content == Content::Deferred
                                ? c10::DataPtr(pointer(NOWHERE), nullptr, &free_block, device)
                                : allocator->allocate(size);
        const c10::StorageImpl::use_byte_size_t in_bytes;
        StrongStorage storage =
            StrongStorage::make(in_bytes, size, std::move(data), allocator, true);
        const Directly directly;
        if (content == Content::Zeros)
            Geometry{c10::kByte, {int64_t(size)}, {1}, 0}.on(*storage).zero_();
        *made = storage.release();
    });
}

}  // namespace halomem
