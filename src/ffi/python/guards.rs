//! Keeping panics and errors from crossing into C++ or Python as they are.

use std::cell::RefCell;
use std::ffi::{CString, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Once, OnceLock};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::error::tell;
use crate::torch::table::{Outcome, Status};
use crate::{Error, Result};

thread_local! {
    /// The message that this thread's latest `Status` points to.
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Turns a panic into an error.
pub(super) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::backend("the runtime", "a bug in halomem, described above")))
}

/// Turns the failure of a call to the shim into the `RuntimeError` that PyTorch would raise.
pub(super) fn raise_if_failed(status: Status) -> PyResult<()> {
    status.failure().map_or(Ok(()), |message| Err(PyRuntimeError::new_err(message)))
}

/// Runs `work` for a call from the shim, and turns an error or a panic into a `Status`.
pub(super) fn status(work: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = guarded(work) else { return Status::DONE };
    let outcome = if error.is_out_of_memory() { Outcome::OutOfMemory } else { Outcome::Failed };
    let text = CString::new(message_for(&error).replace('\0', " ")).unwrap_or_default();
    let keep = |message: &RefCell<CString>| {
        message.replace(text);
        message.borrow().as_ptr()
    };
    Status {
        outcome,
        message: MESSAGE.try_with(keep).unwrap_or(c"halomem: a call failed".as_ptr()),
    }
}

/// Runs `work` for a caller that can't fail. Only the first error is printed, since a broken CUDA context
/// fails every later call too.
pub(super) fn report_once<T>(work: impl FnOnce() -> Result<T>) -> Option<T> {
    static REPORTED: Once = Once::new();
    let report = |error: &Error| {
        REPORTED.call_once(|| {
            tell(format_args!("this error could not be raised to the script: {error}"))
        });
    };
    guarded(work).inspect_err(report).ok()
}

pub(super) struct HeldGil(pyo3::ffi::PyGILState_STATE);

impl HeldGil {
    /// `None` if the interpreter is shutting down.
    pub fn take() -> Option<Self> {
        // SAFETY: both may be called from any thread, the second while the interpreter is running.
        unsafe {
            (pyo3::ffi::Py_IsInitialized() != 0).then(|| Self(pyo3::ffi::PyGILState_Ensure()))
        }
    }
}

impl Drop for HeldGil {
    fn drop(&mut self) {
        // SAFETY: it is the state that this thread was given.
        unsafe { pyo3::ffi::PyGILState_Release(self.0) };
    }
}

/// Takes the GIL inside one of PyTorch's operators. `None` if the interpreter is shutting down.
pub(super) fn with_gil<T>(work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    // Inside one of our Python functions PyO3 assumes that the GIL is held, but an operator may have
    // released it.
    let _held = HeldGil::take()?;
    Python::try_attach(work)
}

/// Runs `work` with the GIL released. It does nothing unless this thread holds the GIL.
pub(super) fn without_gil(work: &mut dyn FnMut()) {
    struct Released(*mut pyo3::ffi::PyThreadState);
    impl Drop for Released {
        fn drop(&mut self) {
            // SAFETY: it is the state that this thread gave up.
            unsafe { pyo3::ffi::PyEval_RestoreThread(self.0) };
        }
    }
    if holds_gil() {
        with_gil(|_| {
            // SAFETY: the GIL is held, and `work` uses nothing of Python's.
            let _released = Released(unsafe { pyo3::ffi::PyEval_SaveThread() });
            work();
        });
    }
}

pub(super) fn holds_gil() -> bool {
    unsafe extern "C" {
        // Every CPython has it, though its limited API does not.
        fn PyGILState_Check() -> c_int;
    }
    // SAFETY: it may be called from any thread.
    unsafe { PyGILState_Check() != 0 }
}

/// Runs `look` with the GIL, in the middle of an operator. `None` if this is no Python thread,
/// or on failure.
pub(super) fn inside_operator<T>(look: impl FnOnce(Python<'_>) -> PyResult<T>) -> Option<T> {
    // SAFETY: it may be called from any thread, without the GIL.
    if unsafe { pyo3::ffi::PyGILState_GetThisThreadState() }.is_null() {
        return None;
    }
    with_gil(|py| {
        let raised = PyErr::take(py);
        // SAFETY: we hold the GIL. A collection would run finalisers in the middle of an operator.
        let collects = unsafe { pyo3::ffi::PyGC_Disable() } != 0;
        // Only a signal handler can raise in `look`. Its exception can't cross the shim, so raise it later.
        let seen = look(py).map_err(raise_soon).ok();
        if collects {
            // SAFETY: as above.
            unsafe { pyo3::ffi::PyGC_Enable() };
        }
        raised.into_iter().for_each(|error| error.restore(py));
        seen
    })?
}

/// Has the main thread raise an error between two of Python's instructions.
pub(super) fn raise_soon(error: PyErr) {
    extern "C" fn raise(error: *mut c_void) -> c_int {
        // SAFETY: it is the box below, and Python makes this call once.
        Python::attach(|py| unsafe { Box::from_raw(error.cast::<PyErr>()) }.restore(py));
        -1
    }
    // SAFETY: this may be called from any thread.
    unsafe { pyo3::ffi::Py_AddPendingCall(Some(raise), Box::into_raw(Box::new(error)).cast()) };
}

/// Has the main thread make a call between two of Python's instructions.
pub(super) fn call_soon(callback: &'static OnceLock<Py<PyAny>>) {
    extern "C" fn call(callback: *mut c_void) -> c_int {
        // SAFETY: it is the reference below, which lives for ever.
        let callback = unsafe { &*callback.cast::<OnceLock<Py<PyAny>>>() };
        Python::attach(|py| match callback.get().map(|callback| callback.call0(py)) {
            Some(Err(error)) => {
                error.restore(py);
                -1
            }
            _ => 0,
        })
    }
    // SAFETY: this may be called from any thread, without the GIL.
    unsafe { pyo3::ffi::Py_AddPendingCall(Some(call), std::ptr::from_ref(callback) as _) };
}

/// The text of the exception that PyTorch raises for an error.
pub(super) fn message_for(error: &Error) -> String {
    match error {
        Error::NoRoomInPyTorch(message) => message.clone(),
        // Libraries that retry with a smaller batch look for these very words.
        Error::OutOfMemory { fast_name: "hbm", .. } => {
            format!("DefaultCPUAllocator: can't allocate memory. halomem: {error}")
        }
        _ if error.is_out_of_memory() => format!("CUDA out of memory. halomem: {error}"),
        _ => format!("halomem: {error}"),
    }
}
