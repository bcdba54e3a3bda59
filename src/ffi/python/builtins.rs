//! The built-in functions that give Python an address, read through one, single out a tensor, or change a
//! global setting.
//!
//! The barrier misses some uses of an address, and misses all of them while a collective, or an operator on
//! another thread, has disarmed it. The functions are wrapped by patching their C method definitions, so that
//! Python and Dynamo still see the same function objects.

use std::ffi::CStr;
use std::mem::{MaybeUninit, transmute};
use std::ptr::{NonNull, null_mut};
use std::sync::OnceLock;

use pyo3::ffi::{self, PyMethodDef, PyMethodDefPointer, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyType};

use super::guards::guarded;
use super::torch_api::api;
use super::{singled_out, strangers};
use crate::torch::operators::{self, Manner};
use crate::torch::table::{Access, Operand};
use crate::torch::{deferred, outdated, process};
use crate::{Error, Result};

/// What a built-in does that the runtime has to hear of.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    GivesAddress,
    Reads,
    SinglesOut,
    ChangesSetting,
}

/// Each of Python's calling conventions passes at most four words, all in registers, so one signature can
/// pass on a call of any of them.
type Function = unsafe extern "C" fn(*mut PyObject, *mut PyObject, Word, Word) -> *mut PyObject;
type Word = MaybeUninit<usize>;

struct Wrapped {
    /// The original definition, and its place in a table of methods.
    original: PyMethodDef,
    place: *mut PyMethodDef,
    is_method: bool,
    effect: Effect,
}

// SAFETY: definitions last as long as the process, and are used only under the GIL.
unsafe impl Send for Wrapped {}
// SAFETY: as above.
unsafe impl Sync for Wrapped {}

macro_rules! wrappers {
    ($($index:literal)*) => { &[$(wrapper::<$index>),*] };
}

/// A C function can't capture state, so each wrapped built-in gets its own instance of the wrapper.
const WRAPPERS: &[Function] = wrappers!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23
    24 25 26 27 28 29 30 31 32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47
    48 49 50
);
static WRAPPED: [OnceLock<Wrapped>; WRAPPERS.len()] = [const { OnceLock::new() }; WRAPPERS.len()];

unsafe extern "C" fn wrapper<const INDEX: usize>(
    owner: *mut PyObject,
    arguments: *mut PyObject,
    third: Word,
    fourth: Word,
) -> *mut PyObject {
    let Some(wrapped) = WRAPPED[INDEX].get() else { return null_mut() };
    // SAFETY: Python has made this call, as the original's flags ask for.
    let original = || unsafe {
        transmute::<PyMethodDefPointer, Function>(wrapped.original.ml_meth)(
            owner, arguments, third, fourth,
        )
    };
    let outcome = match wrapped.effect {
        _ if process::is_forked() => return original(),
        Effect::ChangesSetting => guarded(|| Ok(outdated::around_change(original))),
        Effect::SinglesOut => {
            // SAFETY: as above.
            unsafe {
                wrapped.subject(owner, arguments).inspect(|it| singled_out::add(it.as_ptr()))
            };
            return original();
        }
        // SAFETY: as above.
        _ => unsafe { wrapped.use_address(owner, arguments, &original) },
    };
    outcome.unwrap_or_else(|error| {
        Python::attach(|py| PyErr::from(error).restore(py));
        null_mut()
    })
}

impl Wrapped {
    /// The object that a call is about: a method's owner, or a function's first argument.
    ///
    /// # Safety
    /// The GIL is held, and the arguments are those for the original.
    unsafe fn subject(
        &self,
        owner: *mut PyObject,
        arguments: *mut PyObject,
    ) -> Option<NonNull<PyObject>> {
        if self.is_method || self.original.ml_flags & ffi::METH_VARARGS == 0 {
            return NonNull::new(if self.is_method { owner } else { arguments });
        }
        // SAFETY: with that flag, the arguments are a tuple.
        unsafe { (ffi::PyTuple_Size(arguments) > 0).then(|| ffi::PyTuple_GetItem(arguments, 0)) }
            .and_then(NonNull::new)
    }

    /// # Safety
    /// The GIL is held, and the arguments are those for the original.
    unsafe fn use_address(
        &self,
        owner: *mut PyObject,
        arguments: *mut PyObject,
        original: &dyn Fn() -> *mut PyObject,
    ) -> Result<*mut PyObject> {
        let only_reads = self.effect == Effect::Reads;
        let context = Python::try_attach(|py| {
            // SAFETY: as above, and the caller keeps it alive.
            let subject =
                unsafe { Bound::from_borrowed_ptr(py, self.subject(owner, arguments)?.as_ptr()) };
            // A `__torch_function__` may keep an address, and will come here again if it calls the original.
            if only_reads && api().has_torch_function(&subject).unwrap_or(true) {
                return None;
            }
            Some(api().any_storage(&subject)?.view().context)
        });
        let Some(context) = context.flatten() else { return Ok(original()) };
        guarded(|| {
            let context = deferred::materialize(context)?;
            if !only_reads && strangers::is_a_stranger_inside() {
                return operators::keep(context).map(|()| original());
            }
            if !only_reads {
                return operators::expose_unless_borrowed(context).map(|()| original());
            }
            let operand = Operand::new(context, Access::Read);
            operators::begin(0, Manner::Reader, &[operand], false)?;
            let result = original();
            operators::end(&[], None);
            Ok(result)
        })
    }
}

/// The C definition of a class's method or a module's function.
fn definition(owner: &Bound<'_, PyAny>, name: &str) -> Option<*mut PyMethodDef> {
    if !owner.is_instance_of::<PyType>() {
        let function = owner.getattr(name).ok().filter(|it| it.is_instance_of::<PyCFunction>())?;
        // SAFETY: in a built-in function, the pointer to its definition follows the object's header.
        return Some(unsafe { *function.as_ptr().add(1).cast() });
    }
    // SAFETY: the class is alive, and its table ends in an entry with no name.
    unsafe {
        let mut entry: *mut PyMethodDef =
            ffi::PyType_GetSlot(owner.as_ptr().cast(), ffi::Py_tp_methods).cast();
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
pub(super) fn wrap_builtin(owner: &Bound<'_, PyAny>, name: &str, only_reads: bool) -> Result<()> {
    wrap(owner, name, if only_reads { Effect::Reads } else { Effect::GivesAddress })
}

/// Wraps a module's built-in that changes a global setting.
#[pyfunction]
pub(super) fn wrap_setter(module: &Bound<'_, PyAny>, name: &str) -> Result<()> {
    wrap(module, name, Effect::ChangesSetting)
}

/// Wraps a built-in that singles out the tensor that it is given. This is never undone, since saved tensors may
/// outlive `disable()`.
#[pyfunction]
pub(super) fn wrap_singling_out(owner: &Bound<'_, PyAny>, name: &str) -> Result<()> {
    wrap(owner, name, Effect::SinglesOut)
}

fn wrap(owner: &Bound<'_, PyAny>, name: &str, effect: Effect) -> Result<()> {
    let Some(place) = definition(owner, name) else { return Ok(()) };
    // SAFETY: it is a definition, which nothing else changes.
    let (original, is_method) = (unsafe { *place }, owner.is_instance_of::<PyType>());
    let is_ours = |slot: &OnceLock<Wrapped>| slot.get().is_none_or(|it| it.place == place);
    let is_known = original.ml_flags & ffi::METH_FASTCALL == 0 || effect == Effect::ChangesSetting;
    let Some(index) = WRAPPED.iter().position(is_ours).filter(|_| is_known) else {
        return Err(Error::Config(format!("PyTorch's {name} can't be watched in this release")));
    };
    WRAPPED[index].get_or_init(|| Wrapped { original, place, is_method, effect });
    // SAFETY: the tables are writable, and Python reads them only under the GIL, which we hold.
    unsafe { (*place).ml_meth = transmute::<Function, PyMethodDefPointer>(WRAPPERS[index]) };
    Ok(())
}

#[pyfunction]
pub(super) fn unwrap_builtins() {
    for wrapped in
        WRAPPED.iter().filter_map(OnceLock::get).filter(|it| it.effect != Effect::SinglesOut)
    {
        // SAFETY: as in `wrap_builtin`.
        unsafe { (*wrapped.place).ml_meth = wrapped.original.ml_meth };
    }
}
