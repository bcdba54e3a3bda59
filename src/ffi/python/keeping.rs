//! What the shim calls for the saved tensors that it keeps itself. `saved.rs` has the others.

use std::cell::Cell;
use std::ffi::c_void;

use super::guards::{holds_gil, raise_soon, report_once, status, with_gil};
use super::originals;
use super::saved::{self, Answers};
use super::torch_api::api;
use crate::torch::process::{self, Device};
use crate::torch::storage::Storage;
use crate::torch::table::{Keeping, Status};
use crate::torch::{claims, compiled, shim};

pub(super) unsafe extern "C" fn is_replaceable(object: *mut c_void) -> bool {
    // SAFETY: the shim keeps the tensor alive, and with it the Python object.
    object.is_null() || unsafe { api().is_replaceable(object.cast()) }
}

pub(super) unsafe extern "C" fn note_successor(dead: *mut c_void, successor: *mut c_void) {
    with_gil(|py| {
        // SAFETY: the shim keeps the successor alive.
        unsafe { originals::note_successor(py, dead, successor) }.map_err(raise_soon).ok()
    });
}

pub(super) unsafe extern "C" fn how_to_keep(
    object: *mut c_void,
    storage: *mut c_void,
    context: &mut u64,
) -> Keeping {
    // SAFETY: the shim keeps the tensor alive, and with it the Python object, its type and the storage.
    let (is_plain, storage) = unsafe { (is_replaceable(object), Storage::from_raw(storage)) };
    // The script can reach a parameter anyway, and a subclass may keep pointers of its own.
    let Some(movable) = storage.filter(|_| is_plain).and_then(claims::movable_context) else {
        return Keeping::AsStock;
    };
    *context = movable;
    // PyTorch's operators release the GIL, so a caller that holds it is a custom `Function`. Its backward
    // may expect the same Python objects that it saved.
    if holds_gil() { Keeping::InPython } else { Keeping::Alias }
}

pub(super) extern "C" fn has_graph_returned(next_node: u64) -> bool {
    report_once(|| Ok(compiled::has_returned(next_node))).unwrap_or_default()
}

pub(super) extern "C" fn hold(context: u64) -> Status {
    let Some((device, id)) = claims::decode(context) else { return Status::DONE };
    status(|| {
        device.storages.lock().hold(id);
        answers_for(device).map_or(Ok(()), |answers| saved::save(device, id, answers))
    })
}

/// Gets the site and the rule's tier once for each autograd node, since taking the GIL is slow.
fn answers_for(device: &Device) -> Option<Answers> {
    thread_local! {
        static LATEST: Cell<Option<((usize, u64), Answers)>> = const { Cell::new(None) };
    }
    let node = (device.index, shim::next_node());
    let known = LATEST.get().filter(|latest| latest.0 == node).map(|latest| latest.1);
    // Only a signal handler can raise here. Its exception can't cross the shim, so raise it later.
    let ask = || with_gil(|py| saved::ask_about(py, device).map_err(raise_soon).ok())?;
    known.or_else(ask).inspect(|&answers| LATEST.set(Some((node, answers))))
}

pub(super) extern "C" fn unpack(context: u64) -> Status {
    status(|| {
        let (index, id) = claims::split(context);
        let device = process::device(index)?;
        device.unpack(id, device.current_stream()?)
    })
}

pub(super) extern "C" fn release(context: u64) {
    if let Some((device, id)) = claims::decode(context) {
        report_once(|| device.release(id));
    }
}
