//! What the shim and the other bindings call for deferred storages, postponed updates and concealed storages.

use std::ffi::c_void;
use std::sync::atomic::Ordering;

use pyo3::prelude::*;

use super::guards::{guarded, report_once, status};
use crate::torch::program::Call;
use crate::torch::storage::{Retained, Storage};
use crate::torch::table::{Operand, RowInput, RowWise, Status};
use crate::torch::tiles::RowCall;
use crate::torch::{concealed, deferred, outdated, postponed, process};
use crate::{Bytes, Result};

pub(super) extern "C" fn wants_row_wise(wise: &RowWise, goes_on: bool) -> bool {
    report_once(|| Ok(deferred::is_wanted(wise, goes_on))).unwrap_or_default()
}

pub(super) unsafe extern "C" fn run_row_wise(wise: &RowWise, result: &mut *mut c_void) -> Status {
    // SAFETY: the shim passes a vector's content, keeps its storages alive, and gives up the call.
    let (call, inputs) = unsafe {
        let input = |it: RowInput| Some((Storage::from_raw(it.storage)?, it.rows));
        let inputs = (0..wise.input_count).filter_map(|index| input(*wise.inputs.add(index)));
        (RowCall::adopt(wise.call), inputs.collect::<Vec<_>>())
    };
    status(|| {
        let made = deferred::run(wise, call, &inputs)?;
        *result = made.map_or(std::ptr::null_mut(), Retained::into_raw);
        Ok(())
    })
}

pub(super) extern "C" fn tail_of_update(device: u32, total: u64) -> u64 {
    let tail = || Ok(process::device(device as usize)?.tail_of_update(Bytes(total)).0);
    report_once(tail).unwrap_or_default()
}

pub(super) unsafe extern "C" fn postpone(
    call: *mut c_void,
    operands: *const Operand,
    storages: *const *mut c_void,
    count: usize,
    is_taken: &mut bool,
) -> Status {
    // SAFETY: the shim passes two vectors' contents, keeps the storages alive, and gives up the call.
    let (call, uses) = unsafe {
        let used = |at| Some((Storage::from_raw(*storages.add(at))?, (*operands.add(at)).access));
        (Call::adopt(call), (0..count).map(used).collect::<Option<Vec<_>>>())
    };
    status(|| {
        let Some((call, uses @ [(first, _), ..])) = call.zip(uses.as_deref()) else {
            return Ok(());
        };
        *is_taken = process::device(first.view().device as usize)?.postpone(call, uses)?;
        Ok(())
    })
}

#[pyfunction]
pub(super) fn run_postponed() -> Result<()> {
    guarded(postponed::run_all)
}

/// For tests: lets CPU tensors be compressed.
#[pyfunction]
pub(super) fn conceal_on_the_cpu() {
    concealed::ON_THE_CPU.store(true, Ordering::SeqCst);
}

/// For tests and benchmarks: whether updates are postponed, on any backend.
#[pyfunction]
pub(super) fn set_postponing(is_on: bool) {
    *postponed::OVERRIDE.lock() = Some(is_on);
}

#[pyfunction]
pub(super) fn pieces_postponed() -> u64 {
    postponed::pieces_so_far()
}

/// Runs every postponed update, and computes every deferred storage.
#[pyfunction]
pub(super) fn materialize_all() -> Result<()> {
    if process::is_forked() {
        return Ok(());
    }
    run_postponed()?;
    guarded(|| {
        deferred::contexts().into_iter().try_for_each(|it| deferred::materialize(it).map(drop))
    })
}

/// Called after a library is loaded. If any extension is now loaded, computes every tensor whose replay would
/// need other global settings than the current ones, and expands every compressed tensor.
#[pyfunction]
pub(super) fn note_library() -> Result<()> {
    guarded(|| {
        outdated::after_load();
        concealed::after_load()
    })
}
