// Asking whether a collective has ended.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

namespace halomem {

// A `c10d::Work`. Only its virtual functions are called, so the shim also loads in a PyTorch that
// was built without collectives.
using Work = c10::intrusive_ptr<torch::CustomClassHolder>;

// The work among a collective's results, or null. The caller owns it.
inline Work* work_among(c10::ArrayRef<c10::IValue> results) {
    if (results.empty() || !results.back().isObject()) return nullptr;
    Work work = results.back().toObjectRef().getSlot(0).toCapsule();
    return work ? new Work(std::move(work)) : nullptr;
}

inline bool has_ended(void* work) noexcept {
    try {
        return static_cast<c10d::Work*>(static_cast<Work*>(work)->get())->isCompleted();
    } catch (...) {
        return false;
    }
}

inline void forget_work(void* work) noexcept { delete static_cast<Work*>(work); }

}  // namespace halomem
