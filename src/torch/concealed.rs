//! The storages whose only copy is compressed, and when there may be any.
//!
//! Such a storage is *concealed*: nothing is mapped at its address. An operator or the barrier reveals it. An
//! extension's reads may bypass both, so no storage is concealed while an extension is loaded.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::extensions;
use super::process::{self, Device};
use super::storage_table::StorageTable;
use crate::{Addr, ObjectId, Result};

/// Whether CPU tensors may be concealed, which only tests want: PyTorch reads those without an operator.
pub(crate) static ON_THE_CPU: AtomicBool = AtomicBool::new(false);

pub(super) fn are_allowed() -> bool {
    let is_a_gpu = |it: &Device| it.runtime.backend().peering().is_some();
    (process::open_devices().any(is_a_gpu) || ON_THE_CPU.load(SeqCst)) && !extensions::are_loaded()
}

/// Ends all compression if an extension is loaded. Call it after each load of a library.
pub(crate) fn after_load() -> Result<()> {
    if process::is_forked() || !extensions::are_loaded() {
        return Ok(());
    }
    let reveal = |it: &Device| it.runtime.end_all_compression(&mut it.storages.lock().owner());
    process::open_devices().try_for_each(reveal)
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
