//! Wrapping the getters of PyTorch's classes in their C definitions, so that Python and Dynamo still see the
//! same descriptors.

use std::ffi::{CStr, c_void};
use std::mem::transmute;
use std::ptr::null_mut;

use pyo3::ffi::{self, PyGetSetDef, PyObject};
use pyo3::prelude::*;
use pyo3::types::PyType;

/// Puts `wrapper` in the place of each getter whose name is chosen. It gets the original as its closure.
pub(super) fn wrap(class: &Bound<'_, PyType>, is_chosen: fn(&[u8]) -> bool, wrapper: ffi::getter) {
    // SAFETY: a class's table ends in an entry with no name. PyTorch's tables are writable and last as
    // long as the process, and Python reads them only under the GIL, which we hold.
    unsafe {
        let mut next: *mut PyGetSetDef =
            ffi::PyType_GetSlot(class.as_ptr().cast(), ffi::Py_tp_getset).cast();
        while let Some(entry) = next.as_mut().filter(|it| !it.name.is_null()) {
            let is_due =
                is_chosen(CStr::from_ptr(entry.name).to_bytes()) && entry.closure.is_null();
            if let Some(original) = entry.get.filter(|_| is_due) {
                entry.get = Some(wrapper);
                entry.closure = original as *mut c_void;
            }
            next = next.add(1);
        }
    }
}

/// # Safety
/// The arguments are those with which Python has called a wrapper.
pub(super) unsafe fn call_original(object: *mut PyObject, closure: *mut c_void) -> *mut PyObject {
    // SAFETY: the closure is the original getter, which has none of its own.
    unsafe { transmute::<*mut c_void, ffi::getter>(closure)(object, null_mut()) }
}
