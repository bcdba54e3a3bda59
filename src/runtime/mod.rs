//! The runtime: the allocator that ties heaps, engine, hotness and policy together.

mod allocation;
mod binding;
mod consulting;
mod crossing;
mod figures;
mod forecasts;
mod giving_back;
mod graphs;
mod lending;
mod lifecycle;
mod observers;
mod operators;
mod owner;
mod peers;
mod private_pools;
mod recompute;
mod recovery;
mod residency;
mod rounds;
mod sizing;
mod staging;
mod survey;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::backend::{self, Backend};
pub use crate::heap::GraphPool;
use crate::heap::{Observer, OtherTiers, PagedHeap, PinnedHeap, SlowTiers};
use crate::hotness::Sites;
use crate::lifetime::Origins;
use crate::migrate::Engine;
use crate::object::Objects;
use crate::order::{ForeignStreams, Order};
use crate::policy::{Move, Policy, Registry};
use crate::service::Service;
use crate::timing::Timer;
use crate::trace::Action;
use crate::{Addr, Bytes, Config, Error, Kind, ObjectId, Result, Sim, SiteId, Stream, Tier};
use crossing::{Alarms, Crossings};
use forecasts::Forecasts;
use graphs::Graphs;
pub(crate) use lending::PageHolder;
pub(crate) use operators::{Demand, Pressure};
pub use owner::Owner;
#[cfg(feature = "python")]
pub(crate) use private_pools::PoolOption;
use recompute::Rebuilding;
pub(crate) use residency::NumaTiers;
use residency::{Copying, InPlace, NumaThreads, Residency, Switching};
#[cfg(feature = "python")]
pub(crate) use rounds::Notice;
use rounds::Rounds;

use observers::Observers;
#[cfg(feature = "python")]
pub(crate) use sizing::check_budget;

/// Where an object is. It stays there until it is parked or freed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Allocation {
    /// The object.
    pub id: ObjectId,
    /// Its address, aligned to 512 bytes.
    pub addr: Addr,
    /// The tier that holds it.
    pub tier: Tier,
    /// Whether it lies in a graph's pool, where it never moves.
    pub is_pooled: bool,
}

/// A stream-ordered allocator over a fast and a slow tier, for one device.
///
/// An object that will be needed later is [saved](Self::save), [parked](Self::park) once nothing
/// uses its address, and [fetched](Self::fetch) before its next use. An object that must stay
/// reachable is [bound](Self::bind) instead. No other object moves.
///
/// A call that fails loses nothing, and can be made again. If the driver fails a background copy after the
/// call that started it has had its effect, the next call that needs memory reports the error.
pub struct Runtime {
    backend: Arc<dyn Backend>,
    pub(crate) service: Arc<Service>,
    alarms: Arc<Alarms>,
    pub(crate) verifies: bool,
    pub(crate) origins: Origins,
    pub(crate) foreign_streams: Arc<ForeignStreams>,
    numa_threads: Option<NumaThreads>,
    /// Held while a staged copy uses the staging buffers.
    staging: Mutex<()>,
    state: Arc<Mutex<State>>,
}

struct State {
    backend: Arc<dyn Backend>,
    /// `Backend::memory_speed`, cached because every call to the policy needs it.
    memory_speed: f64,
    order: Order,
    fast: PagedHeap,
    slow: SlowTiers,
    engine: Engine,
    objects: Objects,
    sites: Sites,
    policy: Box<dyn Policy>,
    policy_name: String,
    /// A buffer for the policy's answers.
    moves: Vec<Move>,
    /// The streams that the job has been seen to use.
    streams: Vec<Stream>,
    /// The runtime's clock: the bytes allocated, and the bound bytes used, so far.
    clock: u64,
    pass: PassState,
    counts: Counts,
    rounds: Rounds,
    crossings: Crossings,
    alarms: Arc<Alarms>,
    residency: &'static dyn Residency,
    /// The state of `Copying` and of `InPlace`, respectively.
    switching: Switching,
    levels: Option<NumaTiers>,
    rebuilding: Rebuilding,
    timer: Timer,
    forecasts: Forecasts,
    graphs: Graphs,
    observers: Observers,
    lending: Option<lending::Lending>,
    /// A failure that no call has reported yet.
    unreported: Option<Box<Error>>,
}

/// What a policy plans for: a forward and its backward or, once objects are bound, a step.
#[derive(Default)]
struct PassState {
    is_open: bool,
    /// Whether it has fetched anything that it saved.
    has_fetched: bool,
    number: u64,
    began: u64,
    /// How many of the pass's saved objects are still held, and how many have been freed or unsaved.
    saved: usize,
    let_go: usize,
    /// How many forwards have followed a backward since a pass last let go of all that it saved.
    overlaps: u32,
    /// Whether the fast tier has ever run out of room.
    has_overflowed: bool,
    /// Whether any operator has been deferred or run in tiles.
    has_tiles: bool,
    /// Under a shortage, how many of a forward's first results the owner watches, unless it watches all.
    head: Option<NonZeroUsize>,
    /// How far the slow tier could grow as the pass began. The limit is slow to read, so this is `None` until
    /// memory has been short.
    host_limit: Option<Bytes>,
    is_survey: bool,
    /// The latest pass that wrote an object back only when its room was needed.
    last_late_write: Option<u64>,
    /// The bytes a second at which objects have been written back so far.
    link: Option<f64>,
}

#[derive(Default)]
struct Counts {
    steps: u64,
    passes: u64,
    on_demand: Bytes,
    spilled: Bytes,
    recomputed: Bytes,
    tiled: Bytes,
    compressed: Bytes,
    across_link: Bytes,
    /// The estimated seconds spent on rebuilds.
    rebuilding: f64,
    out_of_memory: u64,
    /// What the job would hold with no budget: now, at its overall peak, and at its peak in this round.
    live: Bytes,
    needed: Bytes,
    needed_in_round: Bytes,
}

impl Counts {
    #[inline]
    fn add_live(&mut self, size: Bytes) {
        self.live += size;
        self.needed = self.needed.max(self.live);
        self.needed_in_round = self.needed_in_round.max(self.live);
    }
}

impl Runtime {
    /// Opens the backend that `config` names. `device` is the CUDA ordinal, if that is a GPU.
    pub fn open(config: &Config, registry: &Registry, device: u32) -> Result<Self> {
        let mut backend = backend::open(config.backend, device)?;
        if backend.spec().kind == "cpu" {
            backend = backend::open_cpu(&config.numa)?;
        }
        Self::new(config, registry, backend)
    }

    /// Runs on a simulated device, for tests.
    pub fn simulated(config: &Config, registry: &Registry, sim: &Sim) -> Result<Self> {
        Self::new(config, registry, Arc::new(sim.clone()))
    }

    pub(crate) fn new(
        config: &Config,
        registry: &Registry,
        backend: Arc<dyn Backend>,
    ) -> Result<Self> {
        let service = Arc::new(Service::start(backend.clone())?);
        let others = OtherTiers::open(&config.others, &service)?;
        let policy = registry.build(config)?;
        let sizes = sizing::Sizes::choose(config, &*backend)?;
        let order = Order::new(backend.clone());
        let foreign_streams = order.foreign.clone();
        let (observers, origins) = Observers::new(config, backend.spec(), sizes.budget)?;
        let mut fast =
            PagedHeap::new(service.clone(), sizes.largest_budget, sizes.page, &config.pool)?;
        if sizes.budget < sizes.largest_budget {
            fast.set_budget(sizes.budget)?;
        }
        let levels = NumaTiers::new(config, &*backend, &sizes)?;
        let alarms = Arc::new(Alarms::new(observers.is_recording(), levels.is_none()));
        let state = State {
            backend: backend.clone(),
            memory_speed: backend.memory_speed(),
            order,
            fast,
            slow: others.before(PinnedHeap::new(service.clone(), sizes.host_budget)),
            engine: Engine::new(backend.clone(), config.verify)?,
            objects: Objects::default(),
            sites: Sites::default(),
            policy,
            policy_name: config.policy.clone(),
            moves: Vec::new(),
            streams: Vec::new(),
            clock: 0,
            pass: PassState::default(),
            counts: Counts::default(),
            rounds: Rounds::default(),
            crossings: Crossings::default(),
            alarms: alarms.clone(),
            switching: Switching::default(),
            rebuilding: Rebuilding::default(),
            timer: Timer::new(backend.clone(), foreign_streams.clone()),
            forecasts: Forecasts::default(),
            graphs: Graphs::default(),
            observers,
            lending: None,
            unreported: None,
            residency: if levels.is_some() { &InPlace } else { &Copying },
            levels,
        };
        let state = Arc::new(Mutex::new(state));
        let numa_threads = NumaThreads::start(config, &state)?;
        Ok(Self {
            backend,
            service,
            alarms,
            verifies: config.verify,
            origins,
            foreign_streams,
            numa_threads,
            staging: Mutex::default(),
            state,
        })
    }

    /// Has `observer` told of every change to the fast tier. Call it before any allocation.
    #[cfg_attr(not(feature = "python"), allow(dead_code))]
    pub(crate) fn observe(&self, observer: Arc<dyn Observer>) {
        self.state.lock().fast.changes.0 = Some(observer);
    }

    /// A new stream, which lives as long as the runtime.
    pub fn create_stream(&self) -> Result<Stream> {
        self.backend.create_stream()
    }

    /// The id of the site with this name.
    pub fn site(&self, name: &str) -> SiteId {
        self.state.lock().site(name)
    }

    pub(crate) fn site_name(&self, site: SiteId) -> String {
        self.state.lock().sites.name(site).to_owned()
    }

    /// Allocates an object that later work on `stream` may use.
    pub fn allocate(&self, size: Bytes, stream: Stream) -> Result<Allocation> {
        self.allocate_from(self.origins.here(size, Vec::new), size, stream, None)
    }

    /// Frees an object, parked or not. The work that is queued on its streams may still use it.
    pub fn free(&self, id: ObjectId) -> Result<()> {
        self.state.lock().free(id)
    }

    /// Says that `stream` uses the object too, so that a free waits for that stream's work.
    /// It may be [another GPU's](Stream::on_gpu).
    pub fn record_stream(&self, id: ObjectId, stream: Stream) -> Result<()> {
        self.noting(Action::RecordStream, Some(id), Some(stream)).record_stream(id, stream)
    }

    /// Says that the object is being used on `stream` and will be needed again.
    pub fn save(&self, id: ObjectId, site: SiteId, stream: Stream) -> Result<()> {
        let mut state = self.noting(Action::Save(site), Some(id), Some(stream));
        state.save(id, site, stream).inspect(|()| consulting::run_task(&mut state, stream))
    }

    /// Says that a saved object, though it lives on, will not be fetched again. A free implies it.
    pub fn unsave(&self, id: ObjectId) -> Result<()> {
        self.noting(Action::Unsave, Some(id), None).unsave(id)
    }

    /// Gives up the object's address and keeps its content. Work that is queued may still use it.
    pub fn park(&self, id: ObjectId) -> Result<()> {
        self.state.lock().park(id)
    }

    /// Makes the object usable by later work on `stream`, maybe at a new address.
    pub fn fetch(&self, id: ObjectId, stream: Stream) -> Result<Allocation> {
        self.fetch_beside(id, stream, None)
    }

    /// Makes an object movable although its [`Owner`] can reach it at any time. Its address stays
    /// valid until the owner is given another, which happens only in [`switch`](Self::switch) and
    /// [`settle`](Self::settle). Binding it again changes its site.
    pub fn bind(&self, id: ObjectId, kind: Kind, site: SiteId) -> Result<()> {
        self.noting(Action::Bind(kind, site), Some(id), None).bind(id, kind, site)
    }

    /// Keeps an object in one tier whatever the policy says, from when it is next out of use. An
    /// activation that is kept in the slow tier still comes back when it is fetched.
    pub fn pin(&self, id: ObjectId, tier: Tier) -> Result<()> {
        self.noting(Action::Pin(tier), Some(id), None).pin(id, tier)
    }

    /// A switch point. `uses` are the bound objects that the next work on `stream` needs, each with
    /// whether it will be written. Those of earlier calls are out of use from now on.
    pub fn switch(
        &self,
        uses: &[(ObjectId, bool)],
        stream: Stream,
        owner: &mut dyn Owner,
    ) -> Result<()> {
        self.switch_after(0, uses, stream, owner)
    }

    /// Switches every bound object that is being prefetched. Call it before code that may write
    /// to them without the owner's knowledge.
    pub fn settle(&self, stream: Stream, owner: &mut dyn Owner) -> Result<()> {
        self.noting(Action::Settle, None, Some(stream)).beside_graphs(stream, owner, State::settle)
    }

    /// Marks the end of a training step.
    pub fn step(&self) -> Result<()> {
        self.let_kernels_end(|state| {
            state.fast.has_excess() || state.fast.overdraft() > Bytes::ZERO
        })?;
        let mut state = self.state.lock();
        state.counts.steps += 1;
        state.afterwards(|state| state.note_step(&self.origins));
        state.end_pass();
        state.forecast_step();
        state.end_round();
        state.attempt(|_| Ok(()))
    }

    /// Ends the current pass, if it holds no saved object. Call it after work outside a step, like inference.
    pub fn end_idle_pass(&self) -> Result<()> {
        self.end_pass_if_idle();
        Ok(())
    }

    /// Copies `bytes` to the start of an object that is not parked, and waits for `stream`.
    pub fn write(&self, id: ObjectId, bytes: &[u8], stream: Stream) -> Result<()> {
        let mut state = self.state.lock();
        if bytes.len() > state.objects.in_use(id)?.requested.usize() {
            return Err(Error::Object { id, problem: "is smaller than what is written to it" });
        }
        let addr = state.join(id, stream)?;
        // A kernel on the stream may be waiting for pages, which takes the lock.
        drop(state);
        self.backend.write(bytes, addr, stream)
    }

    /// The content of an object that is not parked. It waits for `stream`.
    pub fn read(&self, id: ObjectId, stream: Stream) -> Result<Vec<u8>> {
        let mut state = self.state.lock();
        let mut bytes = vec![0; state.objects.in_use(id)?.requested.usize()];
        let addr = state.join(id, stream)?;
        drop(state);
        self.backend.read(addr, &mut bytes, stream)?;
        Ok(bytes)
    }

    /// Gives a tier's unused memory back to the system. It waits for the work that used it.
    pub fn trim(&self, tier: Tier) -> Result<()> {
        self.let_kernels_end(|_| true)?;
        let state = &mut *self.noting(Action::Trim(tier), None, None);
        state.recall();
        state.residency.trim(state, tier);
        let State { fast, slow, order, streams, graphs, .. } = state;
        let Some(&stream) = streams.first().filter(|_| !graphs.is_capturing()) else {
            return Ok(());
        };
        match tier {
            Tier::Fast => fast.trim(stream, order),
            Tier::Slow => slow.trim(stream, order).map(drop),
        }
    }

    /// Waits for the copies in flight and stops the workers that time them, so that the figures
    /// are complete and the process can exit. It ends the trace. The runtime still works afterwards.
    pub fn finish(&self) {
        self.numa_threads.iter().for_each(NumaThreads::finish);
        self.state.lock().engine.stop();
        let wants_curve = self.state.lock().observers.is_kept();
        let curve = wants_curve.then(|| self.curve()).flatten();
        self.state.lock().end_trace(curve);
    }

    /// Delays each later copy, so that tests can provoke races.
    #[doc(hidden)]
    pub fn delay_copies(&self, write_back: Duration, fetch: Duration) {
        let engine = &mut self.state.lock().engine;
        (engine.outbound.delay, engine.inbound.delay) = (write_back, fetch);
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // The heaps release their memory next.
        _ = self.order.drain_all();
    }
}
