// Taking turns at the default generators. `src/torch/generators.rs` says why.
#pragma once

#include <atomic>
#include <exception>

#include "calls.h"

namespace halomem {

// Whether a CUDA graph has been captured. Its replays advance a generator with no operator.
inline std::atomic<bool> has_captured = false;

// Runs `work`. If it `draws`, no other thread does so meanwhile, and if it also `needs_state`, no
// other thread reads or sets a state.
template <class Work>
void with_generators(bool draws, bool needs_state, Work work) {
    if (!draws) return work();
    // No exception may pass through the runtime.
    std::exception_ptr failure;
    auto guarded = [&] {
        try {
            work();
        } catch (...) {
            failure = std::current_exception();
        }
    };
    const auto call = [](void* it) { (*static_cast<decltype(guarded)*>(it))(); };
    check(runtime->with_generators(needs_state, call, &guarded));
    if (failure) std::rethrow_exception(failure);
}

}  // namespace halomem
