//! Kernel launches that can be repeated to rebuild a tensor: the script's own Triton kernels, and
//! Inductor's.

use std::hint::black_box;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use super::borrowing::{FILLS, READS};
use super::guards::{guarded, with_gil};
use super::torch_api::api;
use crate::torch::operators::{self, Manner};
use crate::torch::program::Call;
use crate::torch::recording::{self, Recorded};
use crate::torch::storage::Storage;
use crate::torch::table::{Access, Operand, Recording};
use crate::torch::{deferred, process, triton};
use crate::{Addr, Error, Result};

/// The functions of dropped `Relaunch`es. Those may be dropped under the runtime's locks, so their
/// functions wait here until the GIL is held.
static SPENT: Mutex<Vec<Py<PyAny>>> = Mutex::new(Vec::new());

struct Relaunch {
    /// A Python function that launches the kernel on a list of addresses.
    function: Option<Py<PyAny>>,
    /// Whether denormals were flushed to zero at the first launch. That matters for a GPU kernel too, since
    /// the host converts its scalar arguments.
    flushes_denormals: bool,
}

/// Whether this thread flushes denormals to zero. PyTorch has no getter for that.
fn flushes_denormals() -> bool {
    black_box(black_box(f64::MIN_POSITIVE) / 2.0).to_bits() == 0
}

impl Relaunch {
    fn on(&self, addresses: &[Addr]) -> Result<()> {
        let addresses: Vec<u64> = addresses.iter().map(|addr| addr.0).collect();
        let failed = |why: String| Error::backend("launching a kernel again", why);
        let launch = |py: Python<'_>| {
            let differs = flushes_denormals() != self.flushes_denormals;
            let set =
                |to: bool| differs.then(|| api().set_flush_denormal.call1(py, (to,))).transpose();
            set(self.flushes_denormals)?;
            let outcome = self.function.as_ref().map(|it| it.call1(py, (addresses,))).transpose();
            set(!self.flushes_denormals).and(outcome).map(drop)
        };
        let launch = |py: Python<'_>| launch(py).map_err(|error| failed(error.to_string()));
        with_gil(launch).unwrap_or_else(|| Err(failed("Python is shutting down".into())))
    }
}

impl Drop for Relaunch {
    fn drop(&mut self) {
        SPENT.lock().extend(self.function.take());
    }
}

/// Whether it is worth knowing what a launch on this thread writes.
#[pyfunction]
pub(super) fn wants_launches() -> bool {
    recording::is_wanted() || process::open_devices().any(|device| device.is_binding())
}

#[pyfunction]
pub(super) fn is_recording() -> bool {
    recording::is_wanted()
}

#[pyfunction]
pub(super) fn storage_size(tensor: &Bound<'_, PyAny>) -> Option<u64> {
    api().any_storage(tensor).map(|storage| storage.view().size)
}

/// For each pointer among a kernel's arguments, whether it may write there. `None` for a kernel that
/// must not be launched twice.
#[pyfunction]
pub(super) fn pointers_written_by(code: &str) -> Option<Vec<bool>> {
    triton::written_pointers(code)
}

/// Calls a function that launches `kernel`. `uses` has its tensors, and a `compat.Use` for each.
/// `relaunch` repeats the launch on given addresses,
/// and is kept if its `is_repeatable` is true afterwards.
#[pyfunction]
pub(super) fn call_repeatable<'py>(
    kernel: &Bound<'py, PyAny>,
    uses: (Bound<'py, PyList>, Vec<u8>),
    relaunch: Py<PyAny>,
    function: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
    keywords: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    let (tensors, uses) = uses;
    let spent = std::mem::take(&mut *SPENT.lock());
    drop(spent);
    let views: Vec<_> =
        tensors.iter().map(|it| api().any_storage(&it).map(Storage::view)).collect();
    let operands: Vec<_> = std::iter::zip(&views, uses)
        .map(|(view, used)| Operand {
            context: view.as_ref().map_or(0, |view| view.context),
            access: if used == READS { Access::Read } else { Access::Write },
            is_input: true,
            is_filled: used == FILLS,
            requires_grad: false,
        })
        .collect();
    let id = kernel.as_ptr() as u64;
    let records = guarded(|| deferred::begin(id, Manner::Launch, &operands, true))?;
    let launched = function.call(arguments, Some(keywords));
    let is_repeatable = || relaunch.getattr(kernel.py(), "is_repeatable")?.is_truthy(kernel.py());
    let recorded = (records && launched.is_ok() && is_repeatable().unwrap_or(false)).then(|| {
        let relaunch =
            Relaunch { function: Some(relaunch), flushes_denormals: flushes_denormals() };
        let work = views.iter().flatten().map(|view| view.size).sum();
        let call = Call::Launch(Box::new(move |addresses| relaunch.on(addresses)));
        Recorded { call, inverse: None, figures: Recording::of_work(work) }
    });
    guarded(|| Ok(operators::end(&[], recorded)))?;
    launched
}
