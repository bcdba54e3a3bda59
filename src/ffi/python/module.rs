//! The module `halomem._native`. `python/halomem/_native.pyi` describes it.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use super::guards::{HeldGil, guarded, holds_gil, message_for, with_gil, without_gil};
use super::{
    allocator, borrowing, builtins, classes, compiled, deferring, labels, launches, notices,
    originals, recomputing, resting, saved, saved_attributes, settings, singled_out, sites,
    terminating, torch_api, traces, weak_references,
};
use crate::backend;
use crate::policy::Registry;
use crate::torch::gil::{GIL, Gil};
use crate::torch::{binding, extensions, process, shim, steps};
use crate::{Bytes, Error, Result, Runtime, Topology};

pyo3::create_exception!(
    halomem,
    HalomemError,
    PyRuntimeError,
    "halomem can't start as it was asked to. The message says why and what to change."
);

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        if !error.is_out_of_memory() {
            return HalomemError::new_err(error.to_string());
        }
        let message = message_for(&error);
        let raise = |py: Python<'_>| -> PyResult<PyErr> {
            Ok(PyErr::from_value(py.import("torch")?.call_method1("OutOfMemoryError", (message,))?))
        };
        Python::attach(raise).unwrap_or_else(|failed| failed)
    }
}

/// Refuses a machine whose cards are all too old. Any other card is checked at its first use.
fn check_cards() -> Result<()> {
    let Ok(nvml) = nvml_wrapper::Nvml::init() else { return Ok(()) };
    let verdict = |index| {
        let device = nvml.device_by_index(index).ok()?;
        let capability = device.cuda_compute_capability().ok()?;
        Some(backend::check_capability(&device.name().ok()?, (capability.major, capability.minor)))
    };
    let verdicts = (0..nvml.device_count().unwrap_or(0)).filter_map(verdict);
    verdicts.reduce(Result::or).unwrap_or(Ok(()))
}

fn with_runtime<T: Send>(
    py: Python<'_>,
    device: usize,
    work: impl FnOnce(&Runtime) -> Result<T> + Send,
) -> Result<T> {
    py.detach(|| guarded(|| work(&process::device(device)?.runtime)))
}

#[pymodule(gil_used = true)]
mod _native {
    use super::*;
    #[pymodule_export]
    use super::{
        HalomemError,
        borrowing::{call_kernel, call_reader, fix_address, fix_in_fast},
        builtins::{unwrap_builtins, wrap_builtin, wrap_setter, wrap_singling_out},
        classes::wrap_class_setter,
        compiled::{call_allocator, call_graph},
        deferring::{
            conceal_on_the_cpu, materialize_all, note_library, pieces_postponed, run_postponed,
            set_postponing,
        },
        labels::{can_move, describe, is_binding, is_tracing, label, on_first_period},
        launches::{
            call_repeatable, is_recording, pointers_written_by, storage_size, wants_launches,
        },
        notices::{on_notice, take_notices},
        originals::saved_tensors,
        recomputing::{is_short_of_room_for, pack_recomputed},
        resting::{is_resting, on_waking},
        saved::{Packed, adopt_hooks, ask_for_each_saved, pack, unpack, unpack_as_it_is},
        saved_attributes::wrap_saved_attributes,
        settings::{Settings, check_trace, launched_rank, lift_budget, survey},
        singled_out::wrap_cdata,
        sites::name_sites_with,
        terminating::summarise_on_sigterm,
        traces::{replay, train},
        weak_references::watch_deaths,
    };

    #[pymodule_export]
    use crate::ffi::python::kernel_heap::{KernelHeap, kernel_header};

    #[pymodule_export]
    use crate::ffi::python::simulation::SimulatedGpus;

    #[pymodule_export]
    use crate::ffi::python::reports::{
        analyse, curve, flush_trace, timeline, with_recording, with_trace,
    };

    /// Refuses a machine that halomem can't work on, without starting CUDA.
    #[pyfunction]
    fn check_machine(uses_cuda: bool) -> Result<()> {
        backend::check_platform()?;
        if uses_cuda { backend::check_driver().and_then(|()| check_cards()) } else { Ok(()) }
    }

    #[pyfunction]
    fn load_shim(py: Python<'_>, path: PathBuf, pytorch: Vec<PathBuf>) -> PyResult<()> {
        torch_api::load(py)?;
        pytorch.into_iter().for_each(extensions::trust);
        Ok(shim::load(&path, &allocator::CALLS)?)
    }

    #[pyfunction]
    fn install_allocator() -> Result<()> {
        binding::join_the_job();
        let with = |work: &mut dyn FnMut()| _ = with_gil(|_| work());
        let hold = || Some(Box::new(HeldGil::take()?) as _);
        GIL.get_or_init(|| Gil { with, without: without_gil, hold, is_held: holds_gil });
        shim::install()
    }

    /// For the self-test: a tensor's address and size, the number of its storage's users, and whether only
    /// this tensor can reach the storage.
    #[pyfunction]
    fn inspect_storage(tensor: &Bound<'_, PyAny>) -> Option<(u64, u64, u32, bool)> {
        let storage = torch_api::api().storage(tensor)?;
        let (view, claimed) = (storage.view(), storage.claim(storage.view().context));
        let counter = claimed.user_counter();
        Some((view.data, view.size, counter.users(), counter.is_only_reached_by(1)))
    }

    #[pyfunction]
    fn expect_nccl(py: Python<'_>) -> Result<()> {
        py.detach(|| guarded(process::expect_nccl))
    }

    #[pyfunction]
    fn is_forked() -> bool {
        process::is_forked()
    }

    #[pyfunction]
    fn share_host(ranks: NonZeroU64) -> bool {
        process::share_host(ranks)
    }

    #[pyfunction]
    fn open_devices() -> Vec<usize> {
        process::open_devices().map(|device| device.index).collect()
    }

    #[pyfunction]
    fn step(py: Python<'_>) -> Result<()> {
        terminating::handle_unless_handled();
        py.detach(|| guarded(steps::end))
    }

    #[pyfunction]
    fn stats(py: Python<'_>, device: usize) -> PyResult<Bound<'_, PyAny>> {
        Ok(pythonize::pythonize(py, &with_runtime(py, device, |runtime| Ok(runtime.stats()))?)?)
    }

    /// The piece size for an operator on lists that allocates `new` bytes, or `None` to run it whole.
    #[pyfunction]
    fn piece_size(new: u64) -> Option<u64> {
        process::open_devices().filter_map(|device| Some(device.piece_size(Bytes(new))?.0)).min()
    }

    /// Has `policy` score the gaps of each pass that is new since the last call.
    #[pyfunction]
    fn consult(device: usize, policy: &Bound<'_, PyAny>) -> PyResult<()> {
        let device = process::device(device)?;
        let ranking_requests = std::mem::take(&mut *device.ranking_requests.lock());
        for request in ranking_requests {
            let gaps = pythonize::pythonize(policy.py(), &request.candidates)?;
            for (index, candidate) in request.candidates.iter().enumerate() {
                let site = candidate.site.map(|site| device.runtime.site_name(site));
                gaps.get_item(index)?.set_item("site", site.unwrap_or_default())?;
            }
            let (answer, count) = (policy.call1((gaps,))?, request.candidates.len());
            let refuse = |returned: &dyn std::fmt::Display| {
                PyValueError::new_err(format!(
                    "the policy must return one number for each of its {count} gaps, but it returned \
                     {returned}"
                ))
            };
            let scores = answer.try_iter().map_err(|_| refuse(&answer))?;
            let scores: Vec<f64> = scores.map(|score| score?.extract()).collect::<PyResult<_>>()?;
            if scores.len() != count {
                return Err(refuse(&format_args!("{} numbers", scores.len())));
            }
            if scores.iter().any(|score| score.is_nan()) {
                return Err(refuse(&"a NaN"));
            }
            _ = request.scores.set(scores);
        }
        Ok(())
    }

    #[pyfunction]
    fn finish(py: Python<'_>, device: usize) -> Result<String> {
        with_runtime(py, device, |runtime| {
            runtime.finish();
            Ok(runtime.stats().to_string())
        })
    }

    #[pyfunction]
    fn delay_copies(device: usize, write_back: Duration, fetch: Duration) -> Result<()> {
        process::device(device).map(|device| device.runtime.delay_copies(write_back, fetch))
    }

    #[pyfunction]
    fn format_size(bytes: u64) -> String {
        Bytes(bytes).to_string()
    }

    #[pyfunction]
    fn policies() -> Vec<String> {
        Registry::default().names().map(String::from).collect()
    }

    #[pyfunction]
    fn topology(py: Python<'_>) -> PyResult<(String, Bound<'_, PyAny>)> {
        let topology = guarded(|| Ok(Topology::discover()))?;
        Ok((topology.to_string(), pythonize::pythonize(py, &topology)?))
    }
}
