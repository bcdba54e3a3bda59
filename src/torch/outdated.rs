//! Recorded calls that were made under other global settings than the current ones.
//!
//! A replay of such an *outdated* call restores the old settings for a moment, while [`threads`] stops the
//! job's other threads. An extension's code can't be stopped. So while an extension is loaded, outdated calls
//! are replayed only inside the call that changes the setting, when other threads may expect either value. If
//! the extension can change a setting itself, we never see that call, so no tensor is left dropped or
//! deferred.

use super::changes::SettingChange;
use super::process::{self, Device};
use super::{deferred, extensions, threads};
use crate::{Bytes, ObjectId, Result};

/// Runs `change`, which may change a global setting, and then computes every tensor that could not be computed
/// later.
pub(crate) fn around_change<T>(change: impl FnOnce() -> T) -> T {
    let _change = SettingChange::begin();
    let result = change();
    replay_early(extensions::can_change_settings);
    result
}

/// Computes the same tensors as [`around_change`], once a library has been loaded. The load itself does not
/// count as a [`SettingChange`]: it can take seconds, during which other threads expect the settings to stay.
pub(crate) fn after_load() {
    around_change(|| ());
}

/// Computes every tensor that a later change could outdate. Call it before the setters stop being watched.
pub(super) fn stop_hearing() {
    replay_early(|| true);
}

fn replay_early(takes_all: fn() -> bool) {
    if !process::is_forked() && extensions::are_loaded() {
        // The setting has already changed, so the setter must not fail. A tensor that could not be computed
        // now raises an error when it is needed, unless the script has restored the setting by then.
        process::open_devices().for_each(|device| _ = device.replay_outdated(takes_all()));
    }
}

impl Device {
    fn replay_outdated(&'static self, takes_all: bool) -> Result<()> {
        // This also waits for a replay that another thread has begun.
        let _rebuilding = threads::lock(&self.rebuilding);
        for context in deferred::contexts() {
            if takes_all || deferred::is_outdated(context) {
                deferred::materialize(context)?;
            }
        }
        let mut storages = self.storages.lock();
        let offers =
            storages.claims.iter().filter_map(|(&id, it)| Some((id, &it.offer.as_ref()?.program)));
        let mut ending: Vec<(ObjectId, Bytes, u64)> = offers
            .filter(|it| takes_all || it.1.is_outdated())
            .map(|(id, it)| (id, it.size, it.signature))
            .collect();
        ending.sort_unstable();
        let epoch = storages.lineage.epoch();
        ending.iter().for_each(|it| storages.streaks.note(it.2, epoch));
        let dropped: Bytes =
            ending.iter().filter(|it| self.runtime.is_dropped(it.0)).map(|it| it.1).sum();
        // If the dropped tensors don't all fit, rebuild none. Filling the host would leave no room for
        // backward, even if the script restores the setting.
        if dropped > self.runtime.unused_room() {
            return Ok(());
        }
        ending.iter().for_each(|it| _ = self.keep_unless_dropped(&storages, it.0));
        drop(storages);
        let end_all = || ending.iter().try_for_each(|it| self.end_offer_early(it.0));
        if dropped == Bytes::ZERO {
            return end_all();
        }
        self.runtime.refuse_in_capture(ending[0].0)?;
        // Unlike in a backward, the script has not ordered this stream after those that made the inputs.
        self.runtime.among_all_streams(self.current_stream()?, end_all)
    }

    /// Ends an offer under a hold of our own, since another thread may free the object's graph meanwhile.
    fn end_offer_early(&'static self, id: ObjectId) -> Result<()> {
        let mut storages = self.storages.lock();
        let claim = storages.claims.get(&id).filter(|claim| claim.offer.is_some());
        let Some(_storage) = claim.and_then(|claim| claim.storage.retain()) else { return Ok(()) };
        storages.hold(id);
        self.end_offer(storages, id).and(self.release(id))
    }
}
