// An extension that changes a global setting, where no wrapper in Python can hear of it.

#include <ATen/Context.h>

extern "C" void set_determinism(bool is_on) {
    at::globalContext().setDeterministicAlgorithms(is_on, false);
}
