//! Hearing that the script assigns a tensor's `__class__`.
//!
//! We hear only of the death of a plain tensor's object, and a successor would be a plain tensor again. So a
//! tensor that gets another class is kept itself wherever it is saved.

use std::ffi::{c_int, c_void};

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;

use super::torch_api::api;
use super::{getters, weak_references};
use crate::torch::{process, shim};

unsafe extern "C" fn set(
    object: *mut PyObject,
    class: *mut PyObject,
    original: *mut c_void,
) -> c_int {
    // SAFETY: Python has made this call, with the GIL held and the object alive.
    unsafe {
        if ffi::Py_TYPE(object).cast() == api().tensor_type.as_ptr() && !process::is_forked() {
            (shim::calls().follow_saved)(api().tensor_in(object));
        }
        weak_references::with_stock_deallocator(Python::assume_attached(), || {
            getters::call_original_setter(object, class, original)
        })
    }
}

/// Wraps the setter of `__class__`, which tensors inherit from `object`.
#[pyfunction]
pub(super) fn wrap_class_setter(py: Python<'_>) {
    getters::wrap_setter(&py.get_type::<PyAny>(), b"__class__", set);
}
