//! The C++ extensions that are loaded, and whether one is behind a call that PyTorch gets.
//!
//! An extension may keep any address that it takes, so the shim asks here who takes each. Nothing tells
//! when the address of a bare storage is read. So asking a tensor for its storage counts as that, and no
//! storage is switched beneath an extension.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::LazyLock;

use parking_lot::Mutex;

use super::libraries::{self, Library};
use super::shim;
use super::table::Taker;

// Parts of the names of PyTorch's functions that work on tensors, that get the tensor in a Python
// object or give a class's methods their arguments, and that define operators.
const TENSORS: [&str; 2] = ["2at6Tensor", "TensorImpl"];
const UNWRAPPING: [&str; 3] = ["THPVariable", "type_casterIN2at6Tensor", "registerCustomClass"];
const DEFINING: [&str; 2] = ["5torch7Library", "17RegisterOperators"];
/// Likewise of those that get the storage in a Python object.
const UNWRAPPING_A_STORAGE: [&str; 2] = ["THPStorage", "5torch13createStorage"];
/// Likewise of those that find a default generator, or draw from one.
const DRAWING: [&str; 4] =
    ["getDefaultCPUGenerator", "getDefaultCUDAGenerator", "CPUGeneratorImpl", "CUDAGeneratorImpl"];
/// The folders of PyTorch's own packages. Their operators read nothing but their arguments, which are
/// watched, so they are no extensions unless they take tensors past the dispatcher.
const SIBLINGS: [&str; 3] = ["/torchvision", "/torchaudio/lib", "/torchao"];
/// The other extensions that are known to keep no address, by the name of their file or of its folder.
/// They draw random numbers only with the GIL held.
const BORROWERS: [&str; 2] = ["flash_attn_2_cuda", "flash_attn_3"];
/// The library through which ctypes calls. A function that ends in a call of PyTorch's leaves no frame of
/// its own, so this one stands in for it.
const FOREIGN_CALLS: &str = "/libffi";
const OPERATORS: [&str; 3] = ["/libc10.so", "/libtorch_cpu.so", "/libtorch_cuda.so"];

struct Extensions {
    /// PyTorch's own folders.
    trusted: Vec<PathBuf>,
    /// The user's additions to `BORROWERS`.
    borrowers: Vec<String>,
    /// How many libraries had been loaded at the last look.
    loads: u64,
    code: Vec<(Range<usize>, Taker)>,
    foreign_calls: Vec<Range<usize>>,
    /// PyTorch's bindings for Python.
    bindings: Vec<Range<usize>>,
    has_plain: bool,
    /// Whether Python can hand one a bare storage.
    takes_storages: bool,
    changes_settings: bool,
    draws: bool,
}

static EXTENSIONS: Mutex<Extensions> = Mutex::new(Extensions {
    trusted: Vec::new(),
    borrowers: Vec::new(),
    loads: 0,
    code: Vec::new(),
    foreign_calls: Vec::new(),
    bindings: Vec::new(),
    has_plain: false,
    takes_storages: false,
    changes_settings: false,
    draws: false,
});

/// Code that is never unloaded. It makes nearly all calls of the accessors, several for each operator, so
/// those need no look at what has been loaded since.
#[derive(Default)]
struct Lasting {
    /// The interpreter's and halomem's. What that asks of PyTorch is for no extension.
    own: Vec<Range<usize>>,
    /// That of PyTorch's operators.
    operators: Vec<Range<usize>>,
}

static LASTING: LazyLock<Lasting> = LazyLock::new(|| {
    let own = [shim::calls().install as usize, trust as *const () as usize];
    let mut lasting = Lasting::default();
    libraries::for_each(&mut |library| {
        let code = || library.segments(libc::PT_LOAD);
        let path = library.path().to_string_lossy();
        let is_interpreter = path.is_empty() || path.contains("/libpython");
        if is_interpreter || code().any(|it| own.iter().any(|own| it.contains(own))) {
            lasting.own.extend(code());
        } else if OPERATORS.iter().any(|it| path.ends_with(it)) {
            lasting.operators.extend(code());
        }
        true
    });
    lasting
});

fn is_in(code: &[Range<usize>], address: usize) -> bool {
    code.iter().any(|it| it.contains(&address))
}

/// Whether a symbol names a setter of PyTorch's global settings, such as those in `shim/releases.h`.
fn is_a_setter(symbol: &str) -> bool {
    let is_of_the_context = symbol.starts_with("_ZN2at7Context");
    let is_of_a_workspace = symbol.starts_with("_ZN2at4cuda") && symbol.contains("WorkspaceSize");
    (is_of_the_context || is_of_a_workspace) && symbol.contains("set")
}

/// Says that the libraries beneath this path do not count as extensions.
pub(crate) fn trust(path: PathBuf) {
    EXTENSIONS.lock().trusted.extend(path.canonicalize());
}

pub(super) fn add_borrowers(names: &[String]) {
    let extensions = &mut *EXTENSIONS.lock();
    (extensions.borrowers, extensions.loads) = (names.to_vec(), 0);
}

fn with_extensions<T>(work: impl FnOnce(&Extensions) -> T) -> T {
    let extensions = &mut *EXTENSIONS.lock();
    extensions.look();
    work(extensions)
}

/// Whether any is loaded.
pub(super) fn are_loaded() -> bool {
    with_extensions(|it| !it.code.is_empty())
}

/// Whether any loaded extension may be handed tensors directly, bypassing PyTorch's dispatcher.
pub(super) fn are_any_plain() -> bool {
    with_extensions(|it| it.has_plain)
}

/// Whether one that may keep addresses can be handed a storage's Python object.
pub(super) fn take_storages() -> bool {
    with_extensions(|it| it.takes_storages)
}

/// Whether any loaded extension can call a function that changes a global setting of PyTorch's.
pub(super) fn can_change_settings() -> bool {
    with_extensions(|it| it.changes_settings)
}

/// Whether any loaded extension may use a random generator without holding the GIL.
pub(crate) fn can_draw() -> bool {
    with_extensions(|it| it.draws)
}

/// Whether an extension's code is on this thread's stack. Unwinds only if one has been loaded.
pub(super) fn is_on_the_stack() -> bool {
    with_extensions(|it| !it.code.is_empty() && find_in_stack(|at| it.extension_at(at)).is_some())
}

/// On whose behalf the code at `caller`, a return address on this thread's stack, takes a tensor's address.
/// If it only `takes_storage`, as PyTorch does for every view, the stack is not unwound.
pub(crate) fn find_taker(caller: usize, takes_storage: bool) -> Taker {
    if is_in(&LASTING.own, caller) || (takes_storage && is_in(&LASTING.operators, caller)) {
        return Taker::PyTorch;
    }
    let find = |it: &Extensions| {
        if it.code.is_empty() {
            return None;
        }
        if takes_storage {
            let is_handed_on = it.takes_storages && is_in(&it.bindings, caller);
            return it.extension_at(caller).or(is_handed_on.then_some(Taker::Extension));
        }
        let mut has_met_caller = false;
        let beyond = |address| {
            has_met_caller |= address == caller;
            has_met_caller.then(|| it.taker_at(address)).flatten()
        };
        it.taker_at(caller).or_else(|| find_in_stack(beyond))
    };
    with_extensions(find).unwrap_or(Taker::PyTorch)
}

/// The first answer that `ask` gives for a return address on this thread's stack, from the innermost on.
fn find_in_stack(mut ask: impl FnMut(usize) -> Option<Taker>) -> Option<Taker> {
    type Visit<'a> = &'a mut dyn FnMut(usize) -> bool;
    type Step = unsafe extern "C" fn(frame: *mut c_void, visit: *mut c_void) -> c_int;
    unsafe extern "C" {
        fn _Unwind_Backtrace(step: Step, visit: *mut c_void) -> c_int;
        fn _Unwind_GetIP(frame: *mut c_void) -> usize;
    }
    unsafe extern "C" fn step(frame: *mut c_void, visit: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes a valid frame, and `visit` is the one below. It stops unless it gets zero.
        unsafe { (*visit.cast::<Visit<'_>>())(_Unwind_GetIP(frame)) }.into()
    }
    let mut answer = None;
    let mut visit: Visit<'_> = &mut |address| {
        answer = ask(address);
        answer.is_some()
    };
    // SAFETY: the callback uses its argument as what it is.
    unsafe { _Unwind_Backtrace(step, (&raw mut visit).cast()) };
    answer
}

impl Extensions {
    fn extension_at(&self, address: usize) -> Option<Taker> {
        self.code.iter().find(|it| it.0.contains(&address)).map(|it| it.1)
    }

    /// `None` for code that works on behalf of its caller, such as PyTorch's.
    fn taker_at(&self, address: usize) -> Option<Taker> {
        self.extension_at(address)
            .or_else(|| is_in(&LASTING.own, address).then_some(Taker::PyTorch))
            .or_else(|| is_in(&self.foreign_calls, address).then_some(Taker::Extension))
    }

    fn look(&mut self) {
        let loads = libraries::loads();
        if std::mem::replace(&mut self.loads, loads) == loads {
            return;
        }
        (self.code, self.foreign_calls, self.bindings) = Default::default();
        let own = &LASTING.own;
        libraries::for_each(&mut |library| {
            let code = || library.segments(libc::PT_LOAD);
            let path = library.path().to_string_lossy();
            if code().any(|it| own.contains(&it)) {
                return true;
            }
            if path.contains(FOREIGN_CALLS) {
                self.foreign_calls.extend(code());
            } else if path.ends_with("/libtorch_python.so") {
                self.bindings.extend(code());
            } else if (library.needs("libtorch") || library.needs("libc10"))
                && !self.trusts(library)
            {
                let names = String::from_utf8_lossy(library.names());
                let has = |parts: &[&str]| parts.iter().any(|it| names.contains(it));
                let is_plain = has(&UNWRAPPING)
                    || has(&UNWRAPPING_A_STORAGE)
                    || (has(&TENSORS) && !has(&DEFINING));
                let (folder, file) = path.rsplit_once('/').unwrap_or(("", &path));
                let is_sibling = SIBLINGS.iter().any(|it| folder.ends_with(it));
                let is_named = |name: &str| {
                    [file.split('.').next(), folder.rsplit('/').next()].contains(&Some(name))
                };
                let mut borrowers =
                    BORROWERS.into_iter().chain(self.borrowers.iter().map(|it| &**it));
                let borrows = is_sibling || borrowers.any(is_named);
                let taker = if borrows { Taker::Borrower } else { Taker::Extension };
                if is_plain || !is_sibling {
                    self.has_plain |= is_plain;
                    self.takes_storages |= !borrows && has(&UNWRAPPING_A_STORAGE);
                    self.changes_settings |= names.split('\0').any(is_a_setter);
                    self.draws |= has(&DRAWING) && !BORROWERS.into_iter().any(is_named);
                    self.code.extend(code().map(|it| (it, taker)));
                }
            }
            true
        });
    }

    fn trusts(&self, library: Library<'_>) -> bool {
        let path = std::fs::canonicalize(&*library.path().to_string_lossy());
        path.is_ok_and(|path| self.trusted.iter().any(|trusted| path.starts_with(trusted)))
    }
}
