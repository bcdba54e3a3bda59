//! What the job would do under other budgets.
//!
//! A job that fits reveals too little to forecast that. In a *survey* it runs as if memory were short: its
//! work is timed throughout, each saved object's rebuild is priced, and it is tiled as under a small budget.
#![cfg_attr(not(feature = "python"), allow(dead_code))]

use super::Runtime;
use crate::policy::Need;
use crate::stats::curve::Curve;
use crate::{Bytes, Result};

/// A survey sizes its tiles and pieces for a budget of the job's need divided by this.
const SHORTAGE: u64 = 4;

impl Runtime {
    /// Starts a survey. Call it before any allocation of the job's.
    pub(crate) fn begin_survey(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        state.time_the_link(state.engine.outbound.stream)?;
        (state.pass.is_survey, state.pass.has_overflowed) = (true, true);
        Ok(())
    }

    /// The budget that tiles, pieces and periods should suit.
    pub(crate) fn scale(&self) -> Bytes {
        let state = self.state.lock();
        let short = state.pass.is_survey.then(|| state.counts.needed / SHORTAGE);
        short.unwrap_or(Bytes(u64::MAX)).min(state.fast.capacity())
    }

    /// Forecasts the step time under other budgets. `None` unless the policy plans, and has timed a pass.
    /// It may take seconds, outside the lock.
    pub(crate) fn curve(&self) -> Option<Curve> {
        let mut state = self.state.lock();
        state.timer.read();
        state.pass.link = state.engine.outbound.speed();
        let (recent, since) = (state.recent()?, state.rounds.first_recent_pass());
        let outlook = state.ask(Need::Use, |policy, view| policy.outlook(since, view))?;
        let (link, is_whole) =
            ((outlook.link, state.pass.link.is_some()), !state.objects.bound.ids.is_empty());
        let mut curve = Curve::new(recent.last, &state.policy_name, link, is_whole);
        curve.floor = state.floor().filter(|_| is_whole);
        let capacity = state.fast.capacity();
        drop(state);
        curve.draw(recent.bytes_needed, capacity, outlook.at);
        Some(curve)
    }
}
