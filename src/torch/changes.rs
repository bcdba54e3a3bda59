//! The script's changes to PyTorch's global settings: whether one is under way, and which recipes are
//! outdated step after step. [`outdated`](super::outdated) says why that matters while an extension is
//! loaded.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rustc_hash::FxHashMap;

use super::extensions;
use super::program::Program;
use crate::{Error, Result};

/// A recipe that has been outdated in this many steps in a row is not offered again.
const LONGEST_STREAK: u32 = 8;
/// About the most lineage epochs in one step. An epoch ends with each backward and each step.
const EPOCHS_PER_STEP: u32 = 4;

static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);

/// Marks a change of a setting as under way. Until it is dropped, other threads may see either value.
pub(super) struct SettingChange(());

impl SettingChange {
    pub fn begin() -> Self {
        UNDER_WAY.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for SettingChange {
    fn drop(&mut self) {
        UNDER_WAY.fetch_sub(1, SeqCst);
    }
}

/// Fails if a replay would restore an old setting that an extension's threads could see. That is allowed only
/// during a [`SettingChange`].
pub(super) fn check_replay(is_outdated: impl FnOnce() -> bool) -> Result<()> {
    if !(extensions::are_loaded() && is_outdated()) || UNDER_WAY.load(SeqCst) > 0 {
        return Ok(());
    }
    Err(Error::Config(
        "the script has changed a global setting of PyTorch's since this tensor was made. With a C++ \
         extension loaded, it had to be computed again at that moment, but there was no room for it or a \
         graph was being captured. Change the setting outside the step, or raise the host budget."
            .into(),
    ))
}

/// For each recipe's signature, how many steps in a row have outdated it, and the epoch of the latest.
#[derive(Default)]
pub(crate) struct Streaks(FxHashMap<u64, (u32, u32)>);

impl Streaks {
    pub fn note(&mut self, signature: u64, epoch: u32) {
        let (steps, latest) = self.0.entry(signature).or_insert((1, epoch));
        match epoch.wrapping_sub(std::mem::replace(latest, epoch)) {
            0 => {}
            1..=EPOCHS_PER_STEP => *steps += 1,
            _ => *steps = 1,
        }
    }

    /// Whether a recipe is likely to be usable when it is needed.
    pub fn allow(&self, program: &Program) -> bool {
        !extensions::are_loaded()
            || (self.0.get(&program.signature).is_none_or(|it| it.0 < LONGEST_STREAK)
                && !extensions::can_change_settings()
                && !program.is_outdated())
    }
}
