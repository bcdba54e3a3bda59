//! The C++ extensions that are loaded, and whether one is running on this thread.
//!
//! An extension can read a tensor's address through `const_data_ptr()`, which nothing reports, and
//! then allocate before it launches its kernel. So no storage is switched beneath one.
//!
//! Most get their tensors through pybind11, which tells us of each, and those are fixed. Nothing tells
//! when any other, a *blind* one, runs. So while the script has a second thread, that may be taking the
//! address of any storage.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::libraries::{self, Import, Library};
use crate::{Error, Result};

const DEEPEST_STACK: usize = 1024;
// Parts of the names of PyTorch's functions that work on tensors, that get the tensor in a Python
// object or give a class's methods their arguments, and that define operators.
const TENSORS: [&str; 2] = ["2at6Tensor", "TensorImpl"];
const UNWRAPPING: [&str; 3] = ["THPVariable", "type_casterIN2at6Tensor", "registerCustomClass"];
const DEFINING: [&str; 2] = ["5torch7Library", "17RegisterOperators"];
const UNWRAPPING_AN_ARGUMENT: &str = "type_casterIN2at6TensorEvE4loadENS_6handleEb";
/// Only code that unwraps tensors by itself needs their Python class.
const CHECKING_A_TENSOR: &str = "THPVariableClass";
/// The folders of PyTorch's own packages. Their operators read nothing but their arguments, which are
/// watched, so they are no extensions unless they take tensors past the dispatcher.
const SIBLINGS: [&str; 3] = ["/torchvision", "/torchaudio/lib", "/torchao"];

/// The type of the function with that name. It says whether the Python object was a tensor.
pub(crate) type Unwrap =
    unsafe extern "C-unwind" fn(caster: *mut c_void, object: *mut c_void, converts: bool) -> bool;

struct Extensions {
    /// PyTorch's own folder, and our shim.
    trusted: Vec<PathBuf>,
    /// How many libraries had been loaded at the last look.
    loads: u64,
    code: Vec<Range<usize>>,
    has_plain: bool,
}

static EXTENSIONS: Mutex<Extensions> =
    Mutex::new(Extensions { trusted: Vec::new(), loads: 0, code: Vec::new(), has_plain: false });
static HAS_BLIND: AtomicBool = AtomicBool::new(false);
/// The threads beside the main one that may call an extension.
static THREADS: AtomicIsize = AtomicIsize::new(0);

/// Says that the library at this path, or any beneath it, does not count as an extension.
pub(crate) fn trust(path: PathBuf) {
    EXTENSIONS.lock().trusted.extend(path.canonicalize());
}

/// Whether any is loaded. It could read a tensor that it has kept, with nothing to report that.
pub(super) fn are_loaded() -> bool {
    let extensions = &mut *EXTENSIONS.lock();
    extensions.look();
    !extensions.code.is_empty()
}

/// Whether any loaded extension may be handed tensors directly, bypassing PyTorch's dispatcher.
pub(super) fn are_any_plain() -> bool {
    let extensions = &mut *EXTENSIONS.lock();
    extensions.look();
    extensions.has_plain
}

pub(crate) fn count_threads(more: isize) {
    THREADS.fetch_add(more, Ordering::SeqCst);
}

/// Whether a blind extension may be running on another thread. Whoever makes that so takes each storage
/// table's lock before the extension runs.
#[inline]
pub(super) fn may_run_unseen() -> bool {
    HAS_BLIND.load(Ordering::SeqCst) && THREADS.load(Ordering::SeqCst) > 0
}

/// Whether an extension's code is on this thread's stack. Unwinds only if one has been loaded.
pub(super) fn is_on_the_stack() -> bool {
    let extensions = &mut *EXTENSIONS.lock();
    extensions.look();
    if extensions.code.is_empty() {
        return false;
    }
    let mut frames = [std::ptr::null_mut(); DEEPEST_STACK];
    // SAFETY: the buffer holds as many frames as it is said to.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), DEEPEST_STACK as c_int) };
    let is_theirs =
        |frame: &*mut c_void| extensions.code.iter().any(|it| it.contains(&frame.addr()));
    frames[..count as usize].iter().any(is_theirs)
}

impl Extensions {
    fn look(&mut self) {
        let loads = libraries::loads();
        if std::mem::replace(&mut self.loads, loads) == loads {
            return;
        }
        self.code.clear();
        let (mut unwraps, mut libraries_of_tensors) = (false, Vec::new());
        libraries::for_each(&mut |library| {
            if (library.needs("libtorch") || library.needs("libc10")) && !self.trusts(library) {
                let names = String::from_utf8_lossy(library.names());
                let has = |parts: &[&str]| parts.iter().any(|it| names.contains(it));
                let is_plain = has(&UNWRAPPING) || (has(&TENSORS) && !has(&DEFINING));
                let path = library.path().to_string_lossy();
                let (folder, file) = path.rsplit_once('/').unwrap_or(("", &path));
                let uses_pybind = has(&[UNWRAPPING_AN_ARGUMENT]);
                unwraps |= has(&[CHECKING_A_TENSOR]);
                if is_plain && !uses_pybind {
                    libraries_of_tensors.push(file.to_owned());
                }
                if is_plain || !SIBLINGS.iter().any(|it| folder.ends_with(it)) {
                    self.has_plain |= is_plain;
                    self.code.extend(library.segments(libc::PT_LOAD));
                }
            }
            true
        });
        // One that another library is linked to gets its tensors from there, and not from Python.
        libraries::for_each(&mut |library| {
            libraries_of_tensors.retain(|file| !library.needs(file));
            !libraries_of_tensors.is_empty()
        });
        HAS_BLIND.store(unwraps || !libraries_of_tensors.is_empty(), Ordering::SeqCst);
    }

    fn trusts(&self, library: Library<'_>) -> bool {
        let path = std::fs::canonicalize(&*library.path().to_string_lossy());
        path.is_ok_and(|path| self.trusted.iter().any(|trusted| path.starts_with(trusted)))
    }
}

/// Has the extensions that are loaded now call `ours` for each tensor that pybind11 hands them. That has to
/// call the function whose address is then in `original`.
pub(crate) fn hear_of_arguments(ours: Unwrap, original: &AtomicUsize) -> Result<()> {
    let (mut extensions, mut imports) = (EXTENSIONS.lock(), Vec::new());
    extensions.look();
    libraries::for_each(&mut |library| {
        if library.needs("libtorch_python") && !extensions.trusts(library) {
            imports.extend(library.imports(UNWRAPPING_AN_ARGUMENT));
        }
        true
    });
    drop(extensions);
    // SAFETY: the name says that it has this type.
    let redirect = |it: &Import| unsafe { it.redirect(ours as usize, original) };
    imports.iter().try_for_each(redirect).map_err(|it| Error::backend("watching an extension", it))
}
