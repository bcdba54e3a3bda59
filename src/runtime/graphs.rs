//! Capturing CUDA graphs, which hold on to every address that they were captured with.
//!
//! A capture allows no event on its streams and no wait. So the device is idle when one begins, and
//! until it ends nothing is copied, and no freed block goes back to a heap.

use std::any::Any;

use rustc_hash::FxHashMap;

use super::owner::At;
use super::private_pools::{PrivatePool, misuse};
use super::{GraphPool, Owner, Runtime, State};
use crate::{Error, ObjectId, Result, Stream};

#[derive(Default)]
pub(super) struct Graphs {
    pub pools: FxHashMap<GraphPool, PrivatePool>,
    /// The pools of the running captures.
    pub capturing: Vec<GraphPool>,
    /// The pool that a capturing stream allocates from, unless its caller names one each time.
    implied: Option<GraphPool>,
}

impl Graphs {
    #[inline]
    pub fn is_capturing(&self) -> bool {
        !self.capturing.is_empty()
    }

    /// Whether a graph may have the object's address.
    pub fn holds(&self, id: ObjectId) -> bool {
        id.0 <= self.newest_held()
    }

    fn newest_held(&self) -> u64 {
        let captured = self.pools.values().map(|pool| pool.newest_held).max();
        if self.is_capturing() { u64::MAX } else { captured.unwrap_or(0) }
    }
}

impl Runtime {
    /// Call it just before a stream starts to capture a graph. It waits for the device.
    ///
    /// Until [`end_capture`](Self::end_capture), the capturing streams allocate from `pool`, and
    /// nothing is evicted for them. No object that is alive before that moves again until the graph
    /// is [released](Self::release_graph).
    pub fn begin_capture(&self, pool: GraphPool) -> Result<()> {
        self.let_kernels_end(|_| true)?;
        let state = &mut *self.state.lock();
        if state.graphs.is_capturing() {
            return Err(misuse(
                "a graph is being captured already, and a device takes one at a time",
            ));
        }
        state.join_capture(pool)?;
        state.graphs.pools.entry(pool).or_default().users += 1;
        state.graphs.implied = Some(pool);
        Ok(())
    }

    /// As `begin_capture`, for a caller that has [retained](Self::retain_pool) the pool and names it in
    /// each allocation. Several such captures may overlap, and one `end_capture` ends them all.
    #[cfg_attr(not(feature = "python"), allow(dead_code))]
    pub(crate) fn join_capture(&self, pool: GraphPool) -> Result<()> {
        self.let_kernels_end(|_| true)?;
        self.state.lock().join_capture(pool)
    }

    /// Call it just after the stream's capture has ended, or failed. With no capture it does nothing.
    pub fn end_capture(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        let Graphs { pools, capturing, implied } = &mut state.graphs;
        if capturing.is_empty() {
            return Ok(());
        }
        for (key, pool) in pools.iter_mut() {
            if capturing.contains(key) || pool.heap.is_captured() {
                (pool.newest_held, pool.may_be_running) = (state.observers.newest, true);
            }
            pool.heap.end_capture();
        }
        (*capturing, *implied) = Default::default();
        if let Some(&stream) = state.streams.first() {
            state.afterwards(|state| state.fast.claim_all(stream, &mut state.order));
        }
        state.shed_pools();
        Ok(())
    }

    /// Says that one of the pool's graphs will not be launched again. After the last, this waits
    /// for the device, and the pool's memory returns to the heap as its objects are freed.
    pub fn release_graph(&self, pool: GraphPool) -> Result<()> {
        self.let_kernels_end(|state| {
            state.graphs.pools.get(&pool).is_some_and(|it| it.users == 1)
        })?;
        let mut state = self.state.lock();
        let pool = state.graphs.pools.get_mut(&pool).filter(|pool| pool.users > 0);
        pool.ok_or_else(|| misuse("the pool has no graph to release"))?.users -= 1;
        state.shed_pools();
        Ok(())
    }
}

impl State {
    fn join_capture(&mut self, pool: GraphPool) -> Result<()> {
        if !self.graphs.is_capturing() {
            self.timer.set(false);
            let idle = self.idle_stream_of_capture();
            self.attempt(|state| {
                state.fast.claim_all(idle, &mut state.order)?;
                state.slow.claim_all(idle, &mut state.order)?;
                state.quiesce()
            })?;
        }
        self.graphs.capturing.push(pool);
        Ok(())
    }

    /// The idle stream that owns all free memory during a capture, so that taking some needs no event.
    pub(super) fn idle_stream_of_capture(&self) -> Stream {
        self.engine.inbound.stream
    }

    /// The pool of an allocation on `stream` during a capture, if its caller named none.
    pub(super) fn implied_pool(&self, stream: Stream) -> Result<Option<GraphPool>> {
        let Some(pool) = self.graphs.implied else { return Ok(None) };
        let is_captured = self.backend.captures().map_or(Ok(true), |it| it.is_capturing(stream))?;
        Ok(is_captured.then_some(pool))
    }

    /// Runs a switch point, at which the objects that graphs hold stay where they are.
    pub(super) fn beside_graphs<T: Default>(
        &mut self,
        stream: Stream,
        owner: &mut dyn Owner,
        work: impl FnOnce(&mut Self, &mut At<'_>) -> Result<T>,
    ) -> Result<T> {
        if self.graphs.is_capturing() {
            return Ok(T::default());
        }
        let at = &mut self.at(stream, Some(owner));
        self.attempt(|state| work(state, at))
    }

    pub(super) fn at<'a>(&self, stream: Stream, owner: Option<&'a mut (dyn Owner + '_)>) -> At<'a> {
        At { stream, owner: owner.map(|it| it as _), newest_held: self.graphs.newest_held() }
    }

    pub(super) fn relax_capture(&self) -> Result<Option<Box<dyn Any>>> {
        let captures = self.backend.captures().filter(|_| self.graphs.is_capturing());
        captures.map(|captures| captures.relax()).transpose()
    }

    pub(super) fn refuse_in_capture(&self, id: ObjectId) -> Result<()> {
        let problem = "was parked before the capture began; capture the forward with its backward";
        if self.graphs.is_capturing() { Err(Error::Object { id, problem }) } else { Ok(()) }
    }

    /// Waits for the device, and for the other GPUs' streams that have used its memory.
    pub(super) fn quiesce(&mut self) -> Result<()> {
        let Some(captures) = self.backend.captures() else { return self.order.drain_all() };
        captures.synchronize()?;
        self.order.foreign.note_idle();
        let mut elsewhere = self.streams.iter().filter(|stream| stream.other_gpu().is_some());
        elsewhere.try_for_each(|&stream| self.order.drain(stream))
    }
}
