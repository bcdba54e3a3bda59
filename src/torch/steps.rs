//! What is decided at the end of a step: whether more should move, and whether to rest.
//!
//! The runtime *rests* while the job is far within its budget: no operator is watched, and nothing is
//! saved through our hooks. So a small job that waits for its host runs at full speed. What is alive
//! during a rest never moves, but that is at most five eighths of the budget.

use parking_lot::MutexGuard;

use super::collectives;
use super::ease::StepOutcome;
use super::process::{self, Device};
use super::storage_table::{Reach, Rest, StorageTable};
use super::table::Phase;
use crate::Result;

/// How many steps the job's peak must stay about level before a rest.
const CALM_STEPS: u32 = 3;
/// Copying up to the budget divided by this in a step costs less than binding would cost the host.
const TRIFLES_PER_BUDGET: u64 = 16;

pub(crate) fn end() -> Result<()> {
    collectives::end_step()?;
    process::open_devices().try_for_each(Device::end_step)?;
    let is_calm = |device: &Device| device.storages.lock().rest.calm_steps >= CALM_STEPS;
    if !process::open_devices().all(is_calm) {
        process::wake();
    } else if process::open_devices().next().is_some() {
        process::rest(StorageTable::give_up_claims);
    }
    Ok(())
}

impl Device {
    fn end_step(&self) -> Result<()> {
        self.end_epoch(self.storages.lock());
        let mut storages = self.storages.lock();
        let now = self.runtime.pressure();
        let before = std::mem::replace(&mut storages.pressure, now);
        // With several passes a step, binding pays: state moves once a step, but activations in every pass.
        let moves_much = now.moved > before.moved + self.runtime.capacity() / TRIFLES_PER_BUDGET;
        let accumulates = moves_much && now.passes > before.passes + 1;
        if accumulates || now.spilled > before.spilled {
            storages.widen(Reach::Unsaved);
        }
        // What outlives a step is no temporary, and the next pass should know it from its start.
        if let Some(stream) = storages.latest_stream.filter(|_| !self.is_capturing()) {
            self.bind_the_old(&mut storages, u64::MAX, Phase::Other, stream)?;
        }
        storages.period.end_pass(true);
        MutexGuard::unlocked(&mut storages, || self.runtime.step())?;
        let calm_peak = self.runtime.calm_peak();
        let unmovable = self.runtime.demand().now.saturating_sub(storages.movable_bytes);
        let hoards = storages.ease.hoards(unmovable, self.runtime.capacity());
        let is_plain = storages.reach == Reach::Nothing && self.runtime.needs_no_watching();
        let step = match (is_plain && !hoards, now.work() == before.work()) {
            (true, true) => StepOutcome::Still,
            (true, false) => StepOutcome::Short,
            (false, _) => StepOutcome::Troubled,
        };
        storages.ease.end_step(step);
        self.runtime.set_watched_results(storages.ease.watched_results());
        let rest = &mut storages.rest;
        *rest = match calm_peak {
            Some(peak) if peak <= rest.limit => Rest { calm_steps: rest.calm_steps + 1, ..*rest },
            Some(peak) => Rest { limit: peak * 5 / 4, calm_steps: 1 },
            None => Rest::default(),
        };
        Ok(())
    }
}
