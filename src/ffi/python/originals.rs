//! Keeping our saved-tensor hooks out of the script's sight.
//!
//! Without hooks autograd keeps an operator's input itself: backward gets the very object, and
//! follows it if its `.data` is replaced. With them it gets a new tensor on what was packed.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyTuple, PyWeakrefReference};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::guards::with_gil;
use super::torch_api::api;
use crate::torch::shim;
use crate::torch::table::Phase;

/// The script's tensor behind an alias that was packed in its place. Packing an alias avoids a cycle
/// through the tensor's node, and lets the storage be parked.
pub(super) struct Original {
    address: usize,
    tensor: Py<PyWeakrefReference>,
    /// Whether it is a result of the node that saved it. Autograd keeps only the content of those.
    is_result: bool,
    /// The tensor, once its `.data` may have been replaced.
    pub followed: OnceLock<Py<PyAny>>,
}

type Originals = FxHashMap<usize, SmallVec<[Weak<Original>; 1]>>;
/// The originals, by the address of the tensor's Python object.
static ORIGINALS: Mutex<Option<Originals>> = Mutex::new(None);

type Unpacked = (Py<PyAny>, bool);

thread_local! {
    /// While a custom `Function` asks for its saved tensors, what each unpack has given, and whether that
    /// is the script's own object.
    static UNPACKED: RefCell<Option<VecDeque<Unpacked>>> = const { RefCell::new(None) };
}

impl Original {
    pub fn of(tensor: &Bound<'_, PyAny>, is_result: bool) -> PyResult<Arc<Self>> {
        let py = tensor.py();
        let original = Arc::new(Self {
            address: tensor.as_ptr() as usize,
            // Without a callback, Python would hand the script this very reference.
            tensor: PyWeakrefReference::new_with(tensor, py.get_type::<PyBool>())?.unbind(),
            is_result,
            followed: OnceLock::new(),
        });
        let all = &mut *ORIGINALS.lock();
        all.get_or_insert_default()
            .entry(original.address)
            .or_default()
            .push(Arc::downgrade(&original));
        Ok(original)
    }

    /// The tensor, if it is alive and stock autograd would have kept it.
    pub fn input<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        self.tensor.bind(py).upgrade().filter(|_| !self.is_result)
    }

    /// Keeps such a tensor itself from now on.
    pub fn follow(&self, py: Python<'_>) {
        if let Some(tensor) = self.input(py) {
            self.followed.get_or_init(|| tensor.unbind());
        }
    }
}

impl Drop for Original {
    fn drop(&mut self) {
        let mut all = ORIGINALS.lock();
        let all = all.get_or_insert_default();
        let others = all.entry(self.address).or_default();
        others.retain(|other| other.strong_count() > 0);
        if others.is_empty() {
            all.remove(&self.address);
        }
    }
}

/// How many of the weak references to a tensor are ours.
pub(super) fn weak_references_to(tensor: &Bound<'_, PyAny>) -> usize {
    let saved = ORIGINALS.lock().as_ref().and_then(|all| all.get(&tensor.as_ptr().addr()).cloned());
    // A tensor that has died may have had the same address.
    let is_alive = |it: &Arc<Original>| it.tensor.bind(tensor.py()).upgrade().is_some();
    saved.iter().flatten().filter_map(Weak::upgrade).filter(is_alive).count()
}

/// The originals that are alive, and that autograd does not keep itself.
pub(super) fn unfollowed(py: Python<'_>) -> Vec<Bound<'_, PyAny>> {
    let all: Vec<_> = ORIGINALS
        .lock()
        .iter()
        .flat_map(|all| all.values().flatten().filter_map(Weak::upgrade))
        .collect();
    let unfollowed = all.iter().filter(|it| it.followed.get().is_none());
    unfollowed.filter_map(|it| it.tensor.bind(py).upgrade()).collect()
}

/// Called before the tensor at `address` gets other `.data` or another shape, so that backward sees that.
pub(super) fn follow(address: usize) {
    let saved = ORIGINALS.lock().as_ref().and_then(|all| all.get(&address).cloned());
    let Some(saved) = saved else { return };
    // An operator that changes a shape has released the GIL.
    with_gil(|py| saved.iter().filter_map(Weak::upgrade).for_each(|it| it.follow(py)));
}

/// Whether a custom `Function` is asking for its saved tensors, in its backward.
pub(super) fn is_for_a_backward() -> bool {
    UNPACKED.with_borrow(Option::is_some) && shim::current_phase() == Phase::Backward
}

pub(super) fn note_unpacked(tensor: &Bound<'_, PyAny>, is_own: bool) {
    UNPACKED.with_borrow_mut(|all| {
        all.iter_mut().for_each(|all| all.push_back((tensor.clone().unbind(), is_own)));
    });
}

/// A custom `Function`'s saved tensors as `getter` gives them, with the script's own objects.
#[pyfunction]
pub(super) fn saved_tensors<'py>(
    getter: &Bound<'py, PyAny>,
    context: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyTuple>> {
    let outer = UNPACKED.replace(Some(VecDeque::new()));
    let tensors = getter.call1((context,));
    let mut unpacked = UNPACKED.replace(outer).unwrap_or_default();
    let (py, tensors) = (context.py(), tensors?.cast_into::<PyTuple>()?);
    if !unpacked.iter().any(|&(_, is_own)| is_own) {
        return Ok(tensors);
    }
    // Some were saved with no hooks, and the script's own hooks may have unpacked others of ours.
    let own = |tensor: Bound<'py, PyAny>| {
        let is_it = |(it, _): &Unpacked| api().is_same_view(it.bind(py), &tensor);
        match unpacked.iter().position(is_it).and_then(|place| unpacked.remove(place)) {
            Some((original, true)) => original.into_bound(py),
            _ => tensor,
        }
    };
    PyTuple::new(py, tensors.iter().map(own).collect::<Vec<_>>())
}
