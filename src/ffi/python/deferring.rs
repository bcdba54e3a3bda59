//! What the shim and the other bindings call for deferred storages.

use std::ffi::c_void;

use pyo3::prelude::*;

use super::guards::{guarded, report_once, status};
use crate::Result;
use crate::torch::storage::{Retained, Storage};
use crate::torch::table::{RowInput, RowWise, Status};
use crate::torch::tiles::RowCall;
use crate::torch::{deferred, process};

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

/// Gives every deferred storage its memory.
#[pyfunction]
pub(super) fn settle_all() -> Result<()> {
    if process::is_forked() {
        return Ok(());
    }
    guarded(|| deferred::contexts().into_iter().try_for_each(|it| deferred::settle(it).map(drop)))
}
