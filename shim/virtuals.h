// Replacing one virtual function of one of PyTorch's objects, whose class can't be derived from.
#pragma once

#include <cstdint>
#include <cstring>

namespace halomem {

// Gives the object a copy of its table. `original` gets the function that was there. Both it and
// `replacement` take the object and then the function's own arguments.
template <class Object, class Member, class Function>
void replace_virtual(Object& object, Member member, Function* replacement, Function*& original) {
    // The table has the type's identity before its functions, and is shorter than this.
    constexpr size_t BEFORE = 2, FUNCTIONS = 48;
    // A pointer to a virtual function begins with one more than its offset in the table.
    uintptr_t offset = 0;
    std::memcpy(&offset, &member, sizeof(offset));
    void**& in_use = *reinterpret_cast<void***>(&object);
    void** const table = new void*[BEFORE + FUNCTIONS] + BEFORE;
    std::memcpy(table - BEFORE, in_use - BEFORE, (BEFORE + FUNCTIONS) * sizeof(void*));
    void*& entry = table[offset / sizeof(void*)];
    original = reinterpret_cast<Function*>(entry);
    entry = reinterpret_cast<void*>(replacement);
    in_use = table;
}

}  // namespace halomem
