//! Hiding from the script that saved-tensor hooks are in use.
//!
//! Without hooks, autograd saves an operator's input itself: backward gets the same Python object, and sees
//! any replacement of its `.data`. With hooks, backward gets a new tensor on the packed storage. So we
//! track the script's input, the *original*, and hand that to a custom backward instead. If the input has
//! died, the first new tensor that a custom backward gets is its *successor*, and counts as the input from
//! then on.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyTuple, PyWeakrefReference};
use rustc_hash::FxHashMap;

use super::guards::{raise_if_failed, with_gil};
use super::torch_api::{api, base_of, cdata};
use crate::torch::shim;
use crate::torch::table::Phase;

/// A weak handle on an input of the script's. Autograd saves aliases instead, so that its storage can be
/// parked.
pub(super) struct Original {
    /// The input or its successor.
    current: Mutex<WeakTensor>,
    /// A strong reference to the object, taken once the script could tell it from a new tensor.
    pub followed: OnceLock<Py<PyAny>>,
}

type Originals = Mutex<Option<FxHashMap<usize, Weak<Original>>>>;

/// The originals, by the address of their object. Once that has died, another object may take its entry.
static BY_OBJECT: Originals = Mutex::new(None);
/// The originals, by their `_cdata`, which no other tensor can get while we have a weak reference.
static BY_TENSOR: Originals = Mutex::new(None);

/// Which object a custom backward is to get for a saved tensor.
#[derive(Clone)]
pub(super) enum Identity {
    /// The new tensor that autograd makes, as stock PyTorch does for a node's own result.
    New,
    /// The one that was kept, which is the script's own.
    Kept,
    /// This input or its successor, of which an alias was kept.
    Input(Arc<Original>, Option<Arc<View>>),
}

/// What it takes to make the successor of a view a view too.
pub(super) struct View {
    /// The original of its base, which the view itself would have kept alive.
    base: Arc<Original>,
    /// The address of the shim's outline.
    outline: usize,
}

impl View {
    pub fn new(view: &Bound<'_, PyAny>, base: &Bound<'_, PyAny>) -> PyResult<Option<Arc<Self>>> {
        let (base, view) = (Original::of(base)?, cdata(view)?);
        // SAFETY: PyTorch itself says that this is the tensor, which the caller holds.
        let outline = unsafe { (shim::calls().outline_view)(view as _) } as usize;
        Ok((outline != 0).then(|| Arc::new(Self { base, outline })))
    }

    /// Makes `new` a view of the base or its successor. If neither is alive, the new base is the successor.
    fn restore(&self, new: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, api) = (new.py(), api());
        let base = self.base.object(py);
        let address = base.as_ref().map_or(Ok(0), |base| cdata(base))?;
        let tensor = cdata(new)?;
        // SAFETY: the outline is ours, both tensors are held here, and we hold the GIL.
        let status =
            unsafe { (shim::calls().restore_view)(self.outline as _, tensor as _, address as _) };
        raise_if_failed(status)?;
        if base.is_none()
            && let Some(successor) = api.directly_on(new, || base_of(new))?
        {
            self.base.object_or(successor, None)?;
        }
        Ok(())
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: this is the outline that `new` made.
        unsafe { (shim::calls().forget_outline)(self.outline as _) };
    }
}

type Unpacks = VecDeque<(Py<PyAny>, Identity)>;

thread_local! {
    /// While the script asks for saved tensors, what each unpack has given.
    static UNPACKED: RefCell<Option<Unpacks>> = const { RefCell::new(None) };
}

/// Weak references to a tensor's object, and to its `_cdata`, by whose address the shim knows it.
struct WeakTensor {
    object: Py<PyWeakrefReference>,
    address: usize,
    cdata: usize,
}

impl WeakTensor {
    fn new(tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        // Give it a callback, or Python would share this reference with the script's own `weakref.ref`
        // calls.
        let object = PyWeakrefReference::new_with(tensor, py.get_type::<PyBool>())?.unbind();
        let cdata = cdata(tensor)?;
        // SAFETY: PyTorch itself says that this is the tensor, which the caller holds.
        unsafe { (shim::calls().remember_tensor)(cdata as _) };
        Ok(Self { object, address: tensor.as_ptr().addr(), cdata })
    }

    fn entries(&self) -> [(&'static Originals, usize); 2] {
        [(&BY_OBJECT, self.address), (&BY_TENSOR, self.cdata)]
    }
}

impl Drop for WeakTensor {
    fn drop(&mut self) {
        // SAFETY: this is the reference that `new` took.
        unsafe { (shim::calls().forget_tensor)(self.cdata as _) };
    }
}

fn original_at(originals: &Originals, address: usize) -> Option<Arc<Original>> {
    originals.lock().as_ref()?.get(&address)?.upgrade()
}

impl Original {
    /// The original for `tensor`, if that has been saved before.
    pub fn find(tensor: &Bound<'_, PyAny>) -> Option<Arc<Self>> {
        original_at(&BY_OBJECT, tensor.as_ptr().addr())
            .filter(|it| it.object(tensor.py()).is_some())
    }

    pub fn of(tensor: &Bound<'_, PyAny>) -> PyResult<Arc<Self>> {
        if let Some(original) = Self::find(tensor) {
            return Ok(original);
        }
        let current = WeakTensor::new(tensor)?.into();
        let original = Arc::new(Self { current, followed: OnceLock::new() });
        original.register();
        Ok(original)
    }

    fn register(self: &Arc<Self>) {
        for (all, address) in self.current.lock().entries() {
            all.lock().get_or_insert_default().insert(address, Arc::downgrade(self));
        }
    }

    fn unregister(&self, tensor: &WeakTensor) {
        for (all, address) in tensor.entries() {
            let mut all = all.lock();
            let all = all.get_or_insert_default();
            if all.get(&address).is_some_and(|it| std::ptr::eq(it.as_ptr(), self)) {
                all.remove(&address);
            }
        }
    }

    /// The input or its successor, if one is alive.
    fn object<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        self.current.lock().object.bind(py).upgrade()
    }

    /// As `object`, but if none is alive then `new` becomes the successor.
    fn object_or<'py>(
        self: &Arc<Self>,
        new: Bound<'py, PyAny>,
        view: Option<&View>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if let Some(object) = self.object(new.py()) {
            return Ok(object);
        }
        if let Some(view) = view {
            view.restore(&new)?;
        }
        inherit_hooks(&new)?;
        let dead = self.pass_to(&new)?;
        let successor = self.current.lock().cdata;
        // SAFETY: the first is only compared, the second is alive, and we hold the GIL.
        unsafe { (shim::calls().replace_saved)(dead.cdata as _, successor as _) };
        Ok(new)
    }

    /// Makes `successor` the input, and gives the tensor that has died.
    fn pass_to(self: &Arc<Self>, successor: &Bound<'_, PyAny>) -> PyResult<WeakTensor> {
        let weak = WeakTensor::new(successor)?;
        let dead = std::mem::replace(&mut *self.current.lock(), weak);
        self.unregister(&dead);
        self.register();
        Ok(dead)
    }

    /// Holds the Python object strongly from now on, so that backward gets it instead of an alias.
    pub fn follow(&self, py: Python<'_>) {
        if let Some(object) = self.object(py) {
            self.followed.get_or_init(|| object.unbind());
        }
    }
}

impl Drop for Original {
    fn drop(&mut self) {
        self.unregister(&self.current.lock());
    }
}

/// The live Python objects of the originals that are still held only weakly.
pub(super) fn unfollowed(py: Python<'_>) -> Vec<Bound<'_, PyAny>> {
    let all: Vec<_> =
        BY_OBJECT.lock().iter().flat_map(|all| all.values().filter_map(Weak::upgrade)).collect();
    all.iter().filter(|it| it.followed.get().is_none()).filter_map(|it| it.object(py)).collect()
}

/// Takes over a successor that the shim has made for the tensor whose `_cdata` was `dead`.
///
/// # Safety
/// The successor is a tensor, and is alive.
pub(super) unsafe fn note_successor(
    py: Python<'_>,
    dead: *mut c_void,
    successor: *mut c_void,
) -> PyResult<()> {
    let Some(successor) = NonNull::new(successor) else { return Ok(()) };
    // SAFETY: as above.
    let successor = unsafe { api().object_of(py, successor) }?;
    inherit_hooks(&successor)?;
    original_at(&BY_TENSOR, dead.addr()).map_or(Ok(()), |it| it.pass_to(&successor).map(drop))
}

/// Gives a successor the `_backward_hooks` of the input, which live on in their node.
fn inherit_hooks(successor: &Bound<'_, PyAny>) -> PyResult<()> {
    // SAFETY: the caller holds the tensor and the GIL, and the tensor's node holds the dictionary.
    let hooks = unsafe {
        let hooks = (shim::calls().backward_hooks)(cdata(successor)? as _);
        Bound::from_borrowed_ptr_or_opt(successor.py(), hooks.cast())
    };
    let Some(hooks) = hooks else { return Ok(()) };
    api().directly_on(successor, || successor.setattr("_backward_hooks", hooks))
}

/// Called before the object at `address` gets other `.data` or another shape, so that backward sees that.
pub(super) fn follow(address: usize) {
    let Some(original) = original_at(&BY_OBJECT, address) else { return };
    // An operator that changes a shape has released the GIL.
    with_gil(|py| original.follow(py));
}

/// Whether a backward's Python code, such as a custom `Function`'s, is asking for saved tensors.
pub(super) fn is_for_a_backward() -> bool {
    UNPACKED.with_borrow(Option::is_some) && shim::current_phase() == Phase::Backward
}

pub(super) fn note_unpacked(tensor: &Bound<'_, PyAny>, identity: Identity) {
    UNPACKED.with_borrow_mut(|all| {
        if let Some(all) = all {
            all.push_back((tensor.clone().unbind(), identity));
        }
    });
}

/// A custom `Function`'s saved tensors as `getter` gives them, with the script's own objects.
#[pyfunction]
pub(super) fn saved_tensors<'py>(
    getter: &Bound<'py, PyAny>,
    context: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    with_own_tensors(|| getter.call1((context,)))
}

/// What `get` returns, with the script's own objects in place of the tensors that our hooks unpack for it.
pub(super) fn with_own_tensors<'py>(
    get: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let outer = UNPACKED.replace(Some(VecDeque::new()));
    let tensors = get();
    let mut unpacked = UNPACKED.replace(outer).unwrap_or_default();
    if unpacked.iter().all(|(_, identity)| matches!(identity, Identity::New)) {
        return tensors;
    }
    // Match by view, not by position: some tensors were saved without hooks, and the script's own hooks may
    // have unpacked further tensors of ours.
    map_tensors(tensors?, |tensor| {
        let py = tensor.py();
        let is_it = |(it, _): &(Py<PyAny>, _)| is_same_view(it.bind(py), &tensor);
        match unpacked.iter().position(is_it).and_then(|place| unpacked.remove(place)) {
            Some((kept, Identity::Kept)) => Ok(kept.into_bound(py)),
            Some((_, Identity::Input(original, view))) => {
                original.object_or(tensor, view.as_deref())
            }
            _ => Ok(tensor),
        }
    })
}

/// Whether `other` is a plain tensor that reads the same elements as `one` does, in the same way.
fn is_same_view(one: &Bound<'_, PyAny>, other: &Bound<'_, PyAny>) -> bool {
    let api = api();
    if !other.get_type().is(&api.tensor_type) {
        return false;
    }
    let (Ok(one), Ok(other)) = (cdata(one), cdata(other)) else {
        return false;
    };
    // SAFETY: PyTorch itself says that these are the tensors, which the caller holds.
    unsafe { (shim::calls().is_same_view)(one as _, other as _) }
}

/// Applies `swap` to a value or, if that is a tuple, to each of its items.
pub(super) fn map_tensors<'py>(
    value: Bound<'py, PyAny>,
    mut swap: impl FnMut(Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let Ok(items) = value.cast_exact::<PyTuple>() else { return swap(value) };
    let items = items.iter().map(swap).collect::<PyResult<Vec<_>>>()?;
    PyTuple::new(value.py(), items).map(Bound::into_any)
}
