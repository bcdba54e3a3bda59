//! Finding the script's line that PyTorch is working for. `_torch/sites.py` names each new one.

use std::sync::OnceLock;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::{ffi, intern};
use rustc_hash::FxHashMap;

use super::guards::{guarded, holds_gil, inside_operator};
use crate::SiteId;
use crate::torch::lines::{self, Line};
use crate::torch::process::Device;

/// The address of a code object, or 0 for none.
type Code = usize;
/// Identifies a source line: its code object, its bytecode offset, and the code of the layer that it
/// called.
type Key = (Code, i32, Code);

#[derive(Clone, Copy)]
struct Class {
    /// Whether the code is PyTorch's or ours.
    is_skipped: bool,
    is_forward: bool,
    starts_backward: bool,
}

#[derive(Default)]
struct SiteCache {
    /// The class of each code object, which is kept alive so that its address stays unique.
    codes: FxHashMap<Code, (Py<PyAny>, Class)>,
    lines: FxHashMap<Key, Line>,
    /// The site for each device and key.
    sites: FxHashMap<(usize, Key), SiteId>,
}

/// The nearest frame outside PyTorch, and the PyTorch layer that it called.
struct Found<'py> {
    key: Key,
    frame: Option<Bound<'py, PyAny>>,
    layer: Option<Bound<'py, PyAny>>,
    /// Whether that frame only started the backward that is running.
    is_before_backward: bool,
}

static HELPERS: OnceLock<Py<PyModule>> = OnceLock::new();
static KNOWN: Mutex<Option<SiteCache>> = Mutex::new(None);

#[pyfunction]
pub(super) fn name_sites_with(helpers: Py<PyModule>) {
    HELPERS.get_or_init(|| helpers);
    lines::IN_PYTHON.get_or_init(|| line);
}

fn with_known<T>(work: impl FnOnce(&mut SiteCache) -> T) -> T {
    work(KNOWN.lock().get_or_insert_default())
}

/// The site of what is being saved.
pub(super) fn current(py: Python<'_>, device: &Device) -> PyResult<SiteId> {
    let found = find(py)?;
    let key = (device.index, found.key);
    if let Some(site) = with_known(|known| known.sites.get(&key).copied()) {
        return Ok(site);
    }
    let name = found.name(py)?;
    let site = guarded(|| Ok(device.runtime.site(name)))?;
    with_known(|known| known.sites.insert(key, site));
    Ok(site)
}

fn line(may_wait: bool) -> Option<Line> {
    let look = |py: Python<'_>| {
        let found = find(py)?;
        let is_known = found.frame.is_some() && !found.is_before_backward;
        is_known.then(|| found.name(py)).transpose()
    };
    (may_wait || holds_gil()).then(|| inside_operator(look)).flatten().flatten()
}

fn find(py: Python<'_>) -> PyResult<Found<'_>> {
    // SAFETY: we hold the GIL, and the result is a borrowed reference or null.
    let mut frame = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    let (mut layer, mut line, mut is_before_backward) = (None, (0, 0), false);
    while let Some(here) = &frame {
        // SAFETY: it is a frame, and its code is a new reference.
        let code =
            unsafe { Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(here.as_ptr().cast()).cast()) };
        let class = classify(&code)?;
        if !class.is_skipped {
            line = (code.as_ptr() as Code, here.getattr(intern!(py, "f_lasti"))?.extract()?);
            break;
        }
        is_before_backward |= class.starts_backward && layer.is_none();
        layer = layer.or(class.is_forward.then_some(code));
        frame = Some(here.getattr(intern!(py, "f_back"))?).filter(|caller| !caller.is_none());
    }
    let key = (line.0, line.1, layer.as_ref().map_or(0, |it| it.as_ptr() as Code));
    Ok(Found { key, frame, layer, is_before_backward })
}

impl Found<'_> {
    fn name(self, py: Python<'_>) -> PyResult<Line> {
        if let Some(line) = with_known(|known| known.lines.get(&self.key).copied()) {
            return Ok(line);
        }
        let name: String = helpers(py).call_method1("name", (self.frame, self.layer))?.extract()?;
        Ok(with_known(|known| *known.lines.entry(self.key).or_insert_with(|| name.leak())))
    }
}

fn classify(code: &Bound<'_, PyAny>) -> PyResult<Class> {
    let address = code.as_ptr() as Code;
    if let Some(class) = with_known(|known| known.codes.get(&address).map(|it| it.1)) {
        return Ok(class);
    }
    let (is_skipped, is_forward, starts_backward) =
        helpers(code.py()).call_method1("classify", (code,))?.extract()?;
    let class = Class { is_skipped, is_forward, starts_backward };
    let _old = with_known(|known| known.codes.insert(address, (code.clone().unbind(), class)));
    Ok(class)
}

fn helpers(py: Python<'_>) -> &Bound<'_, PyModule> {
    HELPERS.get().expect("they are set before the hooks").bind(py)
}
