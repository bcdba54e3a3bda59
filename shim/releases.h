// All that differs between PyTorch's releases, in C++.
//
// A vendor's build or a nightly lies between two releases, so this asks the headers what they have
// wherever it can. HALOMEM_TORCH, such as 211 for 2.11, is for what they don't show.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/PyObjectSlot.h>

#include <algorithm>
#include <array>
#include <optional>
#include <type_traits>

#ifdef HALOMEM_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <unistd.h>
#endif

#include "calls.h"

// From 2.13, a storage can be given a function to call before its address is taken.
#if __has_include(<c10/core/StorageMaterializer.h>)
#define HALOMEM_HAS_MATERIALIZER
#endif

namespace halomem {

// Calls a generic lambda, unless its return type shows that this release lacks what it uses.
template <class Subject, class Use>
void if_release_has([[maybe_unused]] Subject& subject, [[maybe_unused]] Use use) {
    if constexpr (std::is_invocable_v<Use, Subject&>) use(subject);
}

struct PythonObject {
    void* address = nullptr;
    // Whether the Python object holds one of the storage's strong references.
    bool counts_as_user = false;
    // Whether Python code is known to hold it. Otherwise its reference count tells.
    bool is_held = false;
};

inline PythonObject python_object_of(c10::impl::PyObjectSlot& slot) {
    PythonObject object;
    // From 2.10, the Python object always holds a strong reference to the storage.
    if_release_has(slot, [&](auto& it) -> decltype(void(it.load_pyobj())) {
        object.address = it.load_pyobj();
        object.counts_as_user = object.address != nullptr;
    });
    // Before 2.10, an object that Python has let go of gives up its reference, and the storage owns
    // the object instead.
    if_release_has(slot, [&](auto& it) -> decltype(void(it.owns_pyobj())) {
        object.address = it._unchecked_untagged_pyobj();
        object.counts_as_user = object.is_held = object.address != nullptr && !it.owns_pyobj();
    });
    return object;
}

inline bool has_names(const at::Tensor& tensor) {
    bool has_any = false;
    if_release_has(tensor,
                   [&](auto& it) -> decltype(void(it.has_names())) { has_any = it.has_names(); });
    return has_any;
}

// Gives access to a private member that has no public accessor. C++ lets an explicit instantiation
// name such a member.
template <class Tag, auto member>
struct Reach {
    friend auto member_of(Tag) { return member; }
};

#if HALOMEM_TORCH >= 209
// The public getter resolves an inherited precision, and setting that value back would end the
// inheritance. So the private table is used.
struct Precisions {
    friend auto member_of(Precisions);
};
template struct Reach<Precisions, &at::Context::fp32_precision>;
#endif

// From 2.13 a script can change the sizes of cuBLAS's workspaces. The functions are declared here,
// since PyTorch's header for them needs cuBLAS's headers.
[[gnu::weak]] size_t blas_workspace() asm("_ZN2at4cuda22getChosenWorkspaceSizeEv");
[[gnu::weak]] void set_blas_workspace(size_t) asm("_ZN2at4cuda22setChosenWorkspaceSizeEm");
[[gnu::weak]] size_t lt_workspace() asm("_ZN2at4cuda26getCUDABlasLtWorkspaceSizeEv");
[[gnu::weak]] void set_lt_workspace(size_t) asm("_ZN2at4cuda26setCUDABlasLtWorkspaceSizeEm");

// Calls `visit(value, set)` for each global setting on which the bits of any operator may depend.
template <class Visit>
void for_each_setting(Visit visit) {
    at::Context& it = at::globalContext();
    // Together these fill what an operator leaves unwritten, as in the result of `empty`.
    visit(it.deterministicAlgorithms(), [&](bool value) {
        it.setDeterministicAlgorithms(value, it.deterministicAlgorithmsWarnOnly());
    });
    visit(it.deterministicFillUninitializedMemory(),
          [&](bool value) { it.setDeterministicFillUninitializedMemory(value); });
    if_release_has(it, [&](auto& it) -> decltype(void(it.maskUnconditionalNativeAot())) {
        visit(it.allowNativeAot(), [&](bool value) { it.setAllowNativeAot(value); });
        visit(it.maskUnconditionalNativeAot(),
              [&](bool value) { it.setMaskUnconditionalNativeAot(value); });
    });
}

// As `for_each_setting`, for the further settings that affect a matrix product or a convolution.
template <class Visit>
void for_each_product_setting(Visit visit) {
    at::Context& it = at::globalContext();
#if HALOMEM_TORCH >= 210
    using Reduction = at::CuBLASReductionOption;
    const auto is_reduced = [](Reduction r) {
        return r == Reduction::AllowReducedPrecisionWithSplitK;
    };
    const auto is_split = [](Reduction r) {
        return r != Reduction::DisallowReducedPrecisionDisallowSplitK;
    };
    visit(it.allowFP16ReductionCuBLAS(),
          [&](Reduction r) { it.setAllowFP16ReductionCuBLAS(is_reduced(r), is_split(r)); });
    visit(it.allowBF16ReductionCuBLAS(),
          [&](Reduction r) { it.setAllowBF16ReductionCuBLAS(is_reduced(r), is_split(r)); });
    using Backend = at::Float32Backend;
    using Op = at::Float32Op;
    const Backend ours = OUR_DEVICE == c10::kCUDA ? Backend::CUDA : Backend::MKLDNN;
    for (const auto& key : {std::pair(Backend::GENERIC, Op::ALL), std::pair(ours, Op::ALL),
                            std::pair(ours, Op::MATMUL), std::pair(ours, Op::CONV)}) {
        at::Float32Precision& precision = (it.*member_of(Precisions{})).at(key);
        visit(precision, [&](at::Float32Precision value) { precision = value; });
    }
#else
    visit(it.allowFP16ReductionCuBLAS(),
          [&](bool value) { it.setAllowFP16ReductionCuBLAS(value); });
    visit(it.allowBF16ReductionCuBLAS(),
          [&](bool value) { it.setAllowBF16ReductionCuBLAS(value); });
#if HALOMEM_TORCH == 209
    const char* ours = OUR_DEVICE == c10::kCUDA ? "cuda" : "mkldnn";
    static const std::array<std::string, 4> names = {"none", "ieee", "tf32", "bf16"};
    const std::pair<const char*, const char*> keys[] = {
        {"generic", "all"}, {ours, "all"}, {ours, "matmul"}, {ours, "conv"}};
    for (const auto& [backend, op] : keys) {
        std::string& precision = (it.*member_of(Precisions{})).at(backend).at(op);
        visit(std::find(names.begin(), names.end(), precision) - names.begin(),
              [&](size_t index) { precision = names.at(index); });
    }
#else
    visit(it.float32MatmulPrecision(),
          [&](at::Float32MatmulPrecision value) { it.setFloat32MatmulPrecision(value); });
    visit(it.allowTF32CuDNN(), [&](bool value) { it.setAllowTF32CuDNN(value); });
    visit(it.allowTF32OneDNN(), [&](bool value) { it.setAllowTF32OneDNN(value); });
#endif
#endif
    visit(it.allowFP16AccumulationCuBLAS(),
          [&](bool value) { it.setAllowFP16AccumulationCuBLAS(value); });
    visit(it.userEnabledCuDNN(), [&](bool value) { it.setUserEnabledCuDNN(value); });
    visit(it.userEnabledNNPACK(), [&](bool value) { it.setUserEnabledNNPACK(value); });
    visit(it.benchmarkCuDNN(), [&](bool value) { it.setBenchmarkCuDNN(value); });
    visit(it.deterministicCuDNN(), [&](bool value) { it.setDeterministicCuDNN(value); });
    visit(it.deterministicMkldnn(), [&](bool value) { it.setDeterministicMkldnn(value); });
    if constexpr (OUR_DEVICE == c10::kCUDA) {
        visit(it.blasPreferredBackend(),
              [&](at::BlasBackend value) { it.setBlasPreferredBackend(value); });
        visit(it._SMCarveout_EXPERIMENTAL().value_or(-1), [&](int32_t count) {
            it._setSMCarveout_EXPERIMENTAL(count < 0 ? std::nullopt : std::optional(count));
        });
        if_release_has(it, [&](auto& it) -> decltype(void(it.cudnnDepthwiseKernel())) {
            visit(it.cudnnDepthwiseKernel(), [&](auto kind) { it.setCuDNNDepthwiseKernel(kind); });
        });
        if (&set_blas_workspace != nullptr) visit(blas_workspace(), set_blas_workspace);
        if (&set_lt_workspace != nullptr) visit(lt_workspace(), set_lt_workspace);
    }
}

#ifdef HALOMEM_CUDA

namespace stock = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::CachingDeviceAllocator::DeviceStats;
using c10::cuda::MempoolId_t;
using stock::TraceEntry;
using Annotation = decltype(stock::SnapshotInfo::external_annotations)::value_type;
using PoolAllocator = std::shared_ptr<stock::CUDAAllocator>;

template <class Base, class = void>
struct SegmentSizes {
    using type = int;
};
template <class Base>
struct SegmentSizes<Base, std::void_t<decltype(&Base::getExpandableSegmentSizes)>> {
    using type = decltype(std::declval<Base&>().getExpandableSegmentSizes(0));
};

// PyTorch's allocator interface, with every release's form of the methods that have changed. Each
// overrides the method of the releases that have it, and is an unused function in the others.
class AnyRelease : public stock::CUDAAllocator {
public:
    virtual stock::SnapshotInfo take_snapshot(MempoolId_t pool, bool with_history) = 0;
    virtual void set_history(bool is_on, stock::CreateContextFn gather, size_t most_events,
                             stock::RecordContext when, bool clears,
                             const std::vector<std::string>& skipped) = 0;
    virtual void retain_pool(DeviceIndex device, MempoolId_t pool, PoolAllocator own) = 0;
    virtual void set_pool(DeviceIndex device, MempoolId_t pool, PoolSetting setting) = 0;
    virtual c10::DataPtr allocate_at(size_t size, void* address) = 0;
    virtual std::shared_ptr<c10::GatheredContext> stack_of(const void* address) = 0;
    virtual void annotate(const void* address, const std::string& text) = 0;
    virtual std::string& metadata() = 0;

    // Until 2.10.
    stock::SnapshotInfo snapshot(MempoolId_t pool) { return take_snapshot(pool, true); }
    void recordHistory(bool is_on, stock::CreateContextFn gather, size_t most_events,
                       stock::RecordContext when, bool clears) {
        set_history(is_on, gather, most_events, when, clears, {});
    }
    void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, stock::CUDAAllocator* own) {
        retain_pool(device, pool, own ? PoolAllocator(own, [](auto*) {}) : nullptr);
    }
    void setUseOnOOM(DeviceIndex device, MempoolId_t pool) { setUseOnOOM(device, pool, true); }

    // From 2.10.
    SegmentSizes<stock::CUDAAllocator>::type getExpandableSegmentSizes(DeviceIndex) { return {}; }
    void setNoSplit(DeviceIndex device, MempoolId_t pool) {
        set_pool(device, pool, PoolSetting::NeverSplit);
    }
    void setUserMetadata(const std::string& text) { metadata() = text; }
    std::string getUserMetadata() { return metadata(); }

    // From 2.11.
    stock::SnapshotInfo snapshot(MempoolId_t pool, bool with_history) {
        return take_snapshot(pool, with_history);
    }
    void recordHistory(bool is_on, stock::CreateContextFn gather, size_t most_events,
                       stock::RecordContext when, bool clears,
                       const std::vector<std::string>& skipped) {
        set_history(is_on, gather, most_events, when, clears, skipped);
    }
    void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, PoolAllocator own) {
        retain_pool(device, pool, std::move(own));
    }
    void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool may) {
        set_pool(device, pool, may ? PoolSetting::LastResort : PoolSetting::NoLastResort);
    }

    // From 2.12. No request is ever rejected ahead of running out of memory.
    void attachOomRejectionObserver(std::function<void(int64_t, size_t, size_t, size_t)>) {}
    std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* address) {
        return stack_of(address);
    }

    // From 2.13.
    c10::DataPtr allocateWithAddress(size_t size, void* address) {
        return allocate_at(size, address);
    }

    // From 2.14.
    bool supportsUserMetadata() { return true; }
    void annotateMemory(const void* address, const std::string& text) { annotate(address, text); }
};

// From 2.10.
inline void set_metadata(TraceEntry& entry, const std::string& text) {
    if_release_has(
        entry, [&](auto& it) -> decltype(void(it.user_metadata_)) { it.user_metadata_ = text; });
}

// From 2.14.
inline std::optional<TraceEntry::Action> annotation_action() {
    std::optional<TraceEntry::Action> action;
    const TraceEntry::Action any = TraceEntry::ALLOC;
    if_release_has(any, [&](auto& it) -> decltype(void(std::decay_t<decltype(it)>::ANNOTATE)) {
        action = std::decay_t<decltype(it)>::ANNOTATE;
    });
    return action;
}

// From 2.11. NCCL registers a pool's segments in this order on every rank.
inline void set_order(stock::SegmentInfo& segment, int32_t order) {
    if_release_has(segment, [&](auto& it) -> decltype(void(it.registration_counter)) {
        it.registration_counter = order;
    });
}

// From 2.13.
inline void set_reserved(DeviceStats& stats, MempoolId_t pool,
                         const c10::CachingAllocator::StatArray& reserved) {
    if_release_has(stats, [&](auto& it) -> decltype(void(it.reserved_bytes_by_private_pools)) {
        it.reserved_bytes_by_private_pools[pool] = reserved;
    });
}

// The handle that stock PyTorch makes for mapped pages, so that a process without halomem can open
// ours. No header declares it: a version, a kind, this record, and a file descriptor for each page.
inline std::string stock_handle(const Shared& shared) {
    std::vector<uint64_t> record = {uint64_t(getpid()), shared.page_size, shared.file_count};
#if HALOMEM_TORCH >= 213
    record.push_back(1);  // The pages are shared as file descriptors.
#endif
    std::string handle = "\1e";
    handle.append(reinterpret_cast<const char*>(record.data()), record.size() * sizeof(uint64_t));
    handle.append(reinterpret_cast<const char*>(shared.files), shared.file_count * sizeof(int32_t));
    return handle;
}

#endif

}  // namespace halomem
