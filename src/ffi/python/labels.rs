//! Saying what a tensor is to the job, for reports and rules.

use std::sync::OnceLock;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::guards::{call_soon, guarded};
use super::torch_api::api;
use crate::torch::claims;
use crate::torch::process::{self, Device};
use crate::{Kind, ObjectId, Tier};

static ON_PERIOD: OnceLock<Py<PyAny>> = OnceLock::new();

/// Has the main thread call `callback` soon after the job is first seen to repeat without marking a step.
#[pyfunction]
pub(super) fn on_first_period(callback: Py<PyAny>) {
    ON_PERIOD.get_or_init(|| callback);
    *process::ON_PERIOD.lock() = Some(|| call_soon(&ON_PERIOD));
}

fn movable(tensor: &Bound<'_, PyAny>) -> Option<(&'static Device, ObjectId)> {
    api().any_storage(tensor).and_then(claims::movable)
}

/// Whether tensors that the script can reach move, on any device.
#[pyfunction]
pub(super) fn is_binding() -> bool {
    process::open_devices().any(Device::is_binding)
}

/// Whether the tensor is large enough to move, and has not been fixed.
#[pyfunction]
pub(super) fn can_move(tensor: &Bound<'_, PyAny>) -> bool {
    movable(tensor).is_some()
}

/// Whether any device is recording a trace, which needs tensors' labels.
#[pyfunction]
pub(super) fn is_tracing() -> bool {
    process::open_devices().any(|device| device.runtime.is_recording())
}

/// As [`label`], but only tells the trace, and binds nothing.
#[pyfunction]
pub(super) fn describe(tensor: &Bound<'_, PyAny>, kind: &str, site: &str) -> PyResult<()> {
    let kind = Kind::named(kind).map_err(PyValueError::new_err)?;
    let Some((device, id)) = movable(tensor) else { return Ok(()) };
    Ok(guarded(|| device.runtime.describe(id, Some(kind), site))?)
}

#[pyfunction]
pub(super) fn label(
    tensor: &Bound<'_, PyAny>,
    kind: &str,
    site: &str,
    keep_fast: Option<bool>,
) -> PyResult<()> {
    let kind = Kind::named(kind).map_err(PyValueError::new_err)?;
    let Some((device, id)) = movable(tensor) else { return Ok(()) };
    let tier = keep_fast.map(|fast| if fast { Tier::Fast } else { Tier::Slow });
    Ok(guarded(|| device.label(id, kind, site, tier))?)
}
