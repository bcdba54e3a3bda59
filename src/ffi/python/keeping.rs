//! What the shim calls for the saved tensors that it keeps itself. `saved.rs` has the others.

use std::ffi::{c_int, c_void};

use pyo3::ffi;

use super::guards::{report_once, status, with_gil};
use super::saved;
use super::torch_api::api;
use crate::torch::storage::Storage;
use crate::torch::table::{Keeping, SavedTensor, Status};
use crate::torch::{claims, process, shim};
use crate::{Error, Result};

unsafe extern "C" {
    // Every CPython has it, though its limited API does not.
    fn PyGILState_Check() -> c_int;
}

pub(super) unsafe extern "C" fn how_to_keep(saved: &SavedTensor, context: &mut u64) -> Keeping {
    let is_a = |kind: &pyo3::Py<_>| {
        // SAFETY: a tensor keeps its Python object alive, and that its type.
        let of = |object: *mut c_void| unsafe { ffi::Py_TYPE(object.cast()) };
        !saved.python_object.is_null() && of(saved.python_object).cast() == kind.as_ptr()
    };
    // PyTorch's operators release the GIL. A custom `Function` holds it, and may ask for the very
    // objects that it has saved.
    // SAFETY: it may be called from any thread.
    if unsafe { PyGILState_Check() } != 0 {
        return Keeping::InPython;
    }
    if is_a(&api().parameter_type) && !saved.has_node {
        return Keeping::Itself;
    }
    if !saved.python_object.is_null() && !is_a(&api().tensor_type) {
        return Keeping::InPython;
    }
    // SAFETY: the shim keeps the tensor alive.
    let storage = unsafe { Storage::from_raw(saved.storage) };
    *context = storage.and_then(claims::movable_context).unwrap_or(0);
    if *context == 0 && !saved.has_node { Keeping::Itself } else { Keeping::Alias }
}

pub(super) extern "C" fn hold(context: u64) -> Status {
    let Some((device, id)) = claims::decode(context) else { return Status::DONE };
    status(|| {
        device.ledger.lock().hold(id);
        let asked = with_gil(|py| {
            let describe = |error| Error::backend("naming a saved tensor", error);
            saved::ask_about(py, device).map_err(describe)
        });
        asked.map_or(Ok(()), |answers| saved::save(device, id, answers?))
    })
}

pub(super) extern "C" fn unpack(context: u64) -> Status {
    status(|| {
        let (index, id) = claims::split(context);
        let under_gil = |work: &dyn Fn() -> Result<()>| with_gil(|_| work()).unwrap_or_else(work);
        process::device(index)?.unpack(id, shim::current_stream(index)?, under_gil)
    })
}

pub(super) extern "C" fn release(context: u64) {
    if let Some((device, id)) = claims::decode(context) {
        report_once(|| device.release(id));
    }
}
