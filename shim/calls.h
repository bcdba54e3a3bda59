// Turning the runtime's failures into PyTorch's exceptions, and back.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/util/Exception.h>

#include <string>

#include "table.h"

namespace halomem {

inline const RuntimeCalls* runtime;

// A forked child leaves the runtime alone.
inline bool is_forked = false;

// The deleter of every block. Its context is the block's address, until the storage is claimed.
void free_block(void* context);

#ifdef HALOMEM_CUDA
constexpr c10::DeviceType OUR_DEVICE = c10::DeviceType::CUDA;
#else
constexpr c10::DeviceType OUR_DEVICE = c10::DeviceType::CPU;
#endif

// The runtime gives an odd context to each storage that it claims.
inline bool is_claimed(uint64_t context) { return context % 2 == 1; }

inline uint64_t number(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }
inline void* pointer(uint64_t number) { return reinterpret_cast<void*>(number); }

inline void check(Status status) {
    if (status.outcome == Outcome::Done) return;
    const c10::SourceLocation where{"allocator", "halomem", 0};
    if (status.outcome == Outcome::Failed) throw c10::Error(where, status.message);
    throw c10::OutOfMemoryError(where, status.message);
}

// Runs `work` and turns any exception into a `Status`, for a function that the runtime calls.
template <class Work>
Status without_exceptions(Work work) noexcept {
    static thread_local std::string message;
    try {
        work();
        return {Outcome::Done, nullptr};
    } catch (const c10::OutOfMemoryError& error) {
        message = error.what_without_backtrace();
        return {Outcome::OutOfMemory, message.c_str()};
    } catch (const c10::Error& error) {
        message = error.what_without_backtrace();
    } catch (const std::exception& error) {
        message = error.what();
    } catch (...) {
        message = "an unknown exception";
    }
    return {Outcome::Failed, message.c_str()};
}

// While a `Silence` exists, PyTorch's warnings on this thread are dropped.
class Silence final : c10::WarningHandler {
    void process(const c10::Warning&) override {}
    const c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace halomem
