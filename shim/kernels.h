// The kernels that an operator has, and whether a library has put its own in the place of
// PyTorch's.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>

#include "releases.h"

namespace halomem {

constexpr c10::DispatchKey OUR_KEY =
    OUR_DEVICE == c10::kCUDA ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;

struct Definition {
    friend auto member_of(Definition);
};
template struct Reach<Definition, &c10::OperatorHandle::operatorDef_>;

struct Boxed {
    friend auto member_of(Boxed);
};
template struct Reach<Boxed, &c10::KernelFunction::boxed_kernel_func_>;

struct Code {
    friend auto member_of(Code);
};
template struct Reach<Code, &c10::BoxedKernel::boxed_kernel_func_>;

// The kernel that was registered for this key.
inline const c10::KernelFunction& kernel_of(const c10::OperatorHandle& op, c10::DispatchKey key) {
    return (op.*member_of(Definition{}))->op.kernelForDispatchKey(key);
}

// The kernel that a call with these keys gets now.
inline const c10::KernelFunction& kernel_for(const c10::OperatorHandle& op,
                                             c10::DispatchKeySet keys) {
    return (op.*member_of(Definition{}))->op.lookup(keys);
}

// Tells whether one of PyTorch's operators runs another library's code, of which nothing is known.
class Replacement {
public:
    // How many calls this thread has made of such code.
    static inline thread_local uint64_t calls = 0;

    bool is_active(const c10::OperatorHandle& op, c10::DispatchKeySet keys) {
        if (is_forked || keys.highestPriorityTypeId() != OUR_KEY) return false;
        const c10::KernelFunction& kernel = kernel_for(op, keys);
        const auto code = reinterpret_cast<uint64_t>(kernel.*member_of(Boxed{}).*member_of(Code{}));
        if (code == stock_.load(std::memory_order_relaxed)) return false;
        // A kernel in Python, or one of the stable ABI, has no unboxed form.
        const bool is_stock = (kernel.isValidUnboxed() || kernel.isValidSymUnboxed()) &&
                              runtime->find_taker(code, true) == Taker::PyTorch;
        if (is_stock) stock_.store(code, std::memory_order_relaxed);
        calls += !is_stock;
        return !is_stock;
    }

private:
    std::atomic<uint64_t> stock_ = 0;
};

}  // namespace halomem
