//! The storages whose only copy is compressed, and when there may be any.
//!
//! Such a storage is *concealed*: nothing is mapped at its address. An operator or the barrier reveals it. Code
//! that may read a constant address unheard runs with none concealed.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use super::extensions;
use super::process::{self, Device};
use super::storage_table::StorageTable;
use crate::{Addr, ObjectId, Result};

/// How many [`Ban`]s there are.
static BANS: AtomicUsize = AtomicUsize::new(0);
/// Whether CPU tensors may be concealed, which only tests want: PyTorch reads those without an operator.
pub(crate) static ON_THE_CPU: AtomicBool = AtomicBool::new(false);

pub(super) fn are_allowed() -> bool {
    let is_a_gpu = |it: &Device| it.runtime.backend().peering().is_some();
    (process::open_devices().any(is_a_gpu) || ON_THE_CPU.load(SeqCst))
        && BANS.load(SeqCst) == 0
        // An extension may go past a tensor's accessors.
        && !extensions::are_loaded()
}

/// No storage is concealed while this lives.
pub(crate) struct Ban(());

impl Ban {
    pub fn begin() -> Result<Self> {
        BANS.fetch_add(1, SeqCst);
        let ban = Self(());
        reveal_all().map(|()| ban)
    }
}

impl Drop for Ban {
    fn drop(&mut self) {
        BANS.fetch_sub(1, SeqCst);
    }
}

/// Called once a library has been loaded.
pub(crate) fn after_load() -> Result<()> {
    if process::is_forked() || are_allowed() { Ok(()) } else { reveal_all() }
}

fn reveal_all() -> Result<()> {
    let reveal = |it: &Device| it.runtime.end_all_compression(&mut it.storages.lock().owner());
    process::open_devices().filter(|_| !process::is_forked()).try_for_each(reveal)
}

impl Device {
    /// Gives a storage an address that can be read, wherever it is.
    pub(super) fn reveal(&self, storages: &mut StorageTable, id: ObjectId) -> Result<()> {
        match storages.claims.get(&id).and_then(|claim| claim.addr).is_some_and(Addr::is_concealed)
        {
            true => self.runtime.reveal(id, &mut storages.owner()),
            false => Ok(()),
        }
    }
}
