//! What a kernel heap gets from the runtime: pages within both budgets, and the policy's decisions.
//!
//! A kernel heap's lock is taken before the runtime's. Nothing here evicts,
//! or waits for the GPU under the lock.

use std::sync::{Arc, Weak};

use parking_lot::MutexGuard;

use super::{Runtime, State};
use crate::backend::Backend;
use crate::policy::Need;
use crate::units::Spans;
use crate::{Bytes, Error, Result, Stream};

/// A holder of lent pages, such as a kernel heap.
pub(crate) trait PageHolder: Send + Sync {
    /// Gives up the fast pages that hold nothing. It runs under the runtime's lock, so it must not wait long
    /// for the holder's own lock.
    fn surrender(&self) -> Spans;
}

pub(super) struct Lending {
    /// A stream on which nothing is ever queued, for taking and returning lent pages.
    idle: Stream,
    holders: Vec<Weak<dyn PageHolder>>,
}

/// The sizes that a holder has to plan for.
pub(crate) struct LendingTerms {
    pub page: Bytes,
    pub budget: Bytes,
    pub host_budget: Bytes,
}

impl Runtime {
    pub(crate) fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    pub(crate) fn terms(&self) -> LendingTerms {
        let State { fast, slow, .. } = &*self.state.lock();
        let host_budget = slow.budget().min(self.backend.spec().slow_total);
        LendingTerms { page: fast.page(), budget: fast.largest_budget(), host_budget }
    }

    /// Registers a holder. Call it before any of the methods below.
    pub(crate) fn add_holder(&self, holder: Weak<dyn PageHolder>) -> Result<()> {
        let mut state = self.state.lock();
        if state.streams.is_empty() {
            // Trimming needs a stream.
            state.note_stream(Stream::DEFAULT);
        }
        let lending = match &mut state.lending {
            Some(lending) => lending,
            none => none.insert(Lending { idle: self.backend.create_stream()?, holders: vec![] }),
        };
        lending.holders.retain(|holder| holder.strong_count() > 0);
        lending.holders.push(holder);
        state.slow.may_wait = false;
        Ok(())
    }

    fn lock_for_holder(&self) -> MutexGuard<'_, State> {
        self.service.lock(&self.state)
    }

    pub(crate) fn places_fast(&self, len: Bytes) -> bool {
        self.lock_for_holder().wants_fast(len, None)
    }

    pub(crate) fn promotes(&self, heat: f64, displaced: Option<f64>) -> bool {
        self.lock_for_holder().ask(Need::Use, |policy, _| policy.promote(heat, displaced))
    }

    pub(crate) fn fast_room(&self) -> Bytes {
        self.lock_for_holder().fast.assured_room()
    }

    /// Whether the two tiers together may have `len` to lend.
    pub(crate) fn might_lend(&self, len: Bytes) -> Result<bool> {
        let mut state = self.lock_for_holder();
        state.fast.recheck_capacity()?;
        let has_others = state.lending.as_ref().is_some_and(|it| it.holders.len() > 1);
        if has_others && state.fast.assured_room() < len {
            state.recall();
        }
        let rest = len.saturating_sub(state.fast.assured_room());
        Ok(rest == Bytes::ZERO || rest <= state.host_room())
    }

    /// Lends as much of `len` as the fast tier has, in multiples of `unit`.
    pub(crate) fn lend_fast(&self, len: Bytes, unit: Bytes) -> Result<Spans> {
        let state = &mut *self.lock_for_holder();
        state.fast.lend(len, unit, state.idle_stream(), &mut state.order)
    }

    pub(crate) fn return_fast(&self, spans: Spans) {
        let state = &mut *self.lock_for_holder();
        state.fast.take_back(spans, state.idle_stream());
    }

    /// Charges as much of `len` as the host's limit allows, in multiples of `unit`.
    pub(crate) fn lend_host(&self, len: Bytes, unit: Bytes) -> Bytes {
        let mut state = self.lock_for_holder();
        let len = len.min(state.host_room()).round_down(unit);
        state.slow.usage.reserved.add(len.0);
        state.slow.usage.used.add(len.0);
        len
    }

    pub(crate) fn return_host(&self, len: Bytes) {
        let usage = &mut self.lock_for_holder().slow.usage;
        usage.reserved.remove(len.0);
        usage.used.remove(len.0);
    }

    /// Adds a holder's traffic to the runtime's figures.
    pub(crate) fn count_lent(&self, spilled: Bytes, written_back: Bytes, fetched: Bytes) {
        let State { counts, engine, .. } = &mut *self.lock_for_holder();
        counts.spilled += spilled;
        engine.outbound.bytes += written_back;
        engine.inbound.bytes += fetched;
    }

    /// Makes the pages that host callers have freed lendable, as soon as their queued work is done.
    pub(crate) fn offer_freed(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        let streams = state.streams_to_wait_for();
        streams.into_iter().try_for_each(|stream| state.fast.offer(stream, &mut state.order))
    }

    /// Waits for the host callers' streams.
    pub(crate) fn wait_for_streams(&self) -> Result<()> {
        let streams = self.state.lock().streams_to_wait_for();
        let drain =
            |stream| self.backend.record(self.foreign_streams.usable(stream)?)?.synchronize();
        streams.into_iter().try_for_each(drain)
    }

    /// Waits for `stream` and all other work on the device, which a graph's capture does not allow.
    pub(crate) fn wait_for_all_work(&self, stream: Stream) -> Result<()> {
        if self.state.lock().graphs.is_capturing() {
            return Err(Error::Config("pages can't move while a graph is being captured".into()));
        }
        self.backend.record(stream)?.synchronize()?;
        self.let_kernels_end(|_| true)
    }

    /// Runs a call that needs memory. While a kernel heap exists, a full host tier may not wait for the
    /// device under the lock. So a call that runs out of memory is tried again once the kernels have ended.
    #[inline]
    pub(super) fn insist<T>(
        &self,
        state: &mut MutexGuard<'_, State>,
        mut call: impl FnMut(&mut State) -> Result<T>,
    ) -> Result<T> {
        match state.attempt(&mut call) {
            Err(Error::OutOfMemory { .. }) if !state.slow.may_wait => {
                state.counts.out_of_memory -= 1;
                MutexGuard::unlocked(state, || self.let_kernels_end(|_| true))?;
                state.slow.may_wait = true;
                let outcome = state.attempt(&mut call);
                state.slow.may_wait = false;
                outcome
            }
            outcome => outcome,
        }
    }

    /// Waits for running kernels, if `will_wait` says that the caller is about to wait for the device
    /// under the lock. A kernel may be waiting for pages, which takes that lock,
    /// so the two would deadlock.
    pub(super) fn let_kernels_end(&self, will_wait: impl FnOnce(&State) -> bool) -> Result<()> {
        let state = self.state.lock();
        if state.lending.is_none() || state.graphs.is_capturing() || !will_wait(&state) {
            return Ok(());
        }
        drop(state);
        self.backend.captures().map_or_else(|| self.wait_for_streams(), |it| it.synchronize())
    }
}

impl State {
    /// Takes back the lent pages that hold nothing. False if there were none.
    pub(super) fn recall(&mut self) -> bool {
        let Some(Lending { idle, holders }) = &self.lending else { return false };
        let holders = holders.iter().filter_map(Weak::upgrade);
        let spans: Spans = holders.flat_map(|holder| holder.surrender()).collect();
        let any = !spans.is_empty();
        self.fast.take_back(spans, *idle);
        any
    }

    /// The job's streams, or none during a graph's capture, which an event on them would break.
    fn streams_to_wait_for(&self) -> Vec<Stream> {
        if self.graphs.is_capturing() { Vec::new() } else { self.streams.clone() }
    }

    fn idle_stream(&self) -> Stream {
        self.lending.as_ref().expect("a holder is added before it takes pages").idle
    }

    fn host_room(&self) -> Bytes {
        let left = |limit: Bytes| limit.saturating_sub(Bytes(self.slow.usage.reserved.current));
        // The limit is slow to read, and a full heap is asked again and again.
        if left(self.slow.budget()) == Bytes::ZERO {
            Bytes::ZERO
        } else {
            left(self.slow.limit().0)
        }
    }
}
