//! Wrapping the getters and setters of classes in their C definitions, so that Python and Dynamo still see the
//! same descriptors. A wrapper gets the original as its closure.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::ptr::null_mut;

use pyo3::ffi::{self, PyGetSetDef, PyObject};
use pyo3::prelude::*;
use pyo3::types::PyType;

/// Visits each attribute of a class that has no closure yet, with its name.
fn for_each_unwrapped(class: &Bound<'_, PyType>, visit: impl Fn(&[u8], &mut PyGetSetDef)) {
    // SAFETY: a class's table ends in an entry with no name. Python's and PyTorch's tables are writable and
    // last as long as the process, and Python reads them only under the GIL, which we hold.
    unsafe {
        let mut next: *mut PyGetSetDef =
            ffi::PyType_GetSlot(class.as_ptr().cast(), ffi::Py_tp_getset).cast();
        while let Some(entry) = next.as_mut().filter(|it| !it.name.is_null()) {
            if entry.closure.is_null() {
                visit(CStr::from_ptr(entry.name).to_bytes(), entry);
            }
            next = next.add(1);
        }
    }
}

/// Puts `wrapper` in the place of each getter whose name is chosen.
pub(super) fn wrap(class: &Bound<'_, PyType>, is_chosen: fn(&[u8]) -> bool, wrapper: ffi::getter) {
    for_each_unwrapped(class, |name, entry| {
        if let Some(original) = entry.get.filter(|_| is_chosen(name)) {
            (entry.get, entry.closure) = (Some(wrapper), original as *mut c_void);
        }
    });
}

/// Puts `wrapper` in the place of one attribute's setter.
pub(super) fn wrap_setter(class: &Bound<'_, PyType>, attribute: &[u8], wrapper: ffi::setter) {
    for_each_unwrapped(class, |name, entry| {
        if let Some(original) = entry.set.filter(|_| name == attribute) {
            (entry.set, entry.closure) = (Some(wrapper), original as *mut c_void);
        }
    });
}

/// # Safety
/// The arguments are those with which Python has called the wrapper of a getter.
pub(super) unsafe fn call_original(object: *mut PyObject, closure: *mut c_void) -> *mut PyObject {
    // SAFETY: the closure is the original getter, which has none of its own.
    unsafe { transmute::<*mut c_void, ffi::getter>(closure)(object, null_mut()) }
}

/// # Safety
/// The arguments are those with which Python has called the wrapper of a setter.
pub(super) unsafe fn call_original_setter(
    object: *mut PyObject,
    value: *mut PyObject,
    closure: *mut c_void,
) -> c_int {
    // SAFETY: the closure is the original setter, which has none of its own.
    unsafe { transmute::<*mut c_void, ffi::setter>(closure)(object, value, null_mut()) }
}
