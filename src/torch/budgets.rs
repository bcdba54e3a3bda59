//! Changing the budget of a running process, and lifting it, as a notebook does.

use std::sync::atomic::Ordering;

use super::outdated;
use super::process::{self, Device};
use super::storage_table::{Reach, StorageTable};
use super::table::Phase;
use crate::{Bytes, Error, Result, Size, Tier};

/// Gives each device this budget (`None` for all that is free), and resumes watching. Returns the most
/// bytes that any device holds in storages that can't move.
pub(crate) fn change(budget: Option<Size>) -> Result<Bytes> {
    process::open_devices().try_for_each(|device| device.change_budget(budget))?;
    process::with_config(|config| (config.device.budget, config.hbm.budget) = (budget, budget));
    process::IS_OFF.store(false, Ordering::Relaxed);
    process::wake();
    Ok(process::open_devices().map(Device::unmovable).max().unwrap_or_default())
}

/// Brings every storage to fast memory for good, and stops watching. Tensors that a live autograd graph has
/// saved come back when backward needs them.
pub(crate) fn lift() -> Result<()> {
    for device in process::open_devices() {
        if let Some((live, room)) = device.runtime.excess_over_the_card()? {
            return Err(Error::Config(format!(
                "the tensors that are alive take {live}, and there is room for {room}, so halomem \
                 stays enabled. Delete some of them first."
            )));
        }
    }
    change(None)?;
    outdated::stop_hearing();
    process::open_devices().try_for_each(Device::fix_all)?;
    process::IS_OFF.store(true, Ordering::Relaxed);
    process::rest(StorageTable::give_up_claims);
    Ok(())
}

impl Device {
    fn change_budget(&self, budget: Option<Size>) -> Result<()> {
        let total = self.runtime.backend().spec().fast_total;
        let share = Size::Percent(process::fraction(self.index) * 100.0).of(total);
        self.runtime.change_budget(budget, share)?;
        let (stream, storages) = (self.current_stream()?, &mut *self.storages.lock());
        (storages.rest, storages.ease) = Default::default();
        self.runtime.set_watched_results(None);
        if self.runtime.fast_used() > self.runtime.capacity() {
            storages.widen(Reach::Unsaved);
            self.bind_the_old(storages, u64::MAX, Phase::Other, stream)?;
        }
        self.runtime.repay_beside(stream, &mut storages.owner())
    }

    fn unmovable(&self) -> Bytes {
        let storages = self.storages.lock();
        let can_move = |id| storages.claims.get(id).is_some_and(|claim| claim.may_move);
        let others = storages.at_address.values().filter(|(id, _)| !can_move(id));
        others.map(|&(id, _)| self.runtime.size_of(id)).filter(|&it| it >= self.min_object).sum()
    }

    fn fix_all(&'static self) -> Result<()> {
        // Retain the storages first, or another thread could save one meanwhile and it would be parked.
        let mut retained: Vec<_> = {
            let storages = self.storages.lock();
            let reachable = storages.claims.iter().filter(|(_, claim)| claim.addr.is_some());
            reachable
                .filter(|(_, it)| it.may_move && (it.is_bound || it.holds == 0))
                .filter_map(|(&id, it)| Some((id, it.storage.retain()?)))
                .collect()
        };
        retained.sort_by_key(|it| it.0);
        retained.into_iter().try_for_each(|(id, _storage)| self.fix(id, true))?;
        self.storages.lock().rest.limit = Bytes(u64::MAX);
        self.runtime.trim(Tier::Slow)
    }
}
