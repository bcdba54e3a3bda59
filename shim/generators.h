// Gives one thread at a time the default random generators. `src/torch/generators.rs` says why.
#pragma once

#include <c10/util/ScopeExit.h>

#include <atomic>

#include "calls.h"

namespace halomem {

// Whether a CUDA graph has been captured. Its replays advance a generator with no operator.
inline std::atomic<bool> has_captured = false;

// Runs `work`. If `draws`, no other thread draws random numbers meanwhile. If `needs_state` is set
// too, no other thread reads or sets a generator's state either.
template <class Work>
void with_generators(bool draws, bool needs_state, Work work) {
    if (!draws) return work();
    void* guard = nullptr;
    check(runtime->lock_generators(needs_state, &guard));
    const auto end = c10::make_scope_exit([&] { runtime->unlock_generators(guard); });
    work();
}

}  // namespace halomem
