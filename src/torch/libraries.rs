//! The libraries that this process has loaded, and the symbols that they use.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;

// Tags in a library's dynamic section.
const NEEDED: i64 = 1;
const STRINGS: i64 = 5;
const STRINGS_SIZE: i64 = 10;

#[derive(Clone, Copy)]
pub(super) struct Library<'a>(&'a libc::dl_phdr_info);

type Visit<'a> = &'a mut dyn FnMut(Library<'_>) -> bool;

/// Calls `visit` on each loaded library, until it returns false. It must not call the loader.
pub(super) fn for_each(mut visit: Visit<'_>) {
    unsafe extern "C" fn call(it: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `visit` is the one below.
        (!unsafe { (*visit.cast::<Visit<'_>>())(Library(&*it)) }).into()
    }
    // SAFETY: the callback casts its argument back to `Visit`, which is its real type.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
}

/// How many libraries have ever been loaded.
pub(super) fn loads() -> u64 {
    let mut loads = 0;
    for_each(&mut |library| {
        loads = library.0.dlpi_adds;
        false
    });
    loads
}

impl<'a> Library<'a> {
    pub fn path(self) -> &'a CStr {
        // SAFETY: the loader gives each library a name.
        unsafe { CStr::from_ptr(self.0.dlpi_name) }
    }

    /// The addresses of its segments of one kind.
    pub fn segments(self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        // SAFETY: it is the description's own array.
        let all = unsafe { std::slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        all.iter().filter(move |it| it.p_type == kind).map(move |it| {
            let start = (self.0.dlpi_addr + it.p_vaddr) as usize;
            start..start + it.p_memsz as usize
        })
    }

    /// The library's string table: the names that it uses and defines, each ending in a zero byte.
    pub fn names(self) -> &'a [u8] {
        let Some((start, size)) = self.address(STRINGS).zip(self.values(STRINGS_SIZE).next())
        else {
            return &[];
        };
        // SAFETY: the tags give a table of bytes, which is mapped.
        unsafe { std::slice::from_raw_parts(start as *const u8, size) }
    }

    /// Whether it is linked to a library whose name begins with `prefix`.
    pub fn needs(self, prefix: &str) -> bool {
        let mut needed = self.values(NEEDED).filter_map(|offset| self.names().get(offset..));
        needed.any(|name| name.starts_with(prefix.as_bytes()))
    }

    fn values(self, tag: i64) -> impl Iterator<Item = usize> {
        let entries = self.segments(libc::PT_DYNAMIC).flat_map(|section| {
            // SAFETY: the section is mapped, and is pairs of a tag and a value.
            unsafe {
                std::slice::from_raw_parts(section.start as *const [i64; 2], section.len() / 16)
            }
        });
        entries.take_while(|it| it[0] != 0).filter(move |it| it[0] == tag).map(|it| it[1] as usize)
    }

    fn address(self, tag: i64) -> Option<usize> {
        let (address, base) = (self.values(tag).next()?, self.0.dlpi_addr as usize);
        // The loader has added the library's address already, unless the section is read-only.
        Some(if address < base { address + base } else { address })
    }
}
