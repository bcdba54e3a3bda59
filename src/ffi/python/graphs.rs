//! The functions that PyTorch calls around the capture of a CUDA graph.

use std::ffi::{c_int, c_void};

use pyo3::prelude::*;

use super::allocator::{failure, guarded, report_once};
use super::{process, torch_abi};
use crate::{GraphPool, Result};

/// `c10::MempoolId_t`. One of the two is zero.
#[repr(C)]
struct PoolId(u64, u64);

impl From<PoolId> for GraphPool {
    fn from(PoolId(of_graph, of_user): PoolId) -> Self {
        Self(of_graph << 1 | of_user << 1 | u64::from(of_user != 0))
    }
}

/// The filter is a `std::function` that the caller owns. The driver tells us the same.
extern "C-unwind" fn begin(device: c_int, pool: PoolId, _filter: *mut c_void) {
    let begin = || process::device(device as usize)?.runtime.begin_capture(pool.into());
    if let Err(error) = guarded(begin) {
        torch_abi::throw(failure(&error));
    }
}

extern "C" fn end(device: c_int, _pool: PoolId) {
    report_once(|| process::device(device as usize)?.runtime.end_capture());
}

extern "C" fn release(device: c_int, pool: PoolId) {
    if let Some(device) = process::open_device(device as usize) {
        report_once(|| device.runtime.release_graph(pool.into()));
    }
}

/// The addresses of the functions that begin a capture, end it, and release a graph.
#[pyfunction]
pub(super) fn graph_callbacks() -> (usize, usize, usize) {
    let address = |function: *const ()| function as usize;
    (address(begin as _), address(end as _), address(release as _))
}

/// For a capture that failed, of whose end PyTorch says nothing.
#[pyfunction]
pub(super) fn end_capture(device: usize) -> Result<()> {
    process::open_device(device).map_or(Ok(()), |device| guarded(|| device.runtime.end_capture()))
}
