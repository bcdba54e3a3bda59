//! Whether a C++ extension is running on this thread.
//!
//! An extension can read a tensor's address through `const_data_ptr()`, which nothing reports, and
//! then allocate before it launches its kernel. So no storage is switched beneath one.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::path::PathBuf;

use parking_lot::Mutex;

const DEEPEST_STACK: usize = 1024;
// Tags in a library's dynamic section.
const NEEDED: i64 = 1;
const STRINGS: i64 = 5;
const STRINGS_SIZE: i64 = 10;
// Parts of the names of PyTorch's functions that work on tensors, that get the tensor in a Python
// object, and that define operators.
const TENSORS: [&str; 2] = ["2at6Tensor", "TensorImpl"];
const UNWRAPPING: [&str; 2] = ["THPVariable", "type_casterIN2at6Tensor"];
const DEFINING: [&str; 2] = ["5torch7Library", "17RegisterOperators"];

struct Extensions {
    /// PyTorch's own folder, and our shim.
    trusted: Vec<PathBuf>,
    /// How many libraries had been loaded at the last look.
    loads: u64,
    code: Vec<Range<usize>>,
    has_plain: bool,
}

static EXTENSIONS: Mutex<Extensions> =
    Mutex::new(Extensions { trusted: Vec::new(), loads: 0, code: Vec::new(), has_plain: false });

/// Says that the library at this path, or any beneath it, does not count as an extension.
pub(crate) fn trust(path: PathBuf) {
    EXTENSIONS.lock().trusted.extend(path.canonicalize());
}

pub(super) fn are_loaded() -> bool {
    let extensions = &mut *EXTENSIONS.lock();
    extensions.look();
    !extensions.code.is_empty()
}

/// Whether any loaded extension may be handed tensors directly, bypassing PyTorch's dispatcher.
pub(super) fn are_any_plain() -> bool {
    let extensions = &mut *EXTENSIONS.lock();
    extensions.look();
    extensions.has_plain
}

/// Whether an extension's code is on this thread's stack. Unwinds only if one has been loaded.
pub(super) fn is_on_the_stack() -> bool {
    let extensions = &mut *EXTENSIONS.lock();
    extensions.look();
    if extensions.code.is_empty() {
        return false;
    }
    let mut frames = [std::ptr::null_mut(); DEEPEST_STACK];
    // SAFETY: the buffer holds as many frames as it is said to.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), DEEPEST_STACK as c_int) };
    let is_theirs =
        |frame: &*mut c_void| extensions.code.iter().any(|it| it.contains(&frame.addr()));
    frames[..count as usize].iter().any(is_theirs)
}

impl Extensions {
    fn look(&mut self) {
        let mut loads = 0;
        for_each_library(&mut |library| {
            loads = library.dlpi_adds;
            false
        });
        if std::mem::replace(&mut self.loads, loads) == loads {
            return;
        }
        self.code.clear();
        for_each_library(&mut |library| {
            if let Some(names) = names_if_linked_to_pytorch(library)
                && !self.trusts(library)
            {
                let names = String::from_utf8_lossy(names);
                let has = |parts: &[&str]| parts.iter().any(|it| names.contains(it));
                self.has_plain |= has(&UNWRAPPING) || (has(&TENSORS) && !has(&DEFINING));
                let loaded = segments(library).iter().filter(|it| it.p_type == libc::PT_LOAD);
                self.code.extend(loaded.map(|segment| {
                    let start = (library.dlpi_addr + segment.p_vaddr) as usize;
                    start..start + segment.p_memsz as usize
                }));
            }
            true
        });
    }

    fn trusts(&self, library: &libc::dl_phdr_info) -> bool {
        // SAFETY: the loader gives each library a name.
        let name = unsafe { CStr::from_ptr(library.dlpi_name) }.to_string_lossy();
        let path = std::fs::canonicalize(&*name);
        path.is_ok_and(|path| self.trusted.iter().any(|trusted| path.starts_with(trusted)))
    }
}

type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> bool;

/// Calls `visit` on each loaded library, until it returns false.
fn for_each_library(mut visit: Visit<'_>) {
    unsafe extern "C" fn call(it: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `visit` is the one below.
        (!unsafe { (*visit.cast::<Visit<'_>>())(&*it) }).into()
    }
    // SAFETY: the callback uses its argument as what it is.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
}

fn segments(library: &libc::dl_phdr_info) -> &[libc::Elf64_Phdr] {
    // SAFETY: it is the description's own array.
    unsafe { std::slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into()) }
}

/// The names that a library uses and defines, if it is linked to one of PyTorch's.
fn names_if_linked_to_pytorch(library: &libc::dl_phdr_info) -> Option<&[u8]> {
    let dynamic = segments(library).iter().find(|it| it.p_type == libc::PT_DYNAMIC)?;
    let first = (library.dlpi_addr + dynamic.p_vaddr) as *const [i64; 2];
    // SAFETY: the section is mapped, and is pairs of a tag and a value until a tag of zero.
    let entries = (0..).map(|index| unsafe { *first.add(index) }).take_while(|entry| entry[0] != 0);
    let values = |tag| entries.clone().filter(move |it| it[0] == tag).map(|it| it[1] as u64);
    let (strings, size) = (values(STRINGS).next()?, values(STRINGS_SIZE).next()?);
    // The loader adds the library's address to this one, unless the section is read-only.
    let strings = if strings < library.dlpi_addr { strings + library.dlpi_addr } else { strings };
    // SAFETY: the table of strings is mapped.
    let names = unsafe { std::slice::from_raw_parts(strings as *const u8, size as usize) };
    let mut needed = values(NEEDED).filter_map(|offset| names.get(offset as usize..));
    needed.any(|name| name.starts_with(b"libtorch") || name.starts_with(b"libc10")).then_some(names)
}
