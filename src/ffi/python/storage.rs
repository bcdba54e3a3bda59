//! The layout of `c10::StorageImpl`, through which we count a storage's users and repoint it.
//! PyTorch has no call for either. [`Storage::matches`] tests the layout at start-up, and
//! [`Shortcut::learn`] the way from a tensor to its storage.

use std::ffi::c_void;
use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering};

use pyo3::ffi;

use super::torch_abi::{DataPtr, Deleter};
use crate::{Addr, Bytes};

const HAS_PYTHON_OBJECT: u64 = 1 << 63;
/// All strong references together hold one weak one.
const ONE_WEAK: u64 = 1 << 32;

/// Where the list of weak references is in a storage's Python object.
static WEAK_LIST_OFFSET: AtomicIsize = AtomicIsize::new(0);

#[repr(C)]
struct StorageImpl {
    vtable: usize,
    /// Strong references in the low half, weak ones in the high half.
    references: AtomicU64,
    pointer: DataPtr,
    size: u64,
    flags: [bool; 8],
    allocator: usize,
    interpreter: usize,
    python_object: *mut ffi::PyObject,
}

/// The start of a tensor's Python object.
#[repr(C)]
struct TensorObject {
    head: [usize; 2],
    tensor: *const TensorImpl,
}

/// The start of `c10::TensorImpl`.
#[repr(C)]
struct TensorImpl {
    vtable: usize,
    references: u64,
    storage: usize,
}

/// Reads a tensor's storage from its object, since PyTorch's call takes as long as a `detach`.
#[derive(Clone, Copy)]
pub(super) struct Shortcut {
    /// That of ordinary tensors. The other classes have their own ideas of a storage.
    vtable: usize,
}

impl Shortcut {
    /// `None` unless an ordinary tensor is laid out as we assume, given where its parts are.
    ///
    /// # Safety
    /// `object` is a live `torch.Tensor`, and `tensor` its `_cdata`.
    pub unsafe fn learn(object: *mut ffi::PyObject, tensor: usize, storage: usize) -> Option<Self> {
        // SAFETY: both are larger than what is read, and the pointer is checked before its use.
        unsafe {
            let found = (*object.cast::<TensorObject>()).tensor;
            (found as usize == tensor && (*found).storage == storage)
                .then(|| Self { vtable: (*found).vtable })
        }
    }

    /// The address of its `StorageImpl`, or `None` if PyTorch has to be asked.
    ///
    /// # Safety
    /// `object` is a live `torch.Tensor`.
    pub unsafe fn follow(self, object: *mut ffi::PyObject) -> Option<usize> {
        // SAFETY: `learn` has checked the layout.
        let tensor = unsafe { (*object.cast::<TensorObject>()).tensor.as_ref() }?;
        (tensor.vtable == self.vtable).then_some(tensor.storage)
    }
}

/// A storage that stays alive for as long as this is used.
#[derive(Clone, Copy)]
pub(super) struct Storage(*mut StorageImpl);

// SAFETY: the counts are atomic, and the ledger's lock orders our changes to the rest.
unsafe impl Send for Storage {}

impl Storage {
    /// # Safety
    /// `address` is a `StorageImpl`'s, which outlives every use of the result.
    pub unsafe fn at(address: usize) -> Self {
        Self(address as *mut StorageImpl)
    }

    pub fn id(self) -> usize {
        self.0 as usize
    }

    pub fn pointer(self) -> DataPtr {
        // SAFETY: the storage is alive.
        unsafe { (*self.0).pointer }
    }

    pub fn size(self) -> Bytes {
        // SAFETY: the storage is alive.
        Bytes(unsafe { (*self.0).size })
    }

    /// Makes its death, or a resize, call `deleter` with `context`.
    pub fn set_deleter(self, deleter: Deleter, context: *mut c_void) {
        // SAFETY: the storage is alive, and the caller holds a tensor on it.
        unsafe { ((*self.0).pointer.deleter, (*self.0).pointer.context) = (deleter, context) };
    }

    /// Redirects every tensor on it. No operator may be between reading the address and launching.
    pub fn repoint(self, addr: Addr) {
        // SAFETY: the storage is alive.
        unsafe { (*self.0).pointer.data = addr.0 as *mut c_void };
    }

    /// The number of tensors, and other C++ objects, that use it.
    pub fn users(self) -> u32 {
        let references = self.references();
        (references as u32).saturating_sub(u32::from(references & HAS_PYTHON_OBJECT != 0))
    }

    /// Whether our own `tensors` are the only way to reach it. Once true, only we can change that.
    pub fn is_only_reached_by(self, tensors: u32) -> bool {
        let alone = ONE_WEAK + u64::from(tensors);
        let with_python_object = HAS_PYTHON_OBJECT | (alone + 1);
        match self.references() {
            references if references == with_python_object => {
                // Python code could have made a tensor from the object before it let that go.
                self.python_object_is_unused() && self.references() == with_python_object
            }
            references => references == alone,
        }
    }

    /// Whether this is laid out as we assume, given its Python object, which nothing else uses.
    pub fn matches(
        self,
        object: *mut ffi::PyObject,
        weak_list_offset: isize,
        addr: Addr,
        size: Bytes,
    ) -> bool {
        WEAK_LIST_OFFSET.store(weak_list_offset, Ordering::Relaxed);
        let DataPtr { data, context, .. } = self.pointer();
        // SAFETY: the storage is alive.
        let found = (data as u64, context as u64, self.size(), unsafe { (*self.0).python_object });
        found == (addr.0, addr.0, size, object)
            && weak_list_offset != 0
            && self.is_only_reached_by(1)
    }

    fn references(self) -> u64 {
        // SAFETY: the storage is alive.
        unsafe { (*self.0).references.load(Ordering::Acquire) }
    }

    /// Whether only the storage itself refers to its Python object.
    fn python_object_is_unused(self) -> bool {
        // SAFETY: a storage with other users keeps its Python object alive, whose first field is
        // its count. Without the GIL the values may be stale, but not towards "unused".
        unsafe {
            let object = (*self.0).python_object;
            let weak_list = object.byte_offset(WEAK_LIST_OFFSET.load(Ordering::Relaxed));
            weak_list.cast::<usize>().read_volatile() == 0
                && object.cast::<u32>().read_volatile() == 1
        }
    }
}
