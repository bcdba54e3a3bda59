//! Launches of the script's own Triton kernels, which can be made again.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use super::deferring;
use super::guards::{guarded, with_gil};
use super::torch_api::api;
use crate::torch::operators::{self, Manner};
use crate::torch::program::Call;
use crate::torch::recording::{self, Recorded};
use crate::torch::storage::Storage;
use crate::torch::table::{Access, Operand, Recording};
use crate::torch::{process, triton};
use crate::{Addr, Error, Result};

/// A call may be dropped under the runtime's locks, so its function waits here for the GIL.
static SPENT: Mutex<Vec<Py<PyAny>>> = Mutex::new(Vec::new());

/// A function that launches a kernel on a list of addresses.
struct Relaunch(Option<Py<PyAny>>);

impl Relaunch {
    fn on(&self, addresses: &[Addr]) -> Result<()> {
        let addresses: Vec<u64> = addresses.iter().map(|addr| addr.0).collect();
        let failed = |why: String| Error::backend("launching a Triton kernel again", why);
        let launch = |py: Python<'_>| {
            let outcome = self.0.as_ref().map(|it| it.call1(py, (addresses,))).transpose();
            outcome.map(drop).map_err(|error| failed(error.to_string()))
        };
        with_gil(launch).unwrap_or_else(|| Err(failed("Python is shutting down".into())))
    }
}

impl Drop for Relaunch {
    fn drop(&mut self) {
        SPENT.lock().extend(self.0.take());
    }
}

/// Whether it is worth knowing what a launch on this thread writes.
#[pyfunction]
pub(super) fn wants_launches() -> bool {
    recording::is_wanted() || process::open_devices().any(|device| device.is_binding())
}

/// For each pointer among a kernel's arguments, whether it may write there. `None` for a kernel that
/// must not be launched twice.
#[pyfunction]
pub(super) fn pointers_written_by(code: &str) -> Option<Vec<bool>> {
    triton::written_pointers(code)
}

/// Calls a function that launches `kernel`. It `uses` some tensors, each with whether it is written.
/// `relaunch` does the same again, given an address for each one's storage.
#[pyfunction]
pub(super) fn call_triton<'py>(
    kernel: &Bound<'py, PyAny>,
    uses: (Bound<'py, PyList>, Vec<bool>),
    relaunch: Py<PyAny>,
    function: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
    keywords: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    let (tensors, writes) = uses;
    let spent = std::mem::take(&mut *SPENT.lock());
    drop(spent);
    let views: Vec<_> =
        tensors.iter().map(|it| api().any_storage(&it).map(Storage::view)).collect();
    let operands: Vec<_> = std::iter::zip(&views, writes)
        .map(|(view, writes)| Operand {
            context: view.as_ref().map_or(0, |view| view.context),
            access: if writes { Access::Write } else { Access::Read },
            is_input: true,
        })
        .collect();
    let id = kernel.as_ptr() as u64;
    let records = guarded(|| deferring::begin(id, Manner::Operator, &operands, true))?;
    let launched = function.call(arguments, Some(keywords));
    let recorded = (records && launched.as_ref().is_ok_and(|it| it.is(kernel))).then(|| {
        let relaunch = Relaunch(Some(relaunch));
        let work = views.iter().flatten().map(|view| view.size).sum();
        let call = Call::Launch(Box::new(move |addresses| relaunch.on(addresses)));
        Recorded { call, inverse: None, figures: Recording::of_work(work) }
    });
    guarded(|| {
        operators::end(&[], recorded);
        Ok(())
    })?;
    launched
}
