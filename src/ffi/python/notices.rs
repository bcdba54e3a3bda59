//! What a running job is told, which `halomem._notices` logs.

use std::sync::OnceLock;

use pyo3::prelude::*;

use super::guards::{call_soon, guarded};
use crate::Result;
use crate::runtime::Notice;
use crate::torch::process;

static ON_NOTICE: OnceLock<Py<PyAny>> = OnceLock::new();

/// Has the main thread call `callback` soon after a device has opened, or has notices.
#[pyfunction]
pub(super) fn on_notice(callback: Py<PyAny>) {
    ON_NOTICE.get_or_init(|| callback);
    process::ON_NOTICE.get_or_init(|| || call_soon(&ON_NOTICE));
}

/// Takes the device's new notices, each with whether it is a warning.
#[pyfunction]
pub(super) fn take_notices(py: Python<'_>, device: usize) -> Result<Vec<(bool, String)>> {
    let split = |notice| match notice {
        Notice::Settled(text) => (false, text),
        Notice::Warning(text) => (true, text),
    };
    let take = || Ok(process::device(device)?.runtime.take_notices());
    Ok(py.detach(|| guarded(take))?.into_iter().map(split).collect())
}
