//! The few PyTorch calls that the hooks make, looked up once.

use std::sync::OnceLock;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use super::storage::{Shortcut, Storage};
use crate::Stream;

pub(super) struct Api {
    pub tensor_type: Py<PyAny>,
    pub parameter_type: Py<PyAny>,
    storage_address: Py<PyAny>,
    shortcut: Option<Shortcut>,
    disable_torch_function: Py<PyAny>,
    has_torch_function: Py<PyAny>,
    /// `None` when the CPU is tiered.
    current_stream: Option<Py<PyAny>>,
}

static API: OnceLock<Api> = OnceLock::new();

pub(super) fn load(py: Python<'_>, is_cuda: bool) -> PyResult<()> {
    let torch = py.import("torch")?;
    let private = |name| torch.getattr("_C")?.getattr(name).map(Bound::unbind);
    let storage_address = private("_storage_address")?;
    let api = Api {
        tensor_type: torch.getattr("Tensor")?.unbind(),
        parameter_type: torch.getattr("nn")?.getattr("Parameter")?.unbind(),
        shortcut: shortcut(&torch, storage_address.bind(py))?,
        storage_address,
        disable_torch_function: private("DisableTorchFunction")?,
        has_torch_function: private("_has_torch_function_unary")?,
        current_stream: is_cuda.then(|| private("_cuda_getCurrentRawStream")).transpose()?,
    };
    API.get_or_init(|| api);
    Ok(())
}

fn shortcut(
    torch: &Bound<'_, PyModule>,
    storage_address: &Bound<'_, PyAny>,
) -> PyResult<Option<Shortcut>> {
    let on_cpu = [("device", "cpu")].into_py_dict(torch.py())?;
    let sample = torch.call_method("empty", (0,), Some(&on_cpu))?;
    let tensor = sample.getattr("_cdata")?.extract()?;
    let storage = storage_address.call1((&sample,))?.extract()?;
    // SAFETY: it is a tensor, which we hold.
    Ok(unsafe { Shortcut::learn(sample.as_ptr(), tensor, storage) })
}

pub(super) fn api() -> &'static Api {
    API.get().expect("hooks are installed only after `load`")
}

impl Api {
    /// The storage of a plain tensor or parameter, which the caller keeps alive. Subclasses may
    /// keep their own pointers, and sparse tensors have no one storage.
    pub fn storage(&self, tensor: &Bound<'_, PyAny>) -> Option<Storage> {
        let kind = tensor.get_type();
        if !kind.is(&self.tensor_type) && !kind.is(&self.parameter_type) {
            return None;
        }
        let ask = || self.storage_address.bind(tensor.py()).call1((tensor,)).ok()?.extract().ok();
        // SAFETY: it is a tensor, which the caller holds.
        let read = self.shortcut.and_then(|shortcut| unsafe { shortcut.follow(tensor.as_ptr()) });
        let address = read.or_else(ask)?;
        // SAFETY: PyTorch says that this is the tensor's storage.
        (address != 0).then(|| unsafe { Storage::at(address) })
    }

    pub fn stream(&self, py: Python<'_>, device: usize) -> PyResult<Stream> {
        let Some(current) = &self.current_stream else { return Ok(Stream::DEFAULT) };
        current.bind(py).call1((device,))?.extract().map(Stream)
    }

    /// As [`directly`](Self::directly), but quicker if `tensor` has no `__torch_function__` anyway.
    pub fn directly_on<T>(
        &self,
        tensor: &Bound<'_, PyAny>,
        work: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        let is_watched = self.has_torch_function.bind(tensor.py()).call1((tensor,))?.is_truthy()?;
        if is_watched { self.directly(tensor.py(), work) } else { work() }
    }

    /// Runs `work` so that its calls on tensors reach no `__torch_function__`, and so no Python.
    pub fn directly<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let guard = self.disable_torch_function.bind(py).call0()?;
        guard.call_method0(intern!(py, "__enter__"))?;
        let result = work();
        guard.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()))?;
        result
    }
}

pub(super) fn version(tensor: &Bound<'_, PyAny>) -> PyResult<u64> {
    tensor.getattr(intern!(tensor.py(), "_version"))?.extract()
}

pub(super) fn detach<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    tensor.call_method0(intern!(tensor.py(), "detach"))
}
