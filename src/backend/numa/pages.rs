//! The system calls that move and find pages. None of them changes a byte.

use std::io;

use crate::Addr;
use crate::backend::mapping::{checked, pointer};

const MPOL_MF_MOVE: i32 = 2;

/// The node of each page, or `None` where it has no memory yet.
pub(super) fn locate(pages: &[Addr]) -> io::Result<Vec<Option<u32>>> {
    Ok(move_pages(pages, None)?.into_iter().map(|status| status.try_into().ok()).collect())
}

/// Tries to move pages, and says whether the node ran out of memory. Only [`locate`] tells which have
/// moved: the kernel may report a moved huge page as busy, and writes no statuses after a failure.
pub(super) fn send(pages: &[Addr], node: u32) -> bool {
    match move_pages(pages, Some(&vec![node as i32; pages.len()])) {
        Ok(statuses) => statuses.contains(&-libc::ENOMEM),
        Err(error) => error.raw_os_error() == Some(libc::ENOMEM),
    }
}

fn move_pages(pages: &[Addr], nodes: Option<&[i32]>) -> io::Result<Vec<i32>> {
    let pages: Vec<_> = pages.iter().map(|&page| pointer(page)).collect();
    let mut statuses = vec![-libc::EAGAIN; pages.len()];
    let (nodes, out) = (nodes.map_or(std::ptr::null(), <[i32]>::as_ptr), statuses.as_mut_ptr());
    // SAFETY: the three arrays are as long as announced, and the kernel checks each address.
    checked(unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            0,
            pages.len(),
            pages.as_ptr(),
            nodes,
            out,
            MPOL_MF_MOVE,
        )
    })?;
    Ok(statuses)
}
