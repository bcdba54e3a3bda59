//! What `halomem._report` needs: a trace to be recorded, and its analysis.

use std::path::PathBuf;

use pyo3::prelude::*;

use super::guards::guarded;
use super::settings::{Settings, with_trace_and_model};
use crate::report::{Analysis, perfetto};
use crate::torch::process;
use crate::trace::Trace;
use crate::{Error, Result};

/// Settings that record a trace, and its path. If `settings` ask for no trace, a light one goes to `spare`.
#[pyfunction]
pub(super) fn with_recording(
    settings: &Settings,
    spare: PathBuf,
) -> Result<(Settings, Option<PathBuf>)> {
    let mut config = settings.0.clone();
    if config.pool.trace.is_none() {
        (config.pool.trace_is_light, config.pool.trace_state) = (true, false);
        config = with_trace_and_model(config, Some(spare), None)?;
    }
    let path = config.pool.trace.clone();
    Ok((Settings(config), path))
}

#[pyfunction]
pub(super) fn with_trace(settings: &Settings, path: PathBuf) -> Settings {
    Settings(settings.0.clone().with_trace(path))
}

/// Flushes the device's trace, if it has one, and returns its path.
#[pyfunction]
pub(super) fn flush_trace(py: Python<'_>, device: usize) -> Result<Option<PathBuf>> {
    py.detach(|| guarded(|| Ok(process::device(device)?.runtime.flush_trace())))
}

/// Speed against budget, as JSON, if the policy can forecast that.
#[pyfunction]
pub(super) fn curve(py: Python<'_>, device: usize) -> Result<String> {
    let curve = py.detach(|| guarded(|| Ok(process::device(device)?.runtime.curve())))?;
    Ok(serde_json::to_string(&curve).expect("it is plain data"))
}

/// The analysis of a trace for a report, as JSON.
#[pyfunction]
pub(super) fn analyse(py: Python<'_>, trace: PathBuf, device: Option<u32>) -> Result<String> {
    py.detach(|| {
        guarded(|| {
            serde_json::to_string(&Analysis::of(&Trace::open_device(&trace, device)?))
                .map_err(|error| Error::File(format!("{}: {error}", trace.display())))
        })
    })
}

#[pyfunction]
pub(super) fn timeline(py: Python<'_>, trace: PathBuf, device: Option<u32>) -> Result<String> {
    py.detach(|| guarded(|| Ok(perfetto::export(&Trace::open_device(trace, device)?))))
}
