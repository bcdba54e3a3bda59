//! Hearing of the tensors that Python code hands to a C++ extension. Each counts as having its address
//! taken, since the extension may keep a constant one, or pass it to a thread of its own.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};

use pyo3::prelude::*;

use super::guards::report_once;
use super::torch_api::api;
use crate::torch::extensions::{self, Unwrap};
use crate::torch::{operators, process};

/// The address of PyTorch's function that `unwrap` takes the place of.
static ORIGINAL: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C-unwind" fn unwrap(
    caster: *mut c_void,
    object: *mut c_void,
    converts: bool,
) -> bool {
    // SAFETY: the address was stored before any extension could get here, and the arguments are its own.
    let is_tensor = unsafe {
        let original = std::mem::transmute::<usize, Unwrap>(ORIGINAL.load(Ordering::Acquire));
        original(caster, object, converts)
    };
    let note = |py: Python<'_>| {
        // SAFETY: the extension's caller holds the object.
        let tensor = unsafe { Bound::from_borrowed_ptr(py, object.cast()) };
        let context = api().any_storage(&tensor).map_or(0, |it| it.view().context);
        operators::expose_unless_borrowed(context)
    };
    if is_tensor && !process::is_forked() {
        report_once(|| Python::try_attach(note).unwrap_or(Ok(())));
    }
    is_tensor
}

/// Covers the extensions that are loaded by now.
#[pyfunction]
pub(super) fn watch_extensions() {
    // A forked child has no budget, and may have inherited a lock that is taken.
    if !process::is_forked() {
        report_once(|| extensions::hear_of_arguments(unwrap, &ORIGINAL));
        report_once(operators::fix_disarmed);
    }
}

/// Says that so many more threads may call an extension, or fewer.
#[pyfunction]
pub(super) fn count_threads(more: isize) {
    extensions::count_threads(more);
    if more > 0 {
        report_once(operators::fix_disarmed);
    }
}
