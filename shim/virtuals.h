// Replacing one virtual function of one of PyTorch's objects, whose class can't be derived from.
#pragma once

#include <cstdint>
#include <cstring>

namespace halomem {

// Which entry of its class's table a virtual function has.
template <class Member>
size_t entry_of(Member member) {
    // A pointer to one begins with one more than its offset in the table.
    uintptr_t offset = 0;
    std::memcpy(&offset, &member, sizeof(offset));
    return offset / sizeof(void*);
}

// Gives the object a table of its own. `original` gets the function that was there. Both it and
// `replacement` take the object and then the function's own arguments.
template <class Object, class Member, class Function>
void replace_virtual(Object& object, Member member, Function* replacement, Function*& original) {
    // The compiler lays the table out from PyTorch's header, and this function follows its last.
    struct Longer : Object {
        virtual void next() = 0;
    };
    // The type's identity comes before the functions.
    const size_t before = 2, length = before + entry_of(&Longer::next);
    void**& in_use = *reinterpret_cast<void***>(&object);
    void** const table = new void*[length] + before;
    std::memcpy(table - before, in_use - before, length * sizeof(void*));
    void*& entry = table[entry_of(member)];
    original = reinterpret_cast<Function*>(entry);
    entry = reinterpret_cast<void*>(replacement);
    in_use = table;
}

}  // namespace halomem
