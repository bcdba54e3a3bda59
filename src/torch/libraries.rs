//! The libraries that this process has loaded, and the symbols that they use.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

// Tags in a library's dynamic section.
const NEEDED: i64 = 1;
const STRINGS: i64 = 5;
const SYMBOLS: i64 = 6;
const STRINGS_SIZE: i64 = 10;
/// Those of each table of relocations, and of its size.
const RELOCATIONS: [(i64, i64); 2] = [(7, 8), (23, 2)];
const PAGE: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct Library<'a>(&'a libc::dl_phdr_info);

/// A word in which a library keeps the address of another's function.
pub(super) struct Import {
    library: CString,
    symbol: CString,
    slot: usize,
    is_read_only: bool,
}

type Visit<'a> = &'a mut dyn FnMut(Library<'_>) -> bool;

/// Calls `visit` on each loaded library, until it returns false. It must not call the loader.
pub(super) fn for_each(mut visit: Visit<'_>) {
    unsafe extern "C" fn call(it: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `visit` is the one below.
        (!unsafe { (*visit.cast::<Visit<'_>>())(Library(&*it)) }).into()
    }
    // SAFETY: the callback uses its argument as what it is.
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

    /// The names that it uses and defines, each ending in a zero.
    pub fn names(self) -> &'a [u8] {
        // SAFETY: the tags are those of a table of bytes.
        unsafe { self.table((STRINGS, STRINGS_SIZE)) }
    }

    /// Whether it is linked to a library whose name begins with `prefix`.
    pub fn needs(self, prefix: &str) -> bool {
        let mut needed = self.values(NEEDED).filter_map(|offset| self.names().get(offset..));
        needed.any(|name| name.starts_with(prefix.as_bytes()))
    }

    /// Its imports of the symbols whose names have `part` in them.
    pub fn imports(self, part: &str) -> Vec<Import> {
        let Some(symbols) = self.address(SYMBOLS) else { return Vec::new() };
        let import = |relocation: &libc::Elf64_Rela| {
            let index = (relocation.r_info >> 32) as usize;
            // SAFETY: a relocation names one of its library's symbols.
            let symbol = unsafe { &*(symbols as *const libc::Elf64_Sym).add(index) };
            let name = self.names().get(symbol.st_name as usize..)?;
            let name = CStr::from_bytes_until_nul(name).ok()?;
            let slot = (self.0.dlpi_addr + relocation.r_offset) as usize;
            // The loader protects only the whole pages of this segment.
            let protects = |it: Range<usize>| (it.start..it.end / PAGE * PAGE).contains(&slot);
            name.to_str().ok()?.contains(part).then(|| Import {
                library: self.path().into(),
                symbol: name.into(),
                slot,
                is_read_only: self.segments(libc::PT_GNU_RELRO).any(protects),
            })
        };
        // SAFETY: the tags are those of tables of relocations.
        let tables = RELOCATIONS.into_iter().map(|tags| unsafe { self.table(tags) });
        tables.flatten().filter_map(import).collect()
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

    /// # Safety
    /// The tags are those of the address, and of the bytes, of an array of `T`.
    unsafe fn table<T>(self, (start, size): (i64, i64)) -> &'a [T] {
        let Some((start, size)) = self.address(start).zip(self.values(size).next()) else {
            return &[];
        };
        // SAFETY: as above, and it is mapped.
        unsafe { std::slice::from_raw_parts(start as *const T, size / size_of::<T>()) }
    }
}

impl Import {
    /// Has the library call `ours`, once the address of the function that it meant is in `original`.
    ///
    /// # Safety
    /// The two functions have the same type.
    pub unsafe fn redirect(&self, ours: usize, original: &AtomicUsize) -> std::io::Result<()> {
        let protect = |rights| {
            // SAFETY: the page is the library's, and ends up as it was.
            let fails = self.is_read_only
                && unsafe { libc::mprotect((self.slot / PAGE * PAGE) as _, PAGE, rights) } != 0;
            if fails { Err(std::io::Error::last_os_error()) } else { Ok(()) }
        };
        // SAFETY: both names are strings. The handle is kept, so the slot stays mapped.
        let meant = unsafe {
            let library = libc::dlopen(self.library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if library.is_null() { library } else { libc::dlsym(library, self.symbol.as_ptr()) }
        };
        if meant.is_null() {
            return Err(std::io::ErrorKind::NotFound.into());
        }
        original.store(meant.addr(), Ordering::Release);
        protect(libc::PROT_READ | libc::PROT_WRITE)?;
        // SAFETY: the slot is an aligned word, which others only read.
        unsafe { AtomicUsize::from_ptr(self.slot as _) }.store(ours, Ordering::Release);
        protect(libc::PROT_READ)
    }
}
