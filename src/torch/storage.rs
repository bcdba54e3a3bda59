//! PyTorch's storages, which only the shim can look into.

use std::ffi::c_void;
use std::sync::atomic::{AtomicIsize, Ordering};

use super::extensions;
use super::shim::calls;
use super::table::{Content, Status, StorageUsers, StorageView};
use crate::{Addr, Bytes, Error, Result};

/// The offset of the list of weak references in a storage's Python object, as Python reports it.
static WEAK_LIST_OFFSET: AtomicIsize = AtomicIsize::new(0);

pub(crate) fn set_weak_list_offset(offset: isize) {
    WEAK_LIST_OFFSET.store(offset, Ordering::Relaxed);
}

/// A storage that stays alive for as long as this is used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Storage(*mut c_void);

impl Storage {
    /// # Safety
    /// `tensor` is a tensor's `_cdata`, and that tensor outlives every use of the result.
    pub unsafe fn of(tensor: usize) -> Option<Self> {
        // SAFETY: as above.
        Some(Self(unsafe { (calls().storage_of)(tensor as _) })).filter(|it| !it.0.is_null())
    }

    /// # Safety
    /// `storage` is null, or a `StorageImpl` that outlives every use of the result.
    pub unsafe fn from_raw(storage: *mut c_void) -> Option<Self> {
        (!storage.is_null()).then_some(Self(storage))
    }

    pub fn view(self) -> StorageView {
        // SAFETY: the storage is alive.
        unsafe { (calls().view_storage)(self.0) }
    }

    /// The number of tensors, and other C++ objects, that use it.
    pub fn users(self) -> u32 {
        UserCounter { storage: self.0, context: self.view().context }.users()
    }

    /// A new storage with the same content, on this thread's current stream.
    pub fn copy(self) -> Result<Retained> {
        // SAFETY: the storage is alive.
        Retained::made_by(|copy| unsafe { (calls().copy_storage)(self.0, copy) })
    }

    /// Makes PyTorch call our deleter with `context` when the storage's memory is freed or resized,
    /// whatever its address is by then.
    pub fn claim(self, context: u64) -> Claimed {
        // SAFETY: the storage is alive.
        unsafe { (calls().claim_storage)(self.0, context) };
        Claimed { storage: self.0, context }
    }
}

/// A weak reference to a storage whose address we may change. If its memory is handed to another owner, as
/// when it is shared with another process, this handle reports no users.
pub(crate) struct Claimed {
    storage: *mut c_void,
    context: u64,
}

// SAFETY: the counts are atomic, and the storage table's lock orders our changes to the rest.
unsafe impl Send for Claimed {}

impl Claimed {
    /// Changes the storage's address, for every tensor on it. No operator may be between reading the
    /// address and launching its kernel.
    pub fn repoint(&self, addr: Addr) {
        // SAFETY: we have a weak reference.
        unsafe { (calls().repoint_storage)(self.storage, self.context, addr.0) };
    }

    pub fn set_barrier(&self, is_armed: bool) {
        // SAFETY: we have a weak reference.
        unsafe { (calls().set_barrier)(self.storage, self.context, is_armed) };
    }

    /// Returns the storage to its ordinary state, at its current address. This handle then has no effect.
    pub fn unclaim(&self) {
        // SAFETY: we have a weak reference.
        unsafe { (calls().unclaim_storage)(self.storage, self.context) };
    }

    /// A strong reference to the storage, or `None` if it is being destroyed.
    pub fn retain(&self) -> Option<Retained> {
        // SAFETY: we have a weak reference.
        unsafe { (calls().retain_storage)(self.storage) }.then(|| Retained(self.storage))
    }

    pub fn is_dead(&self) -> bool {
        // SAFETY: we have a weak reference.
        unsafe { (calls().view_storage)(self.storage) }.data == 0
    }

    /// A handle for counting the storage's users, valid until `self` is dropped.
    pub fn user_counter(&self) -> UserCounter {
        UserCounter { storage: self.storage, context: self.context }
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        // SAFETY: this is the reference that `claim` took.
        unsafe { (calls().forget_storage)(self.storage) };
    }
}

/// A strong reference to a storage. Dropping it may free a block and take the GIL, so no lock of
/// the runtime's or the storage table's may be held then.
pub(crate) struct Retained(*mut c_void);

// SAFETY: the counts are atomic.
unsafe impl Send for Retained {}

impl Retained {
    /// # Safety
    /// `storage` is null, or a strong reference that nothing else will drop.
    pub unsafe fn adopt(storage: *mut c_void) -> Option<Self> {
        (!storage.is_null()).then(|| Self(storage))
    }

    pub fn raw(&self) -> *mut c_void {
        self.0
    }

    pub fn storage(&self) -> Storage {
        Storage(self.0)
    }

    pub fn into_raw(self) -> *mut c_void {
        std::mem::ManuallyDrop::new(self).0
    }

    pub fn new(device: usize, size: Bytes, content: Content) -> Result<Self> {
        // SAFETY: the shim checks the device.
        Self::made_by(|made| unsafe { (calls().new_storage)(device as u32, size.0, content, made) })
    }

    /// Wraps the strong reference that a call into the shim writes to its argument.
    pub(super) fn made_by(call: impl FnOnce(&mut *mut c_void) -> Status) -> Result<Self> {
        let mut made = std::ptr::null_mut();
        call(&mut made).result()?;
        (!made.is_null())
            .then(|| Self(made))
            .ok_or_else(|| Error::backend("PyTorch", "it made no storage"))
    }
}

impl Clone for Retained {
    fn clone(&self) -> Self {
        // SAFETY: it is alive, so this succeeds.
        unsafe { (calls().retain_storage)(self.0) };
        Self(self.0)
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: this is our reference.
        unsafe { (calls().release_storage)(self.0) };
    }
}

/// Counts the users of a [`Claimed`] storage, which has to outlive this handle.
#[derive(Clone, Copy)]
pub(crate) struct UserCounter {
    storage: *mut c_void,
    context: u64,
}

// SAFETY: the counts are atomic.
unsafe impl Send for UserCounter {}

impl UserCounter {
    /// The number of tensors, and other C++ objects, that use it.
    pub fn users(self) -> u32 {
        self.ask(u32::MAX).count
    }

    /// Whether only our own `tensors` references reach the storage. Once true, only we can change that.
    pub fn is_only_reached_by(self, tensors: u32) -> bool {
        let is_alone = |users: &StorageUsers| users.count == tensors && !users.has_others;
        let users = self.ask(tensors);
        // Ask again: Python code could have made a tensor from the object before dropping it.
        is_alone(&users)
            && (users.python_object.is_null()
                || (is_unused(users.python_object)
                    && !extensions::take_storages()
                    && is_alone(&self.ask(tensors))))
    }

    /// Whether an extension may have read its address from its Python object, which nothing reports. The
    /// object may be older than the extension.
    pub fn may_have_been_read(self) -> bool {
        !self.ask(u32::MAX).python_object.is_null() && extensions::take_storages()
    }

    fn ask(self, most: u32) -> StorageUsers {
        // SAFETY: its `Claimed` has a weak reference.
        unsafe { (calls().storage_users)(self.storage, self.context, most) }
    }
}

/// Whether only the storage itself refers to its Python object.
fn is_unused(object: *mut c_void) -> bool {
    // SAFETY: a storage with other users keeps its Python object alive, whose first field is its
    // count. Without the GIL the values may be stale, but never so that a used object looks unused.
    unsafe {
        let weak_list = object.byte_offset(WEAK_LIST_OFFSET.load(Ordering::Relaxed));
        weak_list.cast::<usize>().read_volatile() == 0 && object.cast::<u32>().read_volatile() == 1
    }
}
