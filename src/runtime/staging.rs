//! Loading from the job's own host memory, as of a model's weights.
//!
//! The driver copies such memory through one small pinned buffer on one thread, at about a tenth of the
//! link's speed. Here several threads do so, each through a pinned buffer of its own.
#![cfg_attr(not(feature = "python"), allow(dead_code))]

use std::sync::LazyLock;

use parking_lot::Mutex;

use super::{Runtime, State};
use crate::backend::Backend;
use crate::heap::{Block, Release};
use crate::units::Span;
use crate::{Addr, Bytes, Result, Stream};

const BUFFER: Bytes = Bytes::mib(2);
/// Buffers are taken only while the host budget has this much left, so that they never displace an object.
const HOST_TO_SPARE: Bytes = Bytes::mib(512);

static THREADS: LazyLock<u64> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, |it| it.get().min(8) as u64));

impl Runtime {
    /// Copies to an object that is in use on `stream`, and waits for that stream. It returns false, and does
    /// nothing, if it has no buffers.
    pub(crate) fn load(&self, from: &[u8], to: Addr, stream: Stream) -> Result<bool> {
        let taken = self.state.lock().attempt(|state| state.take_buffers(stream))?;
        let Some(buffers) = taken else { return Ok(false) };
        let outcome = copy_through(&*self.backend, from, buffers.spans()[0], to, stream);
        self.state.lock().slow.free(buffers, Release::To(stream));
        outcome.map(|()| true)
    }
}

impl State {
    /// A job that fits gets none, since nothing is pinned for such a job.
    fn take_buffers(&mut self, stream: Stream) -> Result<Option<Block>> {
        if !self.pass.has_overflowed || self.slow.used() + HOST_TO_SPARE > self.slow.budget() {
            return Ok(None);
        }
        self.timer.pause();
        self.slow.allocate(BUFFER * *THREADS, stream, &mut self.order)
    }
}

fn copy_through(
    backend: &dyn Backend,
    from: &[u8],
    buffers: Span,
    to: Addr,
    stream: Stream,
) -> Result<()> {
    let whole = Span::new(to, Bytes(from.len() as u64));
    let pieces = Mutex::new(from.chunks(BUFFER.usize()).zip(whole.pages(BUFFER)));
    let next = || pieces.lock().next();
    let carry = |buffer: Addr| {
        loop {
            // The stream may still be using the buffer, for the last piece or for an earlier owner.
            backend.record(stream)?.synchronize()?;
            let Some((piece, place)) = next() else { return Ok(()) };
            let buffer = Span::new(buffer, Bytes(piece.len() as u64));
            backend.edit_pinned(buffer, &mut |bytes| bytes.copy_from_slice(piece))?;
            backend.copy(buffer, place, stream)?;
        }
    };
    std::thread::scope(|scope| {
        // If a thread can't be started, the others take its share.
        let start = |buffer| std::thread::Builder::new().spawn_scoped(scope, move || carry(buffer));
        let others: Vec<_> = buffers.pages(BUFFER).skip(1).flat_map(start).collect();
        let own = carry(buffers.start);
        let end =
            |it: std::thread::Result<_>| it.unwrap_or_else(|it| std::panic::resume_unwind(it));
        others.into_iter().map(|other| end(other.join())).fold(own, Result::and)
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::policy::Registry;
    use crate::{Config, Sim, SimSpec};

    const STREAM: Stream = Stream::DEFAULT;

    fn open(slow: Bytes) -> (Sim, Runtime) {
        let sim = Sim::new(SimSpec { fast: Bytes::mib(32), slow, link: Bytes::gib(1) });
        let runtime = Runtime::simulated(&Config::default(), &Registry::default(), &sim).unwrap();
        (sim, runtime)
    }

    fn overflow(runtime: &Runtime) {
        runtime.free(runtime.allocate(Bytes::mib(40), STREAM).unwrap().id).unwrap();
    }

    #[test]
    fn every_byte_arrives_after_the_streams_earlier_work_and_the_buffers_are_returned() {
        let (sim, runtime) = open(Bytes::gib(1));
        overflow(&runtime);
        for len in [1, BUFFER.0, BUFFER.0 * 9 + 17] {
            let content: Vec<u8> = (0..len).map(|index| (index / 4093 + len) as u8).collect();
            let object = runtime.allocate(Bytes(len), STREAM).unwrap();
            // This leaves a copy under way in the memory that the buffers get.
            let spilled = runtime.allocate(Bytes::mib(40), STREAM).unwrap();
            sim.pause(STREAM, Duration::from_secs(1)).unwrap();
            sim.copy(Span::new(spilled.addr, Bytes(len)), object.addr, STREAM).unwrap();
            runtime.free(spilled.id).unwrap();
            assert!(runtime.load(&content, object.addr, STREAM).unwrap());
            assert!(runtime.read(object.id, STREAM).unwrap()[..content.len()] == content);
            runtime.free(object.id).unwrap();
        }
        assert_eq!((runtime.stats().slow.used.current, sim.faults()), (0, vec![]));
    }

    #[test]
    fn a_job_that_fits_and_a_host_that_is_nearly_full_get_no_buffers() {
        for (slow, overflows) in [(Bytes::gib(1), false), (Bytes::mib(64), true)] {
            let (_sim, runtime) = open(slow);
            overflows.then(|| overflow(&runtime));
            let object = runtime.allocate(BUFFER, STREAM).unwrap();
            assert!(!runtime.load(&[1], object.addr, STREAM).unwrap());
        }
    }
}
