// Lets backward copy references to our saved-tensor hooks without taking the GIL.
//
// Autograd copies a thread's stack of hooks before and after each node, and PyTorch takes the GIL
// for every reference that this makes or drops. That costs a twentieth of the host's time, and far
// more beside a busy Python thread. So a dropped reference is kept, and the next copy gets it.
#pragma once

#include <c10/core/SafePyObject.h>

#include <array>
#include <atomic>

#include "virtuals.h"

namespace halomem {

template <class Decref = decltype(&c10::impl::PyInterpreterVTable::decref)>
class HookReferences;

// Before PyTorch 2.10, `decref` has a further argument.
template <class Interpreter, class... More>
class HookReferences<void (Interpreter::*)(PyObject*, More...) const> {
public:
    // Starts to reuse references to the two hooks, which are then never freed. Call it only once.
    static void reuse(const c10::SafePyObject& pack, const c10::SafePyObject& unpack) {
        c10::impl::PyInterpreter& interpreter = pack.pyinterpreter();
        hooks_ = {pack.ptr(&interpreter), unpack.ptr(&interpreter)};
        void** const table = *reinterpret_cast<void** const*>(&*interpreter) - BEFORE_FUNCTIONS;
        replace_for_class(table, &Interpreter::incref, &incref, stock_incref_);
        replace_for_class(table, &Interpreter::decref, &decref, stock_decref_);
    }

private:
    static std::atomic<uint64_t>* spares_of(const PyObject* object) {
        return object == hooks_[0] ? &spares_[0] : object == hooks_[1] ? &spares_[1] : nullptr;
    }

    static void incref(const Interpreter* self, PyObject* object) {
        if (auto* const spares = spares_of(object)) {
            for (uint64_t count = *spares; count > 0;) {
                if (spares->compare_exchange_weak(count, count - 1)) return;
            }
        }
        stock_incref_(self, object);
    }

    static void decref(const Interpreter* self, PyObject* object, More... more) {
        auto* const spares = spares_of(object);
        spares != nullptr ? void(++*spares) : stock_decref_(self, object, more...);
    }

    static inline std::array<PyObject*, 2> hooks_;
    // For each hook, the references that Python counts and that nothing holds.
    static inline std::atomic<uint64_t> spares_[2];
    static inline void (*stock_incref_)(const Interpreter*, PyObject*);
    static inline void (*stock_decref_)(const Interpreter*, PyObject*, More...);
};

}  // namespace halomem
