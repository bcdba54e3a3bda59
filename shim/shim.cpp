// The shim: all of halomem that touches PyTorch's C++. It holds no policy, and meets the runtime
// through `table.h` alone. `python/halomem/_shim/compiler.py` builds it, once for each PyTorch.
//
// With HALOMEM_CUDA it replaces PyTorch's CUDA allocator, and without it the CPU's.

#include "accessors.h"
#include "registration.h"
#include "successors.h"

#ifdef HALOMEM_CUDA
#include "cuda_allocator.h"
#else
#include "cpu_allocator.h"
#endif

extern "C" __attribute__((visibility("default"))) const halomem::ShimCalls* halomem_connect(
    uint32_t version, const halomem::RuntimeCalls* runtime) {
    using namespace halomem;
    const auto install = []() noexcept {
        return without_exceptions([] {
            install_allocator();
            watch_operators();
            watch_accessors();
        });
    };
    static const ShimCalls calls = {
        install,       set_watching,   adopt_hooks,          current_stream,  current_phase,
        current_saver, node_number,    Hiding::is_on,        has_ended,       forget_work,
        storage_of,    view_storage,   claim_storage,        forget_storage,  repoint_storage,
        storage_users, set_barrier,    unclaim_storage,      retain_storage,  release_storage,
        copy_storage,  replay,         is_outdated<Call>,    forget_call,     new_storage,
        copy_rows,     run_on_rows,    is_outdated<RowCall>, forget_row_call, record,
        get_segment,   put_segment,    follow_saved,         replace_saved,   begin_asking,
        end_asking,    asked_input,    remember_tensor,      forget_tensor,   is_shared,
        has_own_state, backward_hooks, check_saved,          packs_result,    visit_saved,
        outline_view,  restore_view,   forget_outline,       is_same_view,
    };
    if (version != TABLE_VERSION) return nullptr;
    halomem::runtime = runtime;
    return &calls;
}
