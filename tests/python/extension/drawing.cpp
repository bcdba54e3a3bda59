// An extension that draws from the CPU's default generator, with neither an operator nor the GIL.

#include <ATen/CPUGeneratorImpl.h>

#include <mutex>

extern "C" uint32_t draw() {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const std::lock_guard held(generator.mutex());
    return generator.get<at::CPUGeneratorImpl>()->random();
}
