// PyTorch's global settings on which an operator's bits may depend, as they were at some moment.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <xmmintrin.h>

#include <exception>

#include "schemas.h"

namespace halomem {

class Settings {
public:
    explicit Settings(Shape shape) : shape_(shape) {
        each([&](auto value, auto) { values_.push_back(int64_t(value)); });
    }

    // Runs `work` under these settings. If the script has changed one, its other threads wait.
    template <class Work>
    void run(Work work) const {
        if (Settings(shape_).values_ == values_) return work();
        std::exception_ptr failure;
        auto changing = [&] {
            const Settings now(shape_);
            try {
                const auto restore = c10::make_scope_exit([&] { now.apply(); });
                apply();
                work();
            } catch (...) {
                failure = std::current_exception();
            }
        };
        using Changing = decltype(changing);
        check(runtime->alone([](void* it) { (*static_cast<Changing*>(it))(); }, &changing));
        if (failure) std::rethrow_exception(failure);
    }

private:
    void apply() const {
        const int64_t* wanted = values_.data();
        each([&](auto value, auto set) {
            if (*wanted != int64_t(value)) set(decltype(value)(*wanted));
            wanted++;
        });
    }

    template <class Visit>
    void each(Visit visit) const {
        at::Context& it = at::globalContext();
        if constexpr (OUR_DEVICE == c10::kCPU) {
            visit(at::get_num_threads(), at::set_num_threads);
            visit(it.userEnabledMkldnn(), [&](bool value) { it.setUserEnabledMkldnn(value); });
        }
        // This matters on a GPU too, since the host rounds a kernel's scalar arguments.
        visit(_MM_GET_FLUSH_ZERO_MODE() != 0, [&](bool value) { it.setFlushDenormal(value); });
        for_each_setting(visit);
        if (shape_ >= Shape::Product) for_each_product_setting(visit);
    }

    Shape shape_;
    c10::SmallVector<int64_t, 20> values_;
};

}  // namespace halomem
