//! PyTorch's built-in functions that give Python an address, or read through one.
//!
//! The barrier misses some of these functions, and misses all of them while a collective, or an operator on
//! another thread, has disarmed it. They are wrapped by patching their C method definitions, so that Python
//! and Dynamo still see the same function objects.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::OnceLock;

use pyo3::ffi::{self, PyMethodDef, PyMethodDefPointer, PyObject};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyType;

use super::guards::guarded;
use super::torch_api::api;
use crate::Error;
use crate::torch::operators::{self, Manner};
use crate::torch::table::{Access, Operand};
use crate::torch::{deferred, process};

/// The packages whose operators are known to keep no address.
const BORROWERS: [&str; 3] = ["torch", "bitsandbytes", "torchao"];
/// The module that calls an operator's Python implementation. Its frame marks where the operator begins.
const CALLER_OF_OPERATORS: &str = "torch._ops";

struct Wrapped {
    /// The original definition, and its place in PyTorch's method table.
    original: PyMethodDef,
    place: *mut PyMethodDef,
    is_method: bool,
    only_reads: bool,
}

// SAFETY: definitions last as long as the process, and are used only under the GIL.
unsafe impl Send for Wrapped {}
// SAFETY: as above.
unsafe impl Sync for Wrapped {}

/// A C function can't capture state, so each wrapped built-in gets its own instance of the wrappers.
const WRAPPERS: [(ffi::PyCFunction, ffi::PyCFunctionWithKeywords); 8] = [
    wrappers::<0>(),
    wrappers::<1>(),
    wrappers::<2>(),
    wrappers::<3>(),
    wrappers::<4>(),
    wrappers::<5>(),
    wrappers::<6>(),
    wrappers::<7>(),
];
static WRAPPED: [OnceLock<Wrapped>; WRAPPERS.len()] = [const { OnceLock::new() }; WRAPPERS.len()];

const fn wrappers<const INDEX: usize>() -> (ffi::PyCFunction, ffi::PyCFunctionWithKeywords) {
    unsafe extern "C" fn plain<const INDEX: usize>(
        owner: *mut PyObject,
        arguments: *mut PyObject,
    ) -> *mut PyObject {
        // SAFETY: Python has made this call.
        unsafe { with_keywords::<INDEX>(owner, arguments, null_mut()) }
    }
    unsafe extern "C" fn with_keywords<const INDEX: usize>(
        owner: *mut PyObject,
        arguments: *mut PyObject,
        keywords: *mut PyObject,
    ) -> *mut PyObject {
        let Some(wrapped) = WRAPPED[INDEX].get() else { return null_mut() };
        // SAFETY: Python has made this call.
        unsafe { wrapped.call(owner, arguments, keywords) }
    }
    (plain::<INDEX>, with_keywords::<INDEX>)
}

impl Wrapped {
    /// # Safety
    /// The GIL is held, and the arguments are those for the original.
    unsafe fn call(
        &self,
        owner: *mut PyObject,
        arguments: *mut PyObject,
        keywords: *mut PyObject,
    ) -> *mut PyObject {
        let PyMethodDef { ml_meth: function, ml_flags: flags, .. } = self.original;
        // SAFETY: the flags say which kind of function it is.
        let original = || unsafe {
            match flags & ffi::METH_KEYWORDS {
                0 => (function.PyCFunction)(owner, arguments),
                _ => (function.PyCFunctionWithKeywords)(owner, arguments, keywords),
            }
        };
        if process::is_forked() {
            return original();
        }
        let context = Python::try_attach(|py| {
            let given = if self.is_method { owner } else { arguments };
            // SAFETY: the caller keeps it alive.
            let mut subject = unsafe { Bound::from_borrowed_ptr_or_opt(py, given) }?;
            if !self.is_method && flags & ffi::METH_VARARGS != 0 {
                subject = subject.get_item(0).ok()?;
            }
            // A `__torch_function__` may keep an address, and will come here again if it calls the original.
            if self.only_reads && api().has_torch_function(&subject).unwrap_or(true) {
                return None;
            }
            Some(api().any_storage(&subject)?.view().context)
        });
        let Some(context) = context.flatten() else { return original() };
        let outcome = guarded(|| {
            let context = deferred::materialize(context)?;
            if !self.only_reads && operators::is_in_operator() && !is_a_borrowers_operator() {
                return operators::keep(context).map(|()| original());
            }
            if !self.only_reads {
                return operators::expose_unless_borrowed(context).map(|()| original());
            }
            let operand = Operand::new(context, Access::Read);
            operators::begin(0, Manner::Reader, &[operand], false)?;
            let result = original();
            operators::end(&[], None);
            Ok(result)
        });
        outcome.unwrap_or_else(|error| {
            Python::attach(|py| PyErr::from(error).restore(py));
            null_mut()
        })
    }
}

/// Whether every Python frame of the running operator belongs to one of the `BORROWERS`. Checking the
/// innermost is not enough: other code could get the address through, say, `Tensor.__dlpack__`.
fn is_a_borrowers_operator() -> bool {
    let look = |py: Python<'_>| {
        // SAFETY: we hold the GIL, and the result is a borrowed reference or null.
        let mut frame =
            unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) }?;
        loop {
            let globals = frame.getattr(intern!(py, "f_globals")).ok()?;
            let name = globals.get_item(intern!(py, "__name__")).ok()?;
            let module: PyBackedStr = name.extract().ok()?;
            let is_listed = BORROWERS.contains(&module.split('.').next()?);
            if !is_listed || module == *CALLER_OF_OPERATORS {
                return Some(is_listed);
            }
            frame = frame.getattr(intern!(py, "f_back")).ok()?;
        }
    };
    Python::try_attach(look).flatten() == Some(true)
}

/// The C definition of a class's method or a module's function.
fn definition(owner: &Bound<'_, PyAny>, name: &str) -> Option<*mut PyMethodDef> {
    // SAFETY: the owner is alive, and its table ends in an entry with no name.
    unsafe {
        let mut entry: *mut PyMethodDef = match owner.is_instance_of::<PyType>() {
            true => ffi::PyType_GetSlot(owner.as_ptr().cast(), ffi::Py_tp_methods).cast(),
            false => ffi::PyModule_GetDef(owner.as_ptr()).as_ref()?.m_methods,
        };
        while !entry.as_ref()?.ml_name.is_null() {
            if CStr::from_ptr((*entry).ml_name).to_bytes() == name.as_bytes() {
                return Some(entry);
            }
            entry = entry.add(1);
        }
    }
    None
}

/// Wraps a built-in of a class or module, so that it fixes the storage that it is given or, if it
/// `only_reads`, borrows it. A name that this release lacks is skipped.
#[pyfunction]
pub(super) fn wrap_builtin(owner: &Bound<'_, PyAny>, name: &str, only_reads: bool) -> PyResult<()> {
    let Some(place) = definition(owner, name) else { return Ok(()) };
    // SAFETY: it is a definition, which nothing else changes.
    let (original, is_method) = (unsafe { *place }, owner.is_instance_of::<PyType>());
    let is_ours = |slot: &OnceLock<Wrapped>| slot.get().is_none_or(|it| it.place == place);
    let is_known = original.ml_flags & ffi::METH_FASTCALL == 0;
    let Some(index) = WRAPPED.iter().position(is_ours).filter(|_| is_known) else {
        return Err(
            Error::Config(format!("PyTorch's {name} can't be watched in this release")).into()
        );
    };
    WRAPPED[index].get_or_init(|| Wrapped { original, place, is_method, only_reads });
    let wrapper = match original.ml_flags & ffi::METH_KEYWORDS {
        0 => PyMethodDefPointer { PyCFunction: WRAPPERS[index].0 },
        _ => PyMethodDefPointer { PyCFunctionWithKeywords: WRAPPERS[index].1 },
    };
    // SAFETY: PyTorch's tables are writable, and Python reads them only under the GIL, which we hold.
    unsafe { (*place).ml_meth = wrapper };
    Ok(())
}

#[pyfunction]
pub(super) fn unwrap_builtins() {
    for wrapped in WRAPPED.iter().filter_map(OnceLock::get) {
        // SAFETY: as in `wrap_builtin`.
        unsafe { (*wrapped.place).ml_meth = wrapped.original.ml_meth };
    }
}
