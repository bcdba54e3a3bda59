//! The few PyTorch calls that the hooks make, looked up once.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::OnceLock;

use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use pyo3::{ffi, intern};

use crate::torch::storage::Storage;

pub(super) struct Api {
    pub tensor_type: Py<PyAny>,
    pub set_flush_denormal: Py<PyAny>,
    parameter_type: Py<PyAny>,
    storage_type: Py<PyAny>,
    storage_address: Py<PyAny>,
    disable_torch_function: Py<PyAny>,
    has_torch_function: Py<PyAny>,
    wrap_tensor: Py<PyAny>,
    /// Which word of a tensor's object holds its `_cdata`. Reading that attribute would be slow, could run
    /// Python, and would single out the tensor.
    tensor_word: usize,
}

static API: OnceLock<Api> = OnceLock::new();

pub(super) fn load(py: Python<'_>) -> PyResult<()> {
    let torch = py.import("torch")?;
    let private = |name| torch.getattr("_C")?.getattr(name).map(Bound::unbind);
    let mut api = Api {
        tensor_type: torch.getattr("Tensor")?.unbind(),
        set_flush_denormal: torch.getattr("set_flush_denormal")?.unbind(),
        parameter_type: torch.getattr("nn")?.getattr("Parameter")?.unbind(),
        storage_type: torch.getattr("UntypedStorage")?.unbind(),
        storage_address: private("_storage_address")?,
        disable_torch_function: private("DisableTorchFunction")?,
        has_torch_function: private("_has_torch_function_unary")?,
        wrap_tensor: private("_wrap_tensor_impl")?,
        tensor_word: 0,
    };
    api.tensor_word = api.find_tensor_word(&torch)?;
    API.get_or_init(|| api);
    let weak_list = torch.getattr("UntypedStorage")?.getattr("__weakrefoffset__")?;
    weak_list.extract().map(crate::torch::storage::set_weak_list_offset)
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
        // SAFETY: PyTorch itself says that this is the tensor, which the caller holds.
        unsafe { Storage::of(cdata(tensor).ok()?) }
    }

    /// The address in C++ of the tensor that an object stands for.
    ///
    /// # Safety
    /// The object is a tensor's, and has not been freed.
    pub unsafe fn tensor_in(&self, object: *mut ffi::PyObject) -> *mut c_void {
        // SAFETY: as above.
        unsafe { *object.cast::<*mut c_void>().add(self.tensor_word) }
    }

    fn find_tensor_word(&self, torch: &Bound<'_, PyModule>) -> PyResult<usize> {
        let (sample, address) = self.directly(torch.py(), || {
            let options = [("device", "meta")].into_py_dict(torch.py())?;
            let sample = torch.call_method("empty", (0,), Some(&options))?;
            let address: usize = sample.getattr("_cdata")?.extract()?;
            Ok((sample, address))
        })?;
        let size: usize = sample.get_type().getattr("__basicsize__")?.extract()?;
        // SAFETY: the object is alive, and has that size.
        let holds_it = |&at: &usize| unsafe { *sample.as_ptr().cast::<usize>().add(at) } == address;
        (0..size / size_of::<usize>()).find(holds_it).ok_or_else(|| {
            PyRuntimeError::new_err("halomem does not support this build of PyTorch")
        })
    }

    /// The Python object of a tensor. It is the inverse of [`cdata`].
    ///
    /// # Safety
    /// The tensor is alive.
    pub unsafe fn object_of<'py>(
        &self,
        py: Python<'py>,
        tensor: NonNull<c_void>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: we hold the GIL, and the call gives a new reference or raises.
        let capsule = unsafe {
            Bound::from_owned_ptr_or_err(
                py,
                ffi::PyCapsule_New(tensor.as_ptr(), std::ptr::null(), None),
            )
        };
        self.wrap_tensor.bind(py).call1((capsule?,))
    }

    pub fn requires_grad(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        let name = intern!(tensor.py(), "requires_grad");
        self.directly_on(tensor, || tensor.getattr(name)?.is_truthy())
    }

    /// Whether it is a tensor that may die while it is saved, and come back as a new object. It must be no
    /// subclass's, and not finalised: Python finalises an object only once, so we would not hear of its death.
    ///
    /// # Safety
    /// The object is alive.
    pub unsafe fn is_replaceable(&self, object: *mut ffi::PyObject) -> bool {
        // SAFETY: as above.
        unsafe {
            ffi::Py_TYPE(object).cast() == self.tensor_type.as_ptr()
                && ffi::PyObject_GC_IsFinalized(object) == 0
        }
    }

    /// Whether it is a `Parameter`. `isinstance` would run Python code, for subclasses that pose as one.
    pub fn is_parameter(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        let kind = tensor.get_type();
        Ok(!kind.is(&self.tensor_type)
            && kind.is_subclass(self.parameter_type.bind(tensor.py()))?)
    }

    /// The storage of any object that has one: a storage itself, or a tensor of any class.
    pub fn any_storage(&self, object: &Bound<'_, PyAny>) -> Option<Storage> {
        let (py, kind) = (object.py(), object.get_type());
        if kind.is(&self.tensor_type) || kind.is(&self.parameter_type) {
            return self.storage(object);
        }
        let address = if kind.is(&self.storage_type) {
            object.getattr(intern!(py, "_cdata"))
        } else if kind.is_subclass(self.tensor_type.bind(py)).ok()? {
            self.directly_on(object, || self.storage_address.bind(py).call1((object,)))
        } else {
            return None;
        };
        // SAFETY: PyTorch itself says that this is the storage, which the caller holds.
        unsafe { Storage::from_raw(address.ok()?.extract::<usize>().ok()? as _) }
    }

    /// As [`directly`](Self::directly), but quicker if `tensor` has no `__torch_function__` anyway.
    pub fn directly_on<T>(
        &self,
        tensor: &Bound<'_, PyAny>,
        work: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        if self.has_torch_function(tensor)? { self.directly(tensor.py(), work) } else { work() }
    }

    pub fn has_torch_function(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        self.has_torch_function.bind(tensor.py()).call1((tensor,))?.is_truthy()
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

/// The tensor that a view looks into. None for any other tensor.
pub(super) fn base_of<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    Ok(Some(tensor.getattr(intern!(tensor.py(), "_base"))?).filter(|it| !it.is_none()))
}

/// The address of a tensor in C++, by which the shim knows it.
pub(super) fn cdata(tensor: &Bound<'_, PyAny>) -> PyResult<usize> {
    let api = api();
    // SAFETY: both objects are alive, and the second is a type.
    if unsafe { ffi::PyObject_TypeCheck(tensor.as_ptr(), api.tensor_type.as_ptr().cast()) } == 0 {
        return Err(PyTypeError::new_err("halomem expected a tensor"));
    }
    // SAFETY: it is a tensor's object, which the caller holds.
    Ok(unsafe { api.tensor_in(tensor.as_ptr()) } as usize)
}

pub(super) fn version(tensor: &Bound<'_, PyAny>) -> PyResult<u32> {
    tensor.getattr(intern!(tensor.py(), "_version"))?.extract()
}

/// Whether the script has given it any attribute.
pub(super) fn has_attributes(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    tensor.getattr(intern!(tensor.py(), "__dict__"))?.is_truthy()
}

pub(super) fn detach<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    tensor.call_method0(intern!(tensor.py(), "detach"))
}
