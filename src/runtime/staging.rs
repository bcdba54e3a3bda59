//! Fast copies from the job's pageable memory to the device, as when a model's weights are loaded.
//!
//! The driver stages such memory through one small pinned buffer on one thread, at about a tenth of the
//! link's speed. Here several threads share the copy, each with two pinned buffers of its own. The slow tier
//! is not pinned ahead of need meanwhile, since pinning stalls these threads' driver calls and page faults.
#![cfg_attr(not(feature = "python"), allow(dead_code))]

use std::time::Duration;

use parking_lot::Mutex;

use super::{Runtime, State};
use crate::backend::{Backend, Event, threads};
use crate::units::Span;
use crate::{Addr, Bytes, Result, Stream};

const BUFFER: Bytes = Bytes::mib(2);
/// More threads only wait for each other, in page faults and in the driver.
const THREADS: u64 = 8;
/// A job that has not run short gets buffers only once it holds this much before its first pass, which
/// looks like the start of a large model.
const LARGE: Bytes = Bytes::mib(256);
/// How long a staged copy waits for another thread's to end. After that, the driver makes the copy.
const PATIENCE: Duration = Duration::from_millis(20);

impl Runtime {
    /// Copies to an object that is in use on `stream`, and waits for that stream. False, with nothing copied,
    /// if there are no staging buffers or another thread is using them.
    pub(crate) fn copy_staged(&self, from: &[u8], to: Addr, stream: Stream) -> Result<bool> {
        let buffers = self.state.lock().attempt(State::staging_buffers)?;
        let guard = buffers.and_then(|_| self.staging.try_lock_for(PATIENCE));
        let Some((buffers, _guard)) = buffers.zip(guard) else { return Ok(false) };
        let copied = copy_through(&*self.backend, from, buffers, to, stream);
        copied.and(self.backend.record(stream).and_then(|end| end.synchronize())).map(|()| true)
    }
}

impl State {
    fn staging_buffers(&mut self) -> Result<Option<Span>> {
        let is_starting = self.counts.passes == 0 && self.counts.steps == 0;
        if !(self.pass.has_overflowed || (is_starting && self.counts.live >= LARGE)) {
            return Ok(None);
        }
        self.timer.pause();
        self.slow.staging_buffers(BUFFER * 2 * THREADS)
    }
}

/// Queues the copy. No stream may be using the buffers.
fn copy_through(
    backend: &dyn Backend,
    from: &[u8],
    buffers: Span,
    to: Addr,
    stream: Stream,
) -> Result<()> {
    let whole = Span::new(to, Bytes(from.len() as u64));
    let pieces = Mutex::new(from.chunks(BUFFER.usize()).zip(whole.pages(BUFFER)));
    let carry = |thread: usize| {
        let mut ends: [Option<Event>; 2] = [None, None];
        for (turn, (piece, place)) in std::iter::from_fn(|| pieces.lock().next()).enumerate() {
            let start = buffers.start + BUFFER * (thread * 2 + turn % 2) as u64;
            let buffer = Span::new(start, Bytes(piece.len() as u64));
            ends[turn % 2].iter().try_for_each(|end| end.synchronize())?;
            backend.edit_pinned(buffer, &mut |bytes| bytes.copy_from_slice(piece))?;
            backend.copy(buffer, place, stream)?;
            ends[turn % 2] = Some(backend.record(stream)?);
        }
        Ok(())
    };
    let count = whole.len.0.div_ceil(BUFFER.0).min(THREADS);
    threads::in_parallel(count as usize, carry).into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Registry;
    use crate::{Config, Sim, SimSpec};

    const STREAM: Stream = Stream::DEFAULT;
    const HOST: Bytes = Bytes::gib(8);

    fn open(fast: Bytes, slow: Bytes) -> (Sim, Runtime) {
        let sim = Sim::new(SimSpec { fast, slow, link: Bytes::gib(1) });
        let runtime = Runtime::simulated(&Config::default(), &Registry::default(), &sim).unwrap();
        (sim, runtime)
    }

    fn overflow(runtime: &Runtime) {
        runtime.free(runtime.allocate(Bytes::mib(40), STREAM).unwrap().id).unwrap();
    }

    #[test]
    fn every_byte_arrives_after_the_streams_earlier_work_and_nothing_stays_pinned() {
        let (sim, runtime) = open(Bytes::mib(32), HOST);
        overflow(&runtime);
        for len in [1, BUFFER.0, BUFFER.0 * 13 + 17] {
            let content: Vec<u8> = (0..len).map(|index| (index / 4093 + len) as u8).collect();
            let object = runtime.allocate(Bytes(len), STREAM).unwrap();
            sim.fill(object.addr, Bytes(len), 7, STREAM, Duration::from_secs(1)).unwrap();
            assert!(runtime.copy_staged(&content, object.addr, STREAM).unwrap());
            assert!(runtime.read(object.id, STREAM).unwrap()[..content.len()] == content);
            runtime.free(object.id).unwrap();
        }
        drop(runtime);
        assert_eq!((sim.held().1, sim.faults()), (Bytes::ZERO, vec![]));
    }

    #[test]
    fn a_job_that_fits_gets_buffers_only_for_a_large_model_and_a_small_host_gets_none() {
        let loads = |runtime: &Runtime, size| {
            let object = runtime.allocate(size, STREAM).unwrap();
            let is_staged = runtime.copy_staged(&[1], object.addr, STREAM).unwrap();
            runtime.free(object.id).map(|()| is_staged).unwrap()
        };
        let (_sim, runtime) = open(LARGE * 2, HOST);
        assert_eq!([BUFFER, LARGE].map(|size| loads(&runtime, size)), [false, true]);
        assert_eq!(runtime.stats().slow.used.high_water, 0);
        runtime.step().unwrap();
        assert!(!loads(&runtime, LARGE));

        let (_sim, runtime) = open(Bytes::mib(32), Bytes::mib(64));
        overflow(&runtime);
        assert!(!loads(&runtime, BUFFER));
    }
}
