//! Pinned host memory that the GPU reaches at the CPU's addresses.
//!
//! We map huge pages and register them with CUDA, which is about eight times faster than `cudaHostAlloc`.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::driver::Context;
use super::library::{answer, cu, had_memory};
use crate::backend::mapping::{self, GAP, HUGE_PAGE, pointer};
use crate::units::Span;
use crate::{Addr, Bytes, Error, Result};

/// The environment variable that makes the driver allocate pinned memory, as it has to on WSL2.
const FORCE_DRIVER_MEMORY: &str = "HALOMEM_DRIVER_PINNING";

/// A range that is pinned until this is dropped or [released](Self::release).
pub(super) struct Pinned {
    context: Arc<Context>,
    pub span: Span,
    /// Whether the driver allocated it. Otherwise it is a mapping of ours that is registered.
    is_drivers: bool,
}

impl Pinned {
    /// Pins `len` bytes. `None` if there is not enough memory.
    pub fn new(context: &Arc<Context>, len: Bytes) -> Result<Option<Self>> {
        let _entered = context.enter()?;
        // Registering is several times faster, but on WSL2 the GPU would see other addresses.
        let same_address = Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
        let is_drivers = context.device.attribute(same_address)? == 0
            || std::env::var_os(FORCE_DRIVER_MEMORY).is_some_and(|value| value == "1");
        let start = if is_drivers { allocate(len)? } else { register(context, len)? };
        let pinned =
            |start| Self { context: context.clone(), span: Span::new(start, len), is_drivers };
        Ok(start.map(pinned))
    }

    /// Gives the memory back. The work on it must have finished. After a failure it is still pinned.
    pub fn release(&mut self) -> Result<()> {
        if self.span.len == Bytes::ZERO {
            return Ok(());
        }
        let (_entered, start) = (self.context.enter()?, pointer(self.span.start));
        // SAFETY: the range came from the matching call, and is released once.
        unsafe {
            if self.is_drivers {
                cu!(cuMemFreeHost(start))?;
            } else {
                cu!(cuMemHostUnregister(start))?;
                _ = mapping::unmap(self.span);
            }
        }
        self.span.len = Bytes::ZERO;
        Ok(())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        _ = self.release();
    }
}

fn allocate(len: Bytes) -> Result<Option<Addr>> {
    let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
    let mut start = std::ptr::null_mut();
    // SAFETY: the pointer is to a local. The gap keeps two ranges from being adjacent.
    let answer = unsafe { answer!(cuMemHostAlloc(&mut start, (len + GAP).usize(), flags)) };
    Ok(had_memory("cuMemHostAlloc", answer)?.then_some(Addr(start as u64)))
}

fn register(context: &Context, len: Bytes) -> Result<Option<Addr>> {
    let Some(start) = mapping::map(len, HUGE_PAGE)? else { return Ok(None) };
    let span = Span::new(start, len);
    if let Some(node) = context.device.numa_node {
        mapping::prefer_node(span, node);
    }
    // A fork would otherwise copy every pinned page, at once.
    mapping::advise(span, libc::MADV_DONTFORK);
    mapping::populate(span);
    let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
    // SAFETY: the range is mapped, and stays so until it is released.
    let answer = unsafe { answer!(cuMemHostRegister_v2(pointer(start), len.usize(), flags)) };
    let registered = had_memory("cuMemHostRegister", answer);
    if !matches!(registered, Ok(true)) {
        mapping::unmap(span)?;
    }
    Ok(registered?.then_some(start))
}

/// Zeroed words through which the host and running kernels talk.
pub(super) struct PinnedWords {
    pinned: Pinned,
    count: usize,
}

impl PinnedWords {
    pub fn new(context: &Arc<Context>, count: usize) -> Result<Self> {
        let len = Bytes((count * size_of::<AtomicU64>()) as u64).round_up(Bytes::kib(64));
        let pinned = Pinned::new(context, len)?;
        let pinned = pinned.ok_or_else(|| Error::backend("pinning memory", "there is none"))?;
        // SAFETY: the range is ours alone so far. The driver does not clear what it allocates.
        unsafe { pointer(pinned.span.start).write_bytes(0, len.usize()) };
        Ok(Self { pinned, count })
    }
}

impl Deref for PinnedWords {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the words were zeroed, and stay mapped until this is dropped.
        unsafe { std::slice::from_raw_parts(pointer(self.pinned.span.start).cast(), self.count) }
    }
}
