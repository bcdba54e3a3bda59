// PyTorch's global settings on which an operator's bits may depend, as they were at some moment.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/ParallelGuard.h>
#include <c10/util/ScopeExit.h>
#include <pmmintrin.h>

#include <cfenv>

#include "schemas.h"

namespace halomem {

// While one lives, no replay on another thread changes a setting.
class InOperator {
public:
    ~InOperator() {
        if (has_entered_) runtime->leave_operator();
    }

private:
    // The threads of a parallel loop work for an operator that has been entered already.
    const bool has_entered_ =
        !is_forked && !c10::ParallelGuard::is_enabled() && runtime->enter_operator();
};

// PyTorch's OpenMP library and its MKL, which a build may lack.
extern "C" [[gnu::weak]] void GOMP_parallel(void (*work)(void*), void*, unsigned, unsigned);
extern "C" [[gnu::weak]] int omp_get_thread_num();
extern "C" [[gnu::weak]] void omp_set_num_threads(int count);
extern "C" [[gnu::weak]] int MKL_Get_Max_Threads();
extern "C" [[gnu::weak]] int MKL_Set_Num_Threads_Local(int count);
extern "C" [[gnu::weak]] int mkl_serv_get_dynamic();
extern "C" [[gnu::weak]] void MKL_Set_Dynamic(int may_use_fewer_threads);

// Calls `work(index)` on each thread that this one's parallel loops use, other than itself.
template <class Work>
void on_each_worker(Work work) {
    const auto call = [](void* it) {
        if (const int index = omp_get_thread_num()) (*static_cast<Work*>(it))(index);
    };
    if (&GOMP_parallel != nullptr && at::get_num_threads() > 1) GOMP_parallel(call, &work, 0, 0);
}

// The bits of the CPU's control register that choose the rounding, and flush denormals.
constexpr unsigned FLOAT_MODES = _MM_ROUND_MASK | _MM_FLUSH_ZERO_MASK | _MM_DENORMALS_ZERO_MASK;
inline unsigned float_mode() { return _mm_getcsr() & FLOAT_MODES; }
inline void set_float_mode(unsigned mode) { _mm_setcsr((_mm_getcsr() & ~FLOAT_MODES) | mode); }

class Settings {
public:
    explicit Settings(Shape shape) : shape_(shape) {
        each([&](auto value, auto) { values_.push_back(int64_t(value)); });
    }

    // Whether a setting that all threads share has changed since this snapshot was taken.
    bool is_outdated() const {
        Values now;
        each_shared([&](auto value, auto) { now.push_back(int64_t(value)); });
        return !std::equal(now.rbegin(), now.rend(), values_.rbegin());
    }

    // Runs `work` under these settings. If the script has changed one, its other threads wait.
    template <class Work>
    void run(Work work) const {
        const InOperator in_operator;
        if (Settings(shape_).values_ == values_) return work();
        // No exception may pass through the runtime.
        Status status = {Outcome::Done, nullptr};
        auto changing = [&] {
            status = without_exceptions([&] {
                const Settings now(shape_);
                const auto restore = c10::make_scope_exit([&] { now.apply(); });
                apply();
                work();
            });
        };
        using Changing = decltype(changing);
        check(runtime->alone([](void* it) { (*static_cast<Changing*>(it))(); }, &changing));
        check(status);
    }

private:
    using Values = c10::SmallVector<int64_t, 20>;

    void apply() const {
        const int64_t* wanted = values_.data();
        each([&](auto value, auto set) {
            if (*wanted != int64_t(value)) set(decltype(value)(*wanted));
            wanted++;
        });
    }

    // This thread's own settings come first, and then the shared ones.
    template <class Visit>
    void each(Visit visit) const {
        if constexpr (OUR_DEVICE == c10::kCPU) {
            each_number_of_threads(visit);
            each_worker(visit);
        }
        // These matter on a GPU too, since the host rounds a kernel's scalar arguments.
        visit(std::fegetround(), std::fesetround);
        visit(float_mode(), set_float_mode);
        each_shared(visit);
    }

    template <class Visit>
    void each_shared(Visit visit) const {
        at::Context& it = at::globalContext();
        if constexpr (OUR_DEVICE == c10::kCPU)
            visit(it.userEnabledMkldnn(), [&](bool value) { it.setUserEnabledMkldnn(value); });
        for_each_setting(visit);
        if (shape_ >= Shape::Product) for_each_product_setting(visit);
    }

    // Visits OpenMP's and MKL's thread counts separately. `at::set_num_threads` would change them
    // all at once, and also the count that new threads start with.
    template <class Visit>
    static void each_number_of_threads(Visit visit) {
        if (&omp_set_num_threads != nullptr) visit(at::get_num_threads(), omp_set_num_threads);
        if (&mkl_serv_get_dynamic != nullptr && &MKL_Set_Dynamic != nullptr)
            visit(mkl_serv_get_dynamic(), MKL_Set_Dynamic);
        if (&MKL_Set_Num_Threads_Local == nullptr || &MKL_Get_Max_Threads == nullptr) return;
        // A thread whose local count is zero follows MKL's global count. The local count can be
        // read only by setting it, which returns the old value.
        const int own = MKL_Set_Num_Threads_Local(0);
        MKL_Set_Num_Threads_Local(own);
        visit(own, MKL_Set_Num_Threads_Local);
        visit(MKL_Get_Max_Threads(), MKL_Set_Num_Threads_Local);
    }

    // An OpenMP worker keeps the float mode that its parent thread had when it started the worker.
    template <class Visit>
    static void each_worker(Visit visit) {
        c10::SmallVector<unsigned, 16> modes(at::get_num_threads());
        on_each_worker([&](size_t index) {
            if (index < modes.size()) modes[index] = float_mode();
        });
        for (int worker = 1; worker < int(modes.size()); worker++) {
            visit(modes[worker], [&](unsigned mode) {
                on_each_worker([&](int index) {
                    if (index == worker) set_float_mode(mode);
                });
            });
        }
    }

    Shape shape_;
    Values values_;
};

}  // namespace halomem
