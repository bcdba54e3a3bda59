// An extension that sleeps in the middle of a call, and reads a global setting whenever it wakes.

#include <ATen/Context.h>

#include <atomic>
#include <thread>

static std::atomic<bool> is_over;

extern "C" bool ever_sees_determinism() {
    bool has_seen = false;
    while (!is_over.exchange(false)) {
        has_seen |= at::globalContext().deterministicAlgorithms();
        std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    return has_seen;
}

extern "C" void stop() { is_over = true; }
