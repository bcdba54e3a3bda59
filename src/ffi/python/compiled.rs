//! The calls of compiled graphs, and the buffers that they allocate past the dispatcher.

use std::hash::BuildHasher;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::FxBuildHasher;

use super::borrowing::storages;
use super::guards::guarded;
use super::sites;
use super::torch_api::api;
use crate::torch::compiled::GraphCall;
use crate::torch::operators::{self, Manner};
use crate::torch::program::Call;
use crate::torch::recording::Recorded;
use crate::torch::storage::Storage;
use crate::torch::table::{Recording, Saver};
use crate::torch::{claims, process, shim};
use crate::{Bytes, ObjectId};

fn object_on(device: usize, storage: Storage) -> Option<ObjectId> {
    claims::claimed(storage).filter(|it| it.0.index == device).map(|it| it.1)
}

/// Begins to follow a call of a compiled graph.
/// `None` unless it is a forward that saves through our hooks.
fn follow(code: &str, arguments: &Bound<'_, PyTuple>) -> PyResult<Option<GraphCall>> {
    if shim::current_saver() != Saver::Us || !process::is_watching() {
        return Ok(None);
    }
    let mut inputs = Vec::new();
    storages(arguments, &mut inputs)?;
    let device = inputs.iter().find_map(|&it| claims::claimed(it)).map(|it| it.0);
    let Some(device) = device.filter(|it| !it.is_capturing()) else { return Ok(None) };
    let inputs: Vec<_> = inputs.into_iter().map(|it| object_on(device.index, it)).collect();
    let (key, site) = (FxBuildHasher.hash_one(code), sites::current(arguments.py(), device)?);
    Ok(Some(guarded(|| GraphCall::begin(key, device, site, &inputs))?))
}

/// Calls a compiled graph, whose kernels each report what they use. If `code` gives a key for the graph,
/// the tensors that it saves may leave fast memory before it returns.
#[pyfunction]
pub(super) fn call_graph<'py>(
    code: Option<&str>,
    function: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
    keywords: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    if process::is_forked() {
        return function.call(arguments, Some(keywords));
    }
    let run = code.map(|code| follow(code, arguments)).transpose()?.flatten();
    guarded(|| operators::begin_graph(run))?;
    let (result, mut found) = (function.call(arguments, Some(keywords)), Vec::new());
    let listed = result.as_ref().map_or(Ok(()), |result| storages(result, &mut found));
    let run =
        guarded(|| Ok(operators::end(&found.iter().copied().map(Some).collect::<Vec<_>>(), None)))?;
    if let Some(run) = run.filter(|_| result.is_ok()) {
        let device = run.device();
        run.end(found.into_iter().filter_map(|it| object_on(device, it)), shim::next_node());
    }
    listed.and(result)
}

/// Calls a function that makes a tensor and leaves it uninitialised.
#[pyfunction]
pub(super) fn call_allocator<'py>(
    function: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    if !process::is_watching() || process::is_forked() {
        return function.call1(arguments);
    }
    let records = guarded(|| operators::begin(0, Manner::Operator, &[], true))?;
    let tensor = function.call1(arguments);
    let storage = tensor.as_ref().ok().and_then(|tensor| api().storage(tensor));
    let recorded = storage.filter(|_| records).map(Storage::view).map(|view| Recorded {
        call: Call::Blank(view.device as usize, Bytes(view.size)),
        inverse: None,
        figures: Recording::of_work(0),
    });
    guarded(|| Ok(operators::end(&[storage], recorded)))?;
    tensor
}
