//! Keeping a saved input alive if the script could tell that it has died.
//!
//! Stock autograd saves an operator's input itself, which keeps its Python object alive. We save an alias,
//! so the object would die when the script lets go of it. The script could notice that through a weak
//! reference or the object's [id](super::singled_out), or in a backward that reads its attributes, gradient or history.
//! An object can gain any of these at any time, so each is checked just before it would die: when its last
//! reference goes, and before a garbage collection, which clears weak references before it runs any finaliser.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi::{self, PyObject, destructor};
use pyo3::prelude::*;

use super::originals::{self, Original};
use super::singled_out;
use super::torch_api::{api, has_attributes};
use crate::torch::{process, shim};

// The id and the word offset of two slots in a type object. Python's limited API can only read slots.
const DEALLOCATOR: (c_int, usize) = (ffi::Py_tp_dealloc, 6);
const FINALIZER: (c_int, usize) = (ffi::Py_tp_finalize, 49);

struct Watch {
    /// The address of the slot of `torch.Tensor` that is replaced, and what it held.
    slot: usize,
    original: Option<destructor>,
    ours: destructor,
    has_own_deallocator: bool,
    /// The offset of the list of weak references in a tensor's object.
    weak_list: isize,
    count_references: Py<PyAny>,
}

static WATCH: OnceLock<Watch> = OnceLock::new();

/// Whether a dying object can be kept alive. While Python shuts down, PyTorch takes no new references.
fn can_spare() -> bool {
    // SAFETY: it only reads a flag.
    !process::is_forked() && unsafe { ffi::Py_IsInitialized() } != 0
}

impl Watch {
    fn new(py: Python<'_>) -> PyResult<Self> {
        let tensor = api().tensor_type.bind(py);
        let class = py.eval(c"type('Ordinary', (), {'__del__': id})", None, None)?;
        // SAFETY: both are types, which have more words than these places.
        let (slot, original, ours, has_own_deallocator) = unsafe {
            let read = |kind: &Bound<'_, PyAny>, id| ffi::PyType_GetSlot(kind.as_ptr().cast(), id);
            let word = |kind: &Bound<'_, PyAny>, at| kind.as_ptr().cast::<*mut c_void>().add(at);
            // Before 2.10, PyTorch has its own deallocator, which revives an object whose C++ tensor is
            // still in use.
            let has_own = read(tensor, DEALLOCATOR.0) != read(&class, DEALLOCATOR.0);
            let ((id, at), ours): (_, destructor) =
                if has_own { (DEALLOCATOR, deallocate) } else { (FINALIZER, finalize) };
            if *word(&class, at) != read(&class, id) {
                return Err(PyRuntimeError::new_err(
                    "halomem does not support this build of Python",
                ));
            }
            (
                word(tensor, at) as usize,
                *word(tensor, at).cast::<Option<destructor>>(),
                ours,
                has_own,
            )
        };
        let weak_list = tensor.getattr("__weakrefoffset__")?.extract()?;
        let count_references = py.import("weakref")?.getattr("getweakrefcount")?.unbind();
        Ok(Self { slot, original, ours, has_own_deallocator, weak_list, count_references })
    }

    /// # Safety
    /// The GIL is held, and the object has not been freed.
    unsafe fn may_be_missed(&self, object: *mut PyObject) -> bool {
        // SAFETY: the offset is that of its type. The dictionary is a new reference, or null on failure.
        unsafe {
            let has_any_attribute = || {
                // This may make the dictionary, and a collection must not meet an object that is dying.
                let collects = ffi::PyGC_Disable() != 0;
                let attributes = ffi::PyObject_GenericGetDict(object, std::ptr::null_mut());
                let has_any = !attributes.is_null() && ffi::PyDict_Size(attributes) > 0;
                ffi::Py_XDECREF(attributes);
                if collects {
                    ffi::PyGC_Enable();
                }
                has_any
            };
            ffi::Py_TYPE(object).cast() == api().tensor_type.as_ptr()
                && can_spare()
                && (*object.byte_offset(self.weak_list).cast::<usize>() != 0
                    || singled_out::contains(object)
                    || (shim::calls().has_own_state)(api().tensor_in(object))
                    || (process::is_watching() && has_any_attribute()))
        }
    }

    /// Has autograd hold the tensor itself wherever it is saved, if the script could tell it from a new
    /// object.
    fn spare(&self, tensor: &Bound<'_, PyAny>, minds_references: bool) -> PyResult<()> {
        let py = tensor.py();
        let references: usize = self.count_references.call1(py, (tensor,))?.extract(py)?;
        let original = Original::find(tensor);
        // SAFETY: it is a tensor's object, which is alive, and we hold the GIL.
        unsafe {
            let address = api().tensor_in(tensor.as_ptr());
            if (minds_references && references > original.iter().len())
                || (shim::calls().has_own_state)(address)
                || singled_out::contains(tensor.as_ptr())
                || has_attributes(tensor)?
            {
                (shim::calls().follow_saved)(address);
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for `may_be_missed`, and the object's reference count is above zero during the call.
    unsafe fn before_death(&self, object: *mut PyObject) {
        Python::try_attach(|py| {
            // SAFETY: as above.
            let (tensor, raised) =
                (unsafe { Bound::from_borrowed_ptr(py, object) }, PyErr::take(py));
            self.spare(&tensor, true).unwrap_or_else(|error| error.write_unraisable(py, None));
            raised.into_iter().for_each(|error| error.restore(py));
        });
    }
}

unsafe extern "C" fn finalize(object: *mut PyObject) {
    let Some(watch) = WATCH.get() else { return };
    // SAFETY: Python has made this call, and does not free an object that gains a reference during it.
    unsafe {
        if watch.may_be_missed(object) {
            watch.before_death(object);
            singled_out::remove(object);
        }
        watch.original.inspect(|original| original(object));
    }
}

unsafe extern "C" fn deallocate(object: *mut PyObject) {
    let Some(watch) = WATCH.get() else { return };
    // SAFETY: Python has made this call. An object's first field is its reference count, which is zero now.
    unsafe {
        if watch.may_be_missed(object) {
            let count = object.cast::<u32>();
            count.write_volatile(1);
            watch.before_death(object);
            count.write_volatile(count.read_volatile() - 1);
            if count.read_volatile() > 0 {
                return;
            }
            // PyTorch is about to revive the object of a tensor that is still in use.
            if !(shim::calls().is_shared)(api().tensor_in(object)) {
                singled_out::remove(object);
            }
        }
        watch.original.inspect(|original| original(object));
    }
}

/// Starts to check each tensor's object before it dies. This is never undone, since saved tensors may
/// outlive `disable()`.
#[pyfunction]
pub(super) fn watch_deaths(py: Python<'_>) -> PyResult<()> {
    let new = Watch::new(py)?;
    let watch = WATCH.get_or_init(|| new);
    // SAFETY: Python reads the slot only under the GIL, which we hold.
    unsafe { *(watch.slot as *mut destructor) = watch.ours };
    let callbacks = py.import("gc")?.getattr("callbacks")?;
    callbacks.call_method1("append", (wrap_pyfunction!(before_collection, py)?,)).map(drop)
}

/// Runs `assign` with PyTorch's own deallocator in place. Python refuses to change an object's class between
/// `Tensor` and a subclass while their deallocators differ.
pub(super) fn with_stock_deallocator<T>(_: Python<'_>, assign: impl FnOnce() -> T) -> T {
    let Some(watch) = WATCH.get().filter(|it| it.has_own_deallocator) else { return assign() };
    let slot = watch.slot as *mut Option<destructor>;
    // SAFETY: Python reads the slot only under the GIL, which we hold.
    let before = unsafe { slot.replace(watch.original) };
    let result = assign();
    // SAFETY: as above.
    unsafe { slot.write(before) };
    result
}

/// For `gc.callbacks`.
#[pyfunction]
fn before_collection(phase: &str, details: &Bound<'_, PyAny>) -> PyResult<()> {
    extern "C" fn note(objects: *mut c_void, object: *mut c_void) {
        // SAFETY: it is the list below.
        unsafe { &mut *objects.cast::<Vec<*mut PyObject>>() }.push(object.cast());
    }
    let is_due = phase == "start" && can_spare();
    let Some(watch) = WATCH.get().filter(|_| is_due) else { return Ok(()) };
    let (py, mut objects) = (details.py(), Vec::<*mut PyObject>::new());
    // SAFETY: we hold the GIL, and call no Python until each object that is not dying has been counted.
    let mut tensors: Vec<_> = unsafe {
        (shim::calls().visit_saved)(note, (&raw mut objects).cast());
        objects.retain(|&it| ffi::Py_REFCNT(it) > 0 && watch.may_be_missed(it));
        objects.into_iter().map(|it| Bound::from_borrowed_ptr(py, it)).collect()
    };
    tensors.extend(originals::unfollowed(py));
    // Until 2.10, a collection clears the weak references in stock PyTorch too.
    tensors.iter().try_for_each(|tensor| watch.spare(tensor, !watch.has_own_deallocator))
}
