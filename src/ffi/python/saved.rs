//! The saved-tensor hooks that Python sees. They get the tensors that a custom `Function` or a large
//! checkpoint saves, and the shim keeps the rest. They are in Rust because Dynamo would compile Python
//! hooks, and a Python finaliser would swallow Ctrl-C.

use std::sync::OnceLock;

use pyo3::prelude::*;

use super::guards::{guarded, raise_if_failed, report_once};
use super::originals::{self, Identity, Original, View};
use super::sites;
use super::torch_api::{api, base_of, cdata, detach, has_attributes, version};
use crate::torch::process::{self, Device};
use crate::torch::table::Saver;
use crate::torch::{claims, compiled, shim};
use crate::{ObjectId, Result, SiteId, Tier};

/// Says whether a rule keeps a tensor that is being saved in fast memory, or out of it.
static KEEPS_FAST: OnceLock<Py<PyAny>> = OnceLock::new();

#[pyfunction]
pub(super) fn ask_for_each_saved(keeps_fast: Py<PyAny>) {
    KEEPS_FAST.get_or_init(|| keeps_fast);
}

/// What autograd keeps in place of a tensor.
#[pyclass(frozen, module = "halomem._native")]
pub(super) struct Packed {
    /// The tensor, or an alias of it. An alias has no data while its storage is parked, so it must never be
    /// handed out.
    kept: Py<PyAny>,
    identity: Identity,
    version: u32,
    hold: Option<(&'static Device, ObjectId)>,
    /// Whether a compiled graph saved the tensor. Its backward can take it on loan, and fetch it at first
    /// use.
    is_of_a_graph: bool,
    /// If the script has registered hooks on this tensor: its pack hook's result, and its unpack hook.
    repacked: OnceLock<(Py<PyAny>, Py<PyAny>)>,
}

#[pymethods]
impl Packed {
    /// Hands the tensor to the script's own hooks. False if such hooks were registered before.
    fn repack(slf: &Bound<'_, Self>, pack: &Bound<'_, PyAny>, undo: Py<PyAny>) -> PyResult<bool> {
        if slf.get().repacked.get().is_some() {
            return Ok(false);
        }
        let packed = pack.call1((detach(&unpack(slf)?)?,))?.unbind();
        Ok(slf.get().repacked.set((packed, undo)).is_ok())
    }
}

impl Drop for Packed {
    fn drop(&mut self) {
        if let Some((device, id)) = self.hold.filter(|_| !process::is_forked()) {
            report_once(|| device.release(id));
        }
    }
}

/// Keeps a tensor as autograd would, without the policy hearing of it.
fn hold(tensor: &Bound<'_, PyAny>, is_result: bool) -> PyResult<Packed> {
    let (api, version) = (api(), version(tensor)?);
    let packed = |kept: Bound<'_, PyAny>, identity, hold| Packed {
        kept: kept.unbind(),
        identity,
        version,
        hold,
        is_of_a_graph: false,
        repacked: OnceLock::new(),
    };
    // Keeping a node's own result would make a reference cycle, so stock autograd also keeps only its data.
    let identity = if is_result {
        Identity::New
    } else {
        let base = base_of(tensor)?;
        if needs_no_alias(tensor, base.as_ref())? {
            return Ok(packed(tensor.clone(), Identity::Kept, None));
        }
        let view = base.map_or(Ok(None), |base| View::new(tensor, &base))?;
        Identity::Input(Original::of(tensor)?, view)
    };
    let alias = detach(tensor)?;
    // SAFETY: the alias is alive. Its count is above 1 if a dispatch mode has kept a reference.
    let is_private = unsafe { pyo3::ffi::Py_REFCNT(alias.as_ptr()) } == 1;
    let is_plain = is_private && tensor.get_type().is(&api.tensor_type);
    let hold = is_plain.then(|| api.storage(&alias).and_then(claims::movable)).flatten();
    if let Some((device, id)) = hold {
        device.storages.lock().hold(id);
        // SAFETY: the object is alive. It refers to no other, and `gc.get_objects` must not find it.
        unsafe { pyo3::ffi::PyObject_GC_UnTrack(alias.as_ptr().cast()) };
    }
    Ok(packed(alias, identity, hold))
}

/// Whether to keep an input itself, since an alias would not let it be parked: a parameter or a tensor with
/// attributes of the script's, a view of either, or a constant that can't move.
fn needs_no_alias(tensor: &Bound<'_, PyAny>, base: Option<&Bound<'_, PyAny>>) -> PyResult<bool> {
    let api = api();
    for it in std::iter::once(tensor).chain(base) {
        if api.is_parameter(it)? || has_attributes(it)? {
            return Ok(true);
        }
    }
    let stays = api.storage(tensor).is_some_and(|storage| claims::movable(storage).is_none());
    Ok(stays && !api.requires_grad(tensor)?)
}

/// The site of what is being saved, and whether a rule keeps it in fast memory or out of it.
pub(super) type Answers = (SiteId, Option<bool>);

pub(super) fn ask_about(py: Python<'_>, device: &Device) -> PyResult<Answers> {
    let site = sites::current(py, device)?;
    Ok((site, KEEPS_FAST.get().map_or(Ok(None), |rules| rules.call0(py)?.extract(py))?))
}

pub(super) fn save(device: &Device, id: ObjectId, (site, keep_fast): Answers) -> Result<()> {
    if let Some(fast) = keep_fast.filter(|_| !device.is_bound(id)) {
        device.runtime.pin(id, if fast { Tier::Fast } else { Tier::Slow })?;
    }
    device.save(id, site, device.current_stream()?)
}

/// Tells the shim that this thread's innermost saved-tensor hooks are ours.
#[pyfunction]
pub(super) fn adopt_hooks() {
    // SAFETY: we hold the GIL, under which autograd's engine is not being made.
    unsafe { (shim::calls().adopt_hooks)() };
}

#[pyfunction]
pub(super) fn pack(tensor: &Bound<'_, PyAny>) -> PyResult<Packed> {
    // SAFETY: it touches only a flag of this thread's.
    let (py, is_result) = (tensor.py(), unsafe { (shim::calls().packs_result)() });
    api().directly_on(tensor, || {
        let mut packed = hold(tensor, is_result)?;
        let Some((device, id)) = packed.hold else { return Ok(packed) };
        let answers = ask_about(py, device)?;
        let next_node = shim::next_node();
        packed.is_of_a_graph = compiled::has_returned(next_node);
        guarded(|| {
            save(device, id, answers).and_then(|()| compiled::note_saved(device, id, next_node))
        })?;
        Ok(packed)
    })
}

#[pyfunction]
pub(super) fn unpack<'py>(packed: &Bound<'py, Packed>) -> PyResult<Bound<'py, PyAny>> {
    unpack_if(packed, true)
}

/// As [`unpack`], even if the tensor has been changed in place. A checkpoint allows that.
#[pyfunction]
pub(super) fn unpack_as_it_is<'py>(packed: &Bound<'py, Packed>) -> PyResult<Bound<'py, PyAny>> {
    unpack_if(packed, false)
}

fn unpack_if<'py>(packed: &Bound<'py, Packed>, is_unchanged: bool) -> PyResult<Bound<'py, PyAny>> {
    let (py, api, Packed { kept, identity, hold, repacked, .. }) =
        (packed.py(), api(), packed.get());
    if let Some((repacked, undo)) = repacked.get() {
        return undo.bind(py).call1((repacked,));
    }
    // With `create_graph`, backward may save it again.
    if let Identity::Input(original, _) = identity
        && originals::is_for_a_backward()
        && shim::current_saver() != Saver::Nobody
    {
        original.follow(py);
    }
    let own = match identity {
        Identity::New => None,
        Identity::Kept => Some(kept),
        Identity::Input(original, _) => original.followed.get(),
    };
    let (kept, hold) = (own.unwrap_or(kept).bind(py), hold.filter(|_| own.is_none()));
    api.directly_on(kept, || {
        if is_unchanged {
            check_version(kept, packed.get().version)?;
        }
        let tensor = if hold.is_some() { detach(kept)? } else { kept.clone() };
        if let Some((device, id)) = hold {
            let device = process::device(device.index)?;
            let may_wait = packed.get().is_of_a_graph && originals::is_for_a_backward();
            if !(may_wait && device.lend_to_backward(id)) {
                guarded(|| device.unpack(id, device.current_stream()?))?;
            }
        }
        let identity = match own {
            // A checkpoint keeps detached tensors, from which autograd makes new ones with their nodes.
            _ if !is_unchanged => Identity::New,
            Some(_) => Identity::Kept,
            // A compiled graph ignores object identity.
            None if packed.get().is_of_a_graph => Identity::New,
            None => identity.clone(),
        };
        originals::note_unpacked(&tensor, identity);
        Ok(tensor)
    })
}

fn check_version(tensor: &Bound<'_, PyAny>, version: u32) -> PyResult<()> {
    // SAFETY: PyTorch itself says that this is the tensor, which the caller holds.
    let status = unsafe { (shim::calls().check_saved)(cdata(tensor)? as _, version) };
    raise_if_failed(status)
}
