//! Compressing the slow copies of bound objects that come in again and again unchanged, as frozen weights do.
//!
//! The host compresses a copy in place, so expanding it there again needs no new memory. The copy crosses the
//! link compressed, and is expanded in fast memory just before its use. Until then the owner holds a
//! [concealed](Addr::concealed) address, so that an unannounced read faults and never sees compressed bytes.
//!
//! The bfloat16 weights of pretrained models shrink 1.3 times. Activations shrink as much, but the GPU would
//! have to compress them in each step, for a forecast gain of 2%. State is float32, which shrinks by a tenth.

use crate::backend::codec::{self, Runs};
use crate::runtime::State;
use crate::runtime::owner::At;
use crate::units::Span;
use crate::{Addr, Bytes, ObjectId, Result, Stream, Tier};

const SMALLEST: Bytes = Bytes::kib(128);
/// A copy is compressed once it has been unchanged for this many passes. Compressing takes the host as long
/// as several transfers. So if the compression ends within `PAID_OFF` passes, the object's next wait is
/// `BACKOFF` times as long.
const FIRST_WAIT: u64 = 2;
const LONGEST_WAIT: u64 = 512;
const BACKOFF: u64 = 4;
const PAID_OFF: u64 = 32;

impl State {
    /// Compresses a slow copy just before it is fetched, if compression is due. That waits for the job's
    /// streams.
    pub(super) fn compress_if_due(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<()> {
        let form = &self.objects.binding(id)?.form;
        let wait = form.wait.max(FIRST_WAIT);
        if !form.runs.is_empty() || self.pass.number - form.since < wait {
            return Ok(());
        }
        let object = self.objects.get(id)?;
        let is_in_host = || object.slow.as_ref().is_some_and(|it| self.slow.is_in_host(it));
        if object.size < SMALLEST
            || !self.policy.compresses()
            || !is_in_host()
            || !self.may_be_compressed(id, at)
            || !at.can_switch()
        {
            return Ok(());
        }
        self.wait_for(id, at.stream)?;
        self.follow_the_job(at.stream)?;
        // An abandoned prefetch may still be reading the block.
        self.order.follow(at.stream, self.engine.inbound.stream)?;
        self.order.drain(at.stream)?;
        let (slow, mut runs) = (self.span_in(id, Tier::Slow)?, Runs::default());
        self.backend.edit_pinned(slow, &mut |bytes| runs = codec::compress(bytes))?;
        let form = &mut self.objects.binding(id)?.form;
        (form.runs, form.since) = (runs, self.pass.number);
        if form.runs.is_empty() {
            form.wait = u64::MAX;
        } else {
            self.switching.compressed.insert(id);
            at.rebind(id, slow.start.concealed());
        }
        Ok(())
    }

    /// Whether compressing is safe. Verification and fingerprints can't work on a compressed copy, the host
    /// must not block while a kernel may be waiting for it, and the owner has to announce every read.
    fn may_be_compressed(&self, id: ObjectId, at: &mut At<'_>) -> bool {
        !self.engine.inbound.verifies
            && self.slow.may_wait
            && !at.hides_writes(id)
            && at.hears_all_reads()
    }

    /// Expands an object that has just arrived in fast memory, if it came compressed.
    pub(super) fn expand_arrival(
        &mut self,
        id: ObjectId,
        fast: Span,
        stream: Stream,
    ) -> Result<()> {
        let runs = std::mem::take(&mut self.objects.binding(id)?.form.arriving);
        for run in runs.within(fast) {
            self.backend.expand(run, self.order.foreign.usable(stream)?)?;
            self.counts.compressed += run.len;
        }
        Ok(())
    }

    /// Gives up the compressed copy of an object in fast memory, if it is no longer wanted.
    pub(super) fn review_compression(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<()> {
        let is_compressed = !self.objects.binding(id)?.form.runs.is_empty();
        if is_compressed && !(self.policy.compresses() && self.may_be_compressed(id, at)) {
            self.end_compression(id, at)?;
        }
        Ok(())
    }

    /// Makes a concealed object's address readable, by any stream and during a capture too.
    pub fn reveal(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<()> {
        let is_in_slow = self.objects.binding(id)?.live == Tier::Slow;
        if is_in_slow { self.end_compression(id, at) } else { Ok(()) }
    }

    /// Expands an object's compressed copy on the host. If the object is in fast memory, the copy is only
    /// marked as stale, and is written again when the object leaves.
    pub fn end_compression(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<()> {
        let binding = self.objects.binding(id)?;
        let runs = binding.form.runs.clone();
        if runs.is_empty() {
            return Ok(());
        }
        if binding.live == Tier::Fast {
            binding.changed = true;
        } else {
            self.timer.pause();
            let (_relaxed, slow) = (self.relax_capture()?, self.span_in(id, Tier::Slow)?);
            // Only the inbound stream has used the block since it was compressed.
            self.backend.record(self.engine.inbound.stream)?.synchronize()?;
            self.backend.edit_pinned(slow, &mut |bytes| codec::expand(bytes, &runs))?;
            at.rebind(id, slow.start);
        }
        self.note_plain_copy(id)
    }

    /// Notes that an object's slow copy is gone, or has new content that is not compressed.
    pub(super) fn note_plain_copy(&mut self, id: ObjectId) -> Result<()> {
        let form = &mut self.objects.binding(id)?.form;
        let age = self.pass.number - std::mem::replace(&mut form.since, self.pass.number);
        if !std::mem::take(&mut form.runs).is_empty() {
            let longer = (form.wait.max(FIRST_WAIT) * BACKOFF).min(LONGEST_WAIT);
            form.wait = if age < PAID_OFF { longer } else { FIRST_WAIT };
            self.switching.compressed.remove(&id);
        }
        Ok(())
    }

    /// The address to give the owner of an object that is in the slow tier.
    pub(super) fn slow_address(&mut self, id: ObjectId) -> Result<Addr> {
        let start = self.span_in(id, Tier::Slow)?.start;
        Ok(if self.objects.binding(id)?.form.runs.is_empty() { start } else { start.concealed() })
    }
}
