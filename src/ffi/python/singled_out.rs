//! The tensors that the script has *singled out*, by a call that leaves no trace in their Python objects.
//!
//! A table that is keyed by `id(tensor)` or `_cdata` relies on autograd to keep that object alive: a new
//! object would miss its entry, and another tensor could get the same id. And `detach_()` changes what a
//! backward finds. So such a tensor is kept itself wherever it is saved, as one with a weak reference is.

use std::ffi::c_void;

use parking_lot::Mutex;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyType;
use rustc_hash::FxHashSet;

use super::getters;
use super::torch_api::api;

/// The addresses of their objects.
static OBJECTS: Mutex<Option<FxHashSet<usize>>> = Mutex::new(None);

/// # Safety
/// The GIL is held, and the object is alive.
pub(super) unsafe fn add(object: *mut PyObject) {
    // SAFETY: as above. Autograd keeps any other tensor itself, and we would not hear of its death.
    if unsafe { api().is_replaceable(object) } {
        OBJECTS.lock().get_or_insert_default().insert(object.addr());
    }
}

/// Has a read of `_cdata` single out a tensor of this class.
#[pyfunction]
pub(super) fn wrap_cdata(class: &Bound<'_, PyType>) {
    unsafe extern "C" fn get(tensor: *mut PyObject, original: *mut c_void) -> *mut PyObject {
        // SAFETY: Python has made this call.
        unsafe {
            add(tensor);
            getters::call_original(tensor, original)
        }
    }
    getters::wrap(class, |name| name == b"_cdata", get);
}

pub(super) fn contains(object: *mut PyObject) -> bool {
    OBJECTS.lock().as_ref().is_some_and(|all| all.contains(&object.addr()))
}

pub(super) fn remove(object: *mut PyObject) {
    OBJECTS.lock().as_mut().map(|all| all.remove(&object.addr()));
}
