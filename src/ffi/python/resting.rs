//! Telling Python when the runtime rests and wakes.

use std::sync::OnceLock;

use pyo3::prelude::*;

use super::guards::call_soon;
use crate::torch::process;

static ON_WAKING: OnceLock<Py<PyAny>> = OnceLock::new();

/// Has the main thread call `callback` soon after each rest has ended.
#[pyfunction]
pub(super) fn on_waking(callback: Py<PyAny>) {
    ON_WAKING.get_or_init(|| callback);
    process::on_waking(|| call_soon(&ON_WAKING));
}

#[pyfunction]
pub(super) fn is_resting() -> bool {
    !process::is_watching()
}
