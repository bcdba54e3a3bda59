//! Anonymous memory from the kernel.

use std::ffi::c_void;
use std::io;

use parking_lot::Mutex;

use super::threads;
use crate::units::Span;
use crate::{Addr, Bytes, Error, Result};

/// The base page size. `platform` refuses a kernel with another.
pub(super) const SMALL_PAGE: Bytes = Bytes::kib(4);
pub(super) const HUGE_PAGE: Bytes = Bytes::mib(2);
/// Left mapped after each range so that no two are adjacent. A multiple of any base page size.
pub(super) const GAP: Bytes = Bytes::kib(64);

pub(super) fn pointer(addr: Addr) -> *mut c_void {
    addr.0 as *mut c_void
}

/// # Safety
/// The range is mapped, and nothing else uses it for as long as the result lives.
pub(super) unsafe fn bytes<'a>(span: Span) -> &'a mut [u8] {
    // SAFETY: as the caller promises.
    unsafe { std::slice::from_raw_parts_mut(pointer(span.start).cast(), span.len.usize()) }
}

/// Maps private memory, aligned to `align`, in huge pages where possible. `None` if there is none.
pub(super) fn map(len: Bytes, align: Bytes) -> Result<Option<Addr>> {
    map_near(Addr(0), len, align)
}

/// As [`map`], from `hint` on if those addresses are free.
pub(super) fn map_near(hint: Addr, len: Bytes, align: Bytes) -> Result<Option<Addr>> {
    let align = align.max(GAP);
    let padded = len + GAP + align;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: without `MAP_FIXED`, nothing is replaced.
    let raw = unsafe { libc::mmap(pointer(hint), padded.usize(), access, flags, -1, 0) };
    if raw == libc::MAP_FAILED {
        let error = io::Error::last_os_error();
        let exhausted = error.kind() == io::ErrorKind::OutOfMemory;
        return if exhausted { Ok(None) } else { Err(Error::backend("mmap", error)) };
    }
    let whole = Span::new(Addr(raw as u64), padded);
    let start = whole.whole_pages(align).start;
    let head = whole.prefix(start - whole.start);
    for unused in [head, whole.skip(head.len + len + GAP)] {
        munmap(unused)?;
    }
    advise(Span::new(start, len), libc::MADV_HUGEPAGE);
    Ok(Some(start))
}

/// Unmaps what [`map`] returned.
pub(super) fn unmap(span: Span) -> Result<()> {
    munmap(Span::new(span.start, span.len + GAP))
}

fn munmap(span: Span) -> Result<()> {
    // SAFETY: callers pass ranges from `map` that nothing uses any more.
    if span.len > Bytes::ZERO && unsafe { libc::munmap(pointer(span.start), span.len.usize()) } != 0
    {
        return Err(Error::backend("munmap", io::Error::last_os_error()));
    }
    Ok(())
}

/// Gives advice on a range from [`map`]. The kernel may decline it.
pub(super) fn advise(span: Span, advice: i32) {
    // SAFETY: the range is ours, and callers discard only content that doesn't matter.
    unsafe { libc::madvise(pointer(span.start), span.len.usize(), advice) };
}

/// Has the range's future pages put on the nearest of `nodes` that has room, or else anywhere.
/// Binding them would have the kernel kill the job when those nodes are full.
pub(super) fn prefer(span: Span, nodes: &[u32]) -> io::Result<()> {
    const MPOL_PREFERRED_MANY: i32 = 5;
    let mbind = |mode: i32, nodes: &[u32]| {
        let mut mask = vec![0u64; nodes.iter().max().map_or(0, |&node| node as usize / 64) + 1];
        nodes.iter().for_each(|&node| mask[node as usize / 64] |= 1 << (node % 64));
        // The kernel reads one bit fewer than it is told.
        let (start, len, bits) = (pointer(span.start), span.len.usize(), mask.len() * 64 + 1);
        // SAFETY: the mask holds the bits announced.
        checked(unsafe { libc::syscall(libc::SYS_mbind, start, len, mode, mask.as_ptr(), bits, 0) })
    };
    match nodes {
        [] | [_] => mbind(libc::MPOL_PREFERRED, nodes),
        // Kernels before 5.15 can prefer only one node.
        [first, ..] => {
            mbind(MPOL_PREFERRED_MANY, nodes).or_else(|_| mbind(libc::MPOL_PREFERRED, &[*first]))
        }
    }
}

/// Turns a system call's negative result into the error in `errno`.
pub(super) fn checked(result: i64) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Asks for an untouched range to be placed on a NUMA node. A refusal costs only speed.
pub(super) fn prefer_node(span: Span, node: u32) {
    _ = prefer(span, &[node]);
}

/// Writes a zero to each page of a range whose content doesn't matter.
pub(super) fn touch(span: Span) {
    for page in span.pages(SMALL_PAGE) {
        // SAFETY: the range is mapped, writable and not in use.
        unsafe { pointer(page).cast::<u8>().write_volatile(0) };
    }
}

/// Faults a fresh range in on several threads, which is most of the cost of pinning it.
pub(super) fn populate(span: Span) {
    let pages = Mutex::new(span.pages(HUGE_PAGE));
    threads::in_parallel(span.len.0.div_ceil(HUGE_PAGE.0) as usize, |_| {
        for start in std::iter::from_fn(|| pages.lock().next()) {
            touch(Span::new(start, span.end() - start).prefix(HUGE_PAGE));
        }
    });
}
