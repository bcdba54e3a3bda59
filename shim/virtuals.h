// Replacing one virtual function of one of PyTorch's objects, or of a whole class.
#pragma once

#include <c10/util/Exception.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstring>

namespace halomem {

// The index of a virtual function in its class's vtable.
template <class Member>
size_t entry_of(Member member) {
    // A pointer to a virtual member function begins with its offset in the vtable, plus one.
    uintptr_t offset = 0;
    std::memcpy(&offset, &member, sizeof(offset));
    TORCH_CHECK(offset % 2 == 1, "a function that halomem replaces is not virtual in this PyTorch");
    return offset / sizeof(void*);
}

// A vtable has two entries before its functions: the offset to the top, and the type information.
constexpr size_t BEFORE_FUNCTIONS = 2;

// Gives the object its own copy of the vtable, with one function replaced. `original` gets the old
// function. Both take the object and then the function's own arguments.
template <class Object, class Member, class Function>
void replace_virtual(Object& object, Member member, Function* replacement, Function*& original) {
    // The index of a virtual function that a subclass adds gives the length of the vtable.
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

// As `replace_virtual`, for every object of the class with this vtable. Its page is left writable,
// since it may have been so before.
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
