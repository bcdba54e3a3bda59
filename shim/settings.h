// PyTorch's global settings on which an operator's bits may depend, as they were at some moment.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/ParallelGuard.h>
#include <c10/util/ScopeExit.h>
#include <xmmintrin.h>

#include <thread>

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

// PyTorch's OpenMP library, which a build may lack.
extern "C" [[gnu::weak]] void GOMP_parallel(void (*work)(void*), void*, unsigned, unsigned);
extern "C" [[gnu::weak]] int omp_get_thread_num();

// Calls `work(index)` on each thread that this one's parallel loops use, other than itself.
template <class Work>
void on_each_worker(Work work) {
    const auto call = [](void* it) {
        if (const int index = omp_get_thread_num()) (*static_cast<Work*>(it))(index);
    };
    if (&GOMP_parallel != nullptr && at::get_num_threads() > 1) GOMP_parallel(call, &work, 0, 0);
}

// `at::set_num_threads` alone would also change the number that new threads start with.
inline void set_own_num_threads(int count) {
    int of_new_threads = 0;
    std::thread([&] { of_new_threads = at::get_num_threads(); }).join();
    at::set_num_threads(count);
    std::thread([&] { at::set_num_threads(of_new_threads); }).join();
}

class Settings {
public:
    explicit Settings(Shape shape) : shape_(shape) {
        each([&](auto value, auto) { values_.push_back(int64_t(value)); });
    }

    // Whether one of the settings that all threads share has changed since.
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
        at::Context& it = at::globalContext();
        if constexpr (OUR_DEVICE == c10::kCPU) {
            visit(at::get_num_threads(), set_own_num_threads);
            each_worker(visit);
        }
        // This matters on a GPU too, since the host rounds a kernel's scalar arguments.
        visit(_MM_GET_FLUSH_ZERO_MODE() != 0, [&](bool value) { it.setFlushDenormal(value); });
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

    // A worker flushes denormals if the thread that started it did so at the time.
    template <class Visit>
    static void each_worker(Visit visit) {
        c10::SmallVector<unsigned, 16> modes(at::get_num_threads());
        on_each_worker([&](size_t index) {
            if (index < modes.size()) modes[index] = _MM_GET_FLUSH_ZERO_MODE();
        });
        for (int worker = 1; worker < int(modes.size()); worker++) {
            visit(modes[worker] != 0, [&](bool value) {
                on_each_worker([&](int index) {
                    if (index == worker) at::globalContext().setFlushDenormal(value);
                });
            });
        }
    }

    Shape shape_;
    Values values_;
};

}  // namespace halomem
