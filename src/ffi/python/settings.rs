//! The settings that a job starts with.

use std::path::PathBuf;
use std::sync::atomic::Ordering;

use pyo3::prelude::*;

use super::guards::guarded;
use crate::backend;
use crate::lifetime::Model;
use crate::policy::Registry;
use crate::runtime::check_budget;
use crate::torch::{budgets, process};
use crate::trace::Recorder;
use crate::{BackendKind, Bytes, Config, Result, Size};

/// A checked configuration: the arguments over the environment over the file.
#[pyclass(frozen, module = "halomem._native")]
pub(super) struct Settings(pub Config);

#[pymethods]
impl Settings {
    #[new]
    #[pyo3(signature = (*, config=None, budget=None, host_budget=None, policy=None, backend=None, trace=None, model=None))]
    fn new(
        config: Option<PathBuf>,
        budget: Option<&str>,
        host_budget: Option<&str>,
        policy: Option<&str>,
        backend: Option<&str>,
        trace: Option<PathBuf>,
        model: Option<PathBuf>,
    ) -> Result<Self> {
        let from_env = || std::env::var_os("HALOMEM_CONFIG").filter(|path| !path.is_empty());
        let file = config.or_else(|| from_env().map(PathBuf::from));
        let mut config = file.map_or_else(|| Ok(Config::default()), Config::load)?.with_env()?;
        if let Some(budget) = budget {
            config = config.with_budget(budget.parse()?);
        }
        if let Some(budget) = host_budget {
            config = config.with_host_budget(budget.parse()?);
        }
        if let Some(policy) = policy {
            config = config.with_policy(policy);
        }
        if let Some(backend) = backend {
            config = config.with_backend(backend.parse()?);
        }
        Registry::default().build(&config)?;
        with_trace_and_model(config, trace, model).map(Self)
    }

    #[getter]
    fn backend(&self) -> &'static str {
        match self.0.backend {
            BackendKind::Auto => "auto",
            BackendKind::Cuda => "cuda",
            BackendKind::Cpu => "cpu",
        }
    }

    #[getter]
    fn rules<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(py, &self.0.rules)?)
    }

    #[getter]
    fn trace(&self) -> Option<PathBuf> {
        self.0.pool.trace.clone()
    }

    #[getter]
    fn summary(&self) -> bool {
        self.0.summary
    }

    /// Whether the settings name a budget for this backend.
    fn has_budget(&self, backend: &str) -> Result<bool> {
        Ok(self.budget(backend)?.is_some())
    }

    /// Gives these settings' budget to the running process.
    /// Returns the bytes of the tensors that can't move.
    fn change_budget(&self, py: Python<'_>, backend: &str) -> Result<u64> {
        let budget = self.budget(backend)?;
        py.detach(|| guarded(|| Ok(budgets::change(budget)?.0)))
    }

    /// Makes these the process's settings. False if a runtime has started with others.
    fn apply(&self, backend: &str, has_python_policy: bool) -> Result<bool> {
        let policy = if has_python_policy { process::PYTHON_POLICY } else { &self.0.policy };
        let config = self.0.clone().with_backend(backend.parse()?).with_policy(policy);
        // The runtime checks again when it opens, but that is in the middle of the user's code.
        let (budget, largest) = match config.backend {
            BackendKind::Cpu => (config.hbm.budget, Some(backend::cpu_fast_memory(&config.numa)?)),
            _ => (config.device.budget, largest_gpu()),
        };
        if let (Some(budget), Some((total, name))) = (budget, largest) {
            let page =
                if config.backend == BackendKind::Cpu { Bytes::kib(64) } else { Bytes::mib(2) };
            check_budget(budget, total, page, &name)?;
        }
        Ok(process::configure(config))
    }
}

impl Settings {
    fn budget(&self, backend: &str) -> Result<Option<Size>> {
        Ok(if backend.parse::<BackendKind>()? == BackendKind::Cpu {
            self.0.hbm
        } else {
            self.0.device
        }
        .budget)
    }
}

#[pyfunction]
pub(super) fn lift_budget(py: Python<'_>) -> Result<()> {
    py.detach(|| guarded(budgets::lift))
}

/// Has each device that opens from now on run the job as `halomem plan` needs it.
#[pyfunction]
pub(super) fn survey() {
    process::IS_SURVEY.store(true, Ordering::Relaxed);
}

/// The memory and the name of the largest GPU. It asks NVML, because starting CUDA would fix the visible
/// devices before the script sets them.
fn largest_gpu() -> Option<(Bytes, String)> {
    let nvml = nvml_wrapper::Nvml::init().ok()?;
    let gpu = |index| {
        let device = nvml.device_by_index(index).ok()?;
        Some((Bytes(device.memory_info().ok()?.total), device.name().ok()?))
    };
    (0..nvml.device_count().ok()?).filter_map(gpu).max()
}

pub(super) fn with_trace_and_model(
    mut config: Config,
    trace: Option<PathBuf>,
    model: Option<PathBuf>,
) -> Result<Config> {
    if let Some(model) = model {
        config = config.with_model(Model::load(model)?);
    }
    let Some(path) = trace.or(config.pool.trace.take()) else { return Ok(config) };
    // The script may change directory before its first allocation.
    let mut path = std::path::absolute(&path).unwrap_or(path).into_os_string();
    if let Some((rank, _)) = launched_rank() {
        path.push(format!(".rank{rank}"));
    }
    Ok(config.with_trace(path))
}

/// The rank that a launcher has given this process and the number of ranks, if there are several.
#[pyfunction]
pub(super) fn launched_rank() -> Option<(u32, u32)> {
    // Only `srun` sets the count of a Slurm step. A batch script sees the whole job's count, although it is a
    // single process.
    let names = match std::env::var_os("RANK") {
        Some(_) => ["RANK", "WORLD_SIZE"],
        None => ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
    };
    let [rank, ranks] = names.map(|name| std::env::var(name).ok()?.parse().ok());
    rank.zip(ranks.filter(|&ranks| ranks > 1))
}

/// Fails if the trace can't be written, which the runtime would find only in the user's code.
#[pyfunction]
pub(super) fn check_trace(settings: &Settings) -> Result<()> {
    settings.0.pool.trace.as_deref().map_or(Ok(()), Recorder::check)
}
