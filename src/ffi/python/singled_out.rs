//! The tensors that the script has *singled out*, by a call that leaves no trace in their Python objects.
//!
//! A table that is keyed by `id(tensor)` relies on autograd to keep that object alive: a new object would miss
//! its entry, and another tensor could get the same id. And `detach_()` changes what a backward finds. So such
//! a tensor is kept itself wherever it is saved, as one with a weak reference is.

use parking_lot::Mutex;
use pyo3::ffi::PyObject;
use rustc_hash::FxHashSet;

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

pub(super) fn contains(object: *mut PyObject) -> bool {
    OBJECTS.lock().as_ref().is_some_and(|all| all.contains(&object.addr()))
}

pub(super) fn remove(object: *mut PyObject) {
    OBJECTS.lock().as_mut().map(|all| all.remove(&object.addr()));
}
