//! The functions that PyTorch calls to allocate and free.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

use super::bound;
use super::process::{self, Device};
use super::torch_abi::{self, DataPtr, Failure};
use crate::error::tell;
use crate::{Addr, Bytes, Error, Result, Stream, Tier};

thread_local! {
    static DISOWNING: Cell<bool> = const { Cell::new(false) };
}

/// Makes PyTorch's allocator forget a block that stays allocated.
pub(super) fn disown(pointer: DataPtr) {
    DISOWNING.set(true);
    // SAFETY: the pointer is a live storage's, whose deleter the caller replaces. It ends in `free`.
    unsafe { (pointer.deleter)(pointer.context) };
    DISOWNING.set(false);
}

/// Null for no bytes. PyTorch doesn't check for null, so a failure is thrown.
pub(super) fn allocate(size: usize, device: usize, stream: Stream) -> *mut c_void {
    if size == 0 {
        return std::ptr::null_mut();
    }
    match guarded(|| process::device(device)?.allocate(Bytes(size as u64), stream)) {
        Ok(object) => {
            if object.tier == Tier::Slow {
                bound::note_spill();
            }
            object.addr.0 as *mut c_void
        }
        Err(error) => torch_abi::throw(failure(&error)),
    }
}

pub(super) fn failure(error: &Error) -> Failure {
    match error {
        // Libraries that retry with a smaller batch look for these very words.
        Error::OutOfMemory { fast_name: "device", .. } => {
            Failure::OutOfMemory(format!("CUDA out of memory. halomem: {error}"))
        }
        Error::OutOfMemory { .. } => Failure::OutOfMemory(format!(
            "DefaultCPUAllocator: can't allocate memory. halomem: {error}"
        )),
        _ => Failure::Other(format!("halomem: {error}")),
    }
}

/// False if the address is not ours.
pub(super) fn free(addr: *mut c_void) -> bool {
    let free = |device: &Device| report_once(|| device.free(Addr(addr as u64))).unwrap_or(true);
    DISOWNING.get() || process::open_devices().any(free)
}

pub(super) extern "C-unwind" fn cuda_allocate(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    allocate(size, device as usize, Stream(stream as u64))
}

pub(super) extern "C" fn cuda_free(
    addr: *mut c_void,
    _size: usize,
    _device: c_int,
    _stream: *mut c_void,
) {
    free(addr);
}

pub(super) extern "C" fn cuda_record_stream(addr: *mut c_void, stream: *mut c_void) {
    for device in process::open_devices() {
        if let Some(id) = device.object_at(Addr(addr as u64)) {
            report_once(|| device.runtime.record_stream(id, Stream(stream as u64)));
            return;
        }
    }
}

/// Turns a panic into an error.
pub(super) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::backend("the runtime", "a bug in halomem, described above")))
}

/// For callers that can't fail. A broken context fails every later call too, so say it once.
pub(super) fn report_once<T>(work: impl FnOnce() -> Result<T>) -> Option<T> {
    static REPORTED: Once = Once::new();
    let report = |error: &Error| {
        REPORTED.call_once(|| tell(format_args!("while freeing: {error}")));
    };
    guarded(work).inspect_err(report).ok()
}
