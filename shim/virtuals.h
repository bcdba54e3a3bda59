// Replacing one virtual function of one of PyTorch's objects, or of a whole class.
#pragma once

#include <c10/util/Exception.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstring>

namespace halomem {

// Which entry of its class's table a virtual function has.
template <class Member>
size_t entry_of(Member member) {
    // A pointer to one begins with one more than its offset in the table.
    uintptr_t offset = 0;
    std::memcpy(&offset, &member, sizeof(offset));
    TORCH_CHECK(offset % 2 == 1, "a function that halomem replaces is not virtual in this PyTorch");
    return offset / sizeof(void*);
}

// The type's identity comes before the functions.
constexpr size_t BEFORE_FUNCTIONS = 2;

// Gives the object a table of its own. `original` gets the function that was there. Both it and
// `replacement` take the object and then the function's own arguments.
template <class Object, class Member, class Function>
void replace_virtual(Object& object, Member member, Function* replacement, Function*& original) {
    // The compiler lays the table out from PyTorch's header, and this function follows its last.
    struct Longer : Object {
        virtual void next() = 0;
    };
    const size_t before = BEFORE_FUNCTIONS, length = before + entry_of(&Longer::next);
    void**& in_use = *reinterpret_cast<void***>(&object);
    void** const table = new void*[length] + before;
    std::memcpy(table - before, in_use - before, length * sizeof(void*));
    void*& entry = table[entry_of(member)];
    original = reinterpret_cast<Function*>(entry);
    entry = reinterpret_cast<void*>(replacement);
    in_use = table;
}

// Likewise for every object of the class with this table. Its page stays writable, since it may
// have been so before.
template <class Member, class Function>
void replace_for_class(void** table, Member member, Function* replacement, Function*& original) {
    constexpr uintptr_t PAGE = 4096;
    void** const entry = table + BEFORE_FUNCTIONS + entry_of(member);
    void* const page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(entry) / PAGE * PAGE);
    TORCH_CHECK(mprotect(page, PAGE, PROT_READ | PROT_WRITE) == 0, "a class can't be watched");
    original = reinterpret_cast<Function*>(*entry);
    __atomic_store_n(entry, reinterpret_cast<void*>(replacement), __ATOMIC_RELEASE);
}

}  // namespace halomem
