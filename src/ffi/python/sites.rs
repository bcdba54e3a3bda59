//! Finding the line that a saved tensor comes from. `_torch/sites.py` names each new one.

use std::sync::OnceLock;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::{ffi, intern};
use rustc_hash::FxHashMap;

use super::guards::guarded;
use crate::SiteId;
use crate::torch::process::Device;

/// The address of a code object, or 0 for none.
type Code = usize;

#[derive(Default)]
struct Known {
    /// Whether each is PyTorch's or ours, and whether it is a `forward`. It is kept alive.
    codes: FxHashMap<Code, (Py<PyAny>, bool, bool)>,
    /// By the device, the line's code and instruction, and the layer.
    sites: FxHashMap<(usize, Code, i32, Code), SiteId>,
}

static HELPERS: OnceLock<Py<PyModule>> = OnceLock::new();
static KNOWN: Mutex<Option<Known>> = Mutex::new(None);

#[pyfunction]
pub(super) fn name_sites_with(helpers: Py<PyModule>) {
    HELPERS.get_or_init(|| helpers);
}

fn with_known<T>(work: impl FnOnce(&mut Known) -> T) -> T {
    work(KNOWN.lock().get_or_insert_default())
}

/// The site for the nearest line outside PyTorch and the PyTorch layer that it called.
pub(super) fn current(py: Python<'_>, device: &Device) -> PyResult<SiteId> {
    // SAFETY: we hold the GIL, and the result is a borrowed reference or null.
    let mut frame = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    let (mut layer, mut line) = (None, (0, 0));
    while let Some(here) = &frame {
        // SAFETY: it is a frame, and its code is a new reference.
        let code =
            unsafe { Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(here.as_ptr().cast()).cast()) };
        let (is_skipped, is_forward) = classify(&code)?;
        if !is_skipped {
            line = (code.as_ptr() as Code, here.getattr(intern!(py, "f_lasti"))?.extract()?);
            break;
        }
        layer = layer.or(is_forward.then_some(code));
        frame = Some(here.getattr(intern!(py, "f_back"))?).filter(|caller| !caller.is_none());
    }
    let key = (device.index, line.0, line.1, layer.as_ref().map_or(0, |it| it.as_ptr() as Code));
    if let Some(site) = with_known(|known| known.sites.get(&key).copied()) {
        return Ok(site);
    }
    let name: String = helpers(py).call_method1("name", (frame, layer))?.extract()?;
    let site = guarded(|| Ok(device.runtime.site(&name)))?;
    with_known(|known| known.sites.insert(key, site));
    Ok(site)
}

fn classify(code: &Bound<'_, PyAny>) -> PyResult<(bool, bool)> {
    let address = code.as_ptr() as Code;
    if let Some(class) = with_known(|known| known.codes.get(&address).map(|it| (it.1, it.2))) {
        return Ok(class);
    }
    let (is_skipped, is_forward) =
        helpers(code.py()).call_method1("classify", (code,))?.extract()?;
    let entry = (code.clone().unbind(), is_skipped, is_forward);
    let _old = with_known(|known| known.codes.insert(address, entry));
    Ok((is_skipped, is_forward))
}

fn helpers(py: Python<'_>) -> &Bound<'_, PyModule> {
    HELPERS.get().expect("they are set before the hooks").bind(py)
}
