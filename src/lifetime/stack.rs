//! The calling thread's native stack.

use std::ffi::{CStr, c_int, c_void};

/// The most frames unwound. Each costs time, and the innermost ones say the most.
const DEEPEST: usize = 40;

/// The position of the stack pointer. It tells most callers apart at no cost, but only within one run.
#[inline(always)]
pub(crate) fn height() -> usize {
    let local = 0u8;
    std::hint::black_box(&raw const local) as usize
}

/// The return addresses, innermost first.
pub(crate) fn return_addresses() -> impl Iterator<Item = usize> {
    let mut frames = [std::ptr::null_mut(); DEEPEST];
    // SAFETY: the buffer holds as many frames as it is said to.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), DEEPEST as c_int) };
    frames.into_iter().take(count as usize).map(|frame| frame as usize)
}

/// The file that holds this code, without its folder, and the address within that file. Both are
/// the same in every run. `None` for code that was generated at run time.
pub(crate) fn locate(address: usize) -> Option<(String, usize)> {
    type Search = (usize, Option<(String, usize)>);
    unsafe extern "C" fn look(
        file: *mut libc::dl_phdr_info,
        _: usize,
        search: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and `search` is the one below.
        let (file, (address, found)) = unsafe { (&*file, &mut *search.cast::<Search>()) };
        // SAFETY: these are the description's own array and string.
        let (segments, path) = unsafe {
            let segments = std::slice::from_raw_parts(file.dlpi_phdr, file.dlpi_phnum.into());
            (segments, CStr::from_ptr(file.dlpi_name))
        };
        let offset = (*address as u64).wrapping_sub(file.dlpi_addr);
        let holds = |it: &libc::Elf64_Phdr| {
            it.p_type == libc::PT_LOAD && offset.wrapping_sub(it.p_vaddr) < it.p_memsz
        };
        if segments.iter().any(holds) {
            *found = Some((path.to_string_lossy().into(), offset as usize));
        }
        found.is_some().into()
    }
    let mut search: Search = (address, None);
    // SAFETY: the callback casts its argument back to `Search`, which is its real type.
    unsafe { libc::dl_iterate_phdr(Some(look), (&raw mut search).cast()) };
    let (path, offset) = search.1?;
    // The loader gives the main program an empty name.
    let path = if path.is_empty() { std::env::current_exe().ok()? } else { path.into() };
    Some((path.file_name()?.to_string_lossy().into(), offset))
}
