//! The attributes through which a script reads what an autograd node has saved, such as `_saved_self`.
//!
//! Stock PyTorch gives a saved input itself there, so backward sees a change to its `.data`. Under saved-tensor
//! hooks it gives a new tensor. So each getter is wrapped, and swaps that tensor for the input.

use std::ffi::c_void;
use std::ptr::null_mut;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::torch_api::{api, cdata};
use super::{getters, originals};
use crate::torch::{process, shim};

unsafe extern "C" fn get(node: *mut PyObject, original: *mut c_void) -> *mut PyObject {
    // SAFETY: Python has made this call.
    let original = || unsafe { getters::call_original(node, original) };
    if process::is_forked() {
        return original();
    }
    // SAFETY: Python calls a getter with the GIL held.
    let py = unsafe { Python::assume_attached() };
    let calls = shim::calls();
    // SAFETY: the two calls are paired, and the original gives a new reference or raises.
    let value = unsafe {
        (calls.begin_asking)();
        let value = originals::with_own_tensors(|| Bound::from_owned_ptr_or_err(py, original()));
        let value = value.and_then(|value| originals::map_tensors(value, input_behind));
        (calls.end_asking)();
        value
    };
    value.map_err(|error| error.restore(py)).map_or(null_mut(), Bound::into_ptr)
}

/// The script's input, if `value` is a tensor that the shim has just unpacked in its place.
fn input_behind(value: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyAny>> {
    if !value.get_type().is(&api().tensor_type) {
        return Ok(value);
    }
    // SAFETY: the tensor is alive, we hold the GIL, and the shim keeps the input until `end_asking`.
    unsafe {
        match (shim::calls().asked_input)(cdata(&value)? as _).as_mut() {
            Some(input) => api().object_of(value.py(), input.into()),
            None => Ok(value),
        }
    }
}

/// Wraps the getters of those among `classes` that are classes of autograd's nodes.
#[pyfunction]
pub(super) fn wrap_saved_attributes(classes: Vec<Bound<'_, PyAny>>) {
    for class in classes.iter().filter_map(|it| it.cast::<PyType>().ok()) {
        getters::wrap(class, |name| name.starts_with(b"_saved_"), get);
    }
}
