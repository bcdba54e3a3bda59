//! Recorded calls that were made under other global settings than today's.
//!
//! A replay of such an *outdated* call brings the old settings back for a moment, while [`threads`] stops the
//! job's other threads. An extension's code can't be stopped. So while one is loaded, the outdated calls are
//! replayed inside the call that changes the setting, when other threads may expect either value. An
//! extension that can change a setting itself gives no such chance, so beside one every call counts as outdated.

use super::process::{self, Device};
use super::program::Program;
use super::storage_table::StorageTable;
use super::{deferred, extensions, threads};
use crate::{ObjectId, Result};

/// A recipe that this many changes have outdated is not offered again, since the script keeps changing a setting.
const MOST_CHANGES: u32 = 3;

/// Computes every tensor that would need an outdated call, if an extension is loaded. It has to be called
/// after each change of a setting and after each library's loading, before the script hears that they are done.
pub(crate) fn replay_now() -> Result<()> {
    if process::is_forked() || !extensions::are_loaded() {
        return Ok(());
    }
    let all_are_outdated = extensions::can_change_settings();
    for device in process::open_devices() {
        // This also waits for a replay that another thread has begun.
        let _rebuilding = threads::lock(&device.rebuilding);
        for context in deferred::contexts() {
            if all_are_outdated || deferred::is_outdated(context) {
                deferred::materialize(context)?;
            }
        }
        device.end_outdated_offers()?;
    }
    Ok(())
}

impl Device {
    fn end_outdated_offers(&'static self) -> Result<()> {
        let mut storages = self.storages.lock();
        let outdated = storages.note_outdated();
        let dropped: Vec<_> =
            outdated.iter().filter(|&&id| self.keep_unless_dropped(&storages, id)).collect();
        drop(storages);
        let end_all =
            || outdated.iter().try_for_each(|&id| self.end_offer(self.storages.lock(), id));
        let Some(&&first) = dropped.first() else { return end_all() };
        self.runtime.refuse_in_capture(first)?;
        // Unlike a backward, the script has not ordered this stream after those that made the inputs.
        self.runtime.among_all_streams(self.current_stream()?, end_all)
    }
}

fn is_unsafe(program: &Program) -> bool {
    extensions::are_loaded() && (extensions::can_change_settings() || program.is_outdated())
}

impl StorageTable {
    /// Whether a recipe can be replayed later without an extension seeing other settings, and is likely to be.
    pub(super) fn is_worth_offering(&self, program: &Program) -> bool {
        self.times_outdated.get(&program.signature).is_none_or(|&times| times < MOST_CHANGES)
            && !is_unsafe(program)
    }

    /// The objects whose recipes are outdated, oldest first. The change is counted against those recipes.
    fn note_outdated(&mut self) -> Vec<ObjectId> {
        let programs =
            self.claims.iter().filter_map(|(&id, it)| Some((id, &it.offer.as_ref()?.program)));
        let (mut ids, mut signatures): (Vec<_>, Vec<_>) =
            programs.filter(|it| is_unsafe(it.1)).map(|(id, it)| (id, it.signature)).unzip();
        signatures.sort_unstable();
        signatures.dedup();
        signatures.into_iter().for_each(|it| *self.times_outdated.entry(it).or_default() += 1);
        ids.sort_unstable();
        ids
    }
}
