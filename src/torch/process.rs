//! The process's runtimes, one for each device. The shim's calls carry no state, which forces
//! this global.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard, ReentrantMutex};

use super::occupancy::Occupancy;
use super::shim;
use super::storage_table::{Reach, StorageTable};
use crate::backend::limits::LOCAL_RANKS;
use crate::policy::Registry;
use crate::policy::halo::Halo;
use crate::policy::halo::plan::{Ranking, RankingRequest};
use crate::{Bytes, Config, Error, Result, Runtime, Sim, Size};

pub(crate) const MOST_DEVICES: usize = 64;
/// The name under which a policy that is written in Python runs.
pub(crate) const PYTHON_POLICY: &str = "python";

static CONFIG: Mutex<Option<Config>> = Mutex::new(None);
static DEVICES: [OnceLock<Device>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];
/// No device from this index on is open.
static DEVICE_LIMIT: AtomicUsize = AtomicUsize::new(0);
/// What the script has asked of its devices, which holds for those that are opened later too.
static WISHES: Mutex<Wishes> =
    Mutex::new(Wishes { fractions: [1.0; MOST_DEVICES], has_nccl: false, simulated: Vec::new() });
static IS_WATCHING: AtomicBool = AtomicBool::new(true);
/// A bit for each device that wants lineage recorded.
static RECORDS_LINEAGE: AtomicU64 = AtomicU64::new(0);
/// Whether any storage may still have a claim. This lock orders the changes between resting and watching, and
/// is taken after a storage table's.
static HAS_CLAIMS: Mutex<bool> = Mutex::new(true);
static ON_WAKING: OnceLock<fn()> = OnceLock::new();
/// A callback for the first time that the job is seen to repeat without marking a step. It runs under a
/// storage table's lock.
pub(crate) static ON_PERIOD: Mutex<Option<fn()>> = Mutex::new(None);
static IS_TRACED: AtomicBool = AtomicBool::new(false);
/// Whether the script has disabled halomem, so that nothing ends a rest.
pub(super) static IS_OFF: AtomicBool = AtomicBool::new(false);
/// Whether devices open for a [survey](Runtime::begin_survey).
pub(crate) static IS_SURVEY: AtomicBool = AtomicBool::new(false);
/// A callback for when a device has opened or has notices. It runs on any thread, maybe under any lock.
pub(crate) static ON_NOTICE: OnceLock<fn()> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);

/// What is left free for NCCL beside the usual margin, up to a sixteenth of the card. It takes its
/// buffers at a communicator's first use, all at once.
const NCCL_MARGIN: Bytes = Bytes::mib(1280);

struct Wishes {
    fractions: [f64; MOST_DEVICES],
    has_nccl: bool,
    simulated: Vec<Sim>,
}

/// A runtime, and PyTorch's side of its objects.
pub(crate) struct Device {
    pub index: usize,
    pub runtime: Runtime,
    /// Taken before the runtime's lock. Nothing waits for the GIL, or runs Python, under either.
    pub storages: Mutex<StorageTable>,
    /// Taken before the storage table's lock, by a rebuild and by a write to a storage that a
    /// rebuild may read. Take it with `threads::lock`.
    pub(super) rebuilding: ReentrantMutex<()>,
    pub is_capturing: AtomicBool,
    pub occupancy: Arc<Occupancy>,
    pub min_object: Bytes,
    pub ranking_requests: Arc<Mutex<Vec<RankingRequest>>>,
}

impl Device {
    pub fn is_capturing(&self) -> bool {
        self.is_capturing.load(Ordering::Relaxed)
    }
}

/// Sets what runtimes are opened with. False, and no change, if one is open already.
pub(crate) fn configure(config: Config) -> bool {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    let mut current = CONFIG.lock();
    if open_devices().next().is_some() {
        return false;
    }
    super::extensions::add_borrowers(&config.borrowers);
    IS_TRACED.store(config.pool.trace.is_some(), Ordering::Relaxed);
    if current.replace(config).is_none() {
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
    true
}

pub(super) fn is_traced() -> bool {
    IS_TRACED.load(Ordering::Relaxed)
}

/// Reads or changes what later devices are opened with.
pub(crate) fn with_config<T>(work: impl FnOnce(&mut Config) -> T) -> Option<T> {
    CONFIG.lock().as_mut().map(work)
}

/// Leaves this process one of `ranks` equal shares of the host's memory, and of the host budget.
/// False if a runtime has started with another share of that budget, which it keeps.
pub(crate) fn share_host(ranks: NonZeroU64) -> bool {
    let config = CONFIG.lock();
    let is_same = LOCAL_RANKS.swap(ranks.get(), Ordering::Relaxed) == ranks.get();
    let has_budget = config.as_ref().is_some_and(|config| config.host_budget.is_some());
    is_same || !has_budget || open_devices().next().is_none()
}

fn with_own_share(mut config: Config) -> Config {
    let ranks = LOCAL_RANKS.load(Ordering::Relaxed);
    config.host_budget = config.host_budget.map(|size| match size {
        Size::Exact(bytes) => Size::Exact(bytes / ranks),
        Size::Percent(percent) => Size::Percent(percent / ranks as f64),
    });
    config
}

/// Whether this is a forked child, which must leave the runtime alone: it has the runtime's memory but not
/// its threads, and its locks may be taken.
pub(crate) fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// The device's runtime, opened at its first use so that a script can still choose its GPU.
pub(crate) fn device(index: usize) -> Result<&'static Device> {
    if let Some(device) = open_device(index) {
        return Ok(device);
    }
    if is_forked() {
        return Err(Error::Config("halomem does not work in a forked child; use 'spawn'".into()));
    }
    let slot =
        DEVICES.get(index).ok_or_else(|| Error::NoGpu(format!("there is no GPU {index}")))?;
    let config = CONFIG.lock();
    let config = config.as_ref().ok_or_else(|| Error::Config("halomem is not enabled".into()))?;
    if let Some(device) = slot.get() {
        return Ok(device);
    }
    let (ranking_requests, mut registry) = (Arc::default(), Registry::default());
    let ranking = Ranking::Delegated(Arc::clone(&ranking_requests));
    registry.add(PYTHON_POLICY, move |params| Halo::new(params, ranking.clone()));
    let (mut config, wishes) = (with_own_share(config.clone()), WISHES.lock());
    config.share_of_card = Size::Percent(wishes.fractions[index] * 100.0);
    let runtime = match wishes.simulated.get(index) {
        None => Runtime::open(&config, &registry, index as u32)?,
        Some(sim) => Runtime::simulated(&config, &registry, sim)?,
    };
    // SAFETY: the shim only reads the event.
    let occupancy =
        Arc::new(Occupancy::new(index, |event| unsafe { (shim::calls().record)(event) }));
    runtime.observe(occupancy.clone());
    if wishes.has_nccl {
        leave_room_for_nccl(&runtime)?;
    }
    // Grant access up front, since NCCL's kernels may use another GPU's tensors without telling the
    // allocator. Failures are ignored: a card can have only so many peers, and PyTorch asks again for those
    // that it needs.
    for other in open_devices() {
        _ = runtime.grant_access(other.index as u32);
        _ = other.runtime.grant_access(index as u32);
    }
    let ((rebuilding, is_capturing), min_object) = (Default::default(), config.min_object);
    // A survey, rules and a trace of the state need every use, whether or not memory is short.
    let is_survey = IS_SURVEY.load(Ordering::Relaxed);
    let needs_all = is_survey
        || !config.rules.is_empty()
        || (config.pool.trace.is_some() && config.pool.trace_state);
    if is_survey {
        runtime.begin_survey()?;
    }
    let reach = if needs_all { Reach::Unsaved } else { Reach::Nothing };
    let storages = Mutex::new(StorageTable { reach, ..StorageTable::default() });
    DEVICE_LIMIT.fetch_max(index + 1, Ordering::Release);
    let device = slot.get_or_init(|| Device {
        index,
        runtime,
        storages,
        rebuilding,
        is_capturing,
        occupancy,
        min_object,
        ranking_requests,
    });
    if let Some(&listener) = ON_NOTICE.get() {
        device.runtime.listen(listener);
        listener();
    }
    Ok(device)
}

/// Keeps the device's budget within a share of its card.
pub(crate) fn set_fraction(index: usize, fraction: f64) -> Result<()> {
    let is_valid = (0.0..=1.0).contains(&fraction) && index < MOST_DEVICES;
    if !is_valid {
        return Err(Error::Config(format!("{fraction} is not a fraction of GPU {index}'s memory")));
    }
    WISHES.lock().fractions[index] = fraction;
    let runtime = &device(index)?.runtime;
    wake();
    runtime.limit_budget(Size::Percent(fraction * 100.0).of(runtime.backend().spec().fast_total))
}

pub(crate) fn fraction(index: usize) -> f64 {
    WISHES.lock().fractions.get(index).copied().unwrap_or(1.0)
}

pub(crate) fn expect_nccl() -> Result<()> {
    WISHES.lock().has_nccl = true;
    open_devices().try_for_each(|device| leave_room_for_nccl(&device.runtime))
}

fn leave_room_for_nccl(runtime: &Runtime) -> Result<()> {
    runtime.widen_margin(NCCL_MARGIN.min(runtime.backend().spec().fast_total / 16))
}

pub(crate) fn simulate(gpus: Vec<Sim>) {
    WISHES.lock().simulated = gpus;
}

/// Whether new storages are watched.
pub(crate) fn is_watching() -> bool {
    IS_WATCHING.load(Ordering::Relaxed)
}

/// Stops watching. Once `give_up` has left no claim on any device, operators skip the shim.
pub(super) fn rest(give_up: impl Fn(&mut StorageTable) -> bool) {
    let mut has_claims = HAS_CLAIMS.lock();
    IS_WATCHING.store(false, Ordering::Relaxed);
    if *has_claims {
        let are_gone = MutexGuard::unlocked(&mut has_claims, || {
            open_devices().all(|device| give_up(&mut device.storages.lock()))
        });
        // Another thread may have ended the rest meanwhile.
        *has_claims = !are_gone || is_watching();
        shim::set_watching(is_watching(), *has_claims);
    }
}

pub(super) fn wake() {
    if IS_OFF.load(Ordering::Relaxed) {
        return;
    }
    let mut has_claims = HAS_CLAIMS.lock();
    *has_claims = true;
    shim::set_watching(true, true);
    if !IS_WATCHING.swap(true, Ordering::Relaxed) {
        ON_WAKING.get().inspect(|callback| callback());
    }
}

/// Has `callback` called as each rest ends, on any thread and maybe under a storage table's lock.
pub(crate) fn on_waking(callback: fn()) {
    ON_WAKING.get_or_init(|| callback);
}

/// Whether lineage is being recorded, as it is while any device has been short of memory or soon may be.
pub(crate) fn records_lineage() -> bool {
    RECORDS_LINEAGE.load(Ordering::Relaxed) != 0
}

pub(crate) fn record_lineage(device: usize, is_wanted: bool) {
    match is_wanted {
        true => RECORDS_LINEAGE.fetch_or(1 << device, Ordering::Relaxed),
        false => RECORDS_LINEAGE.fetch_and(!(1 << device), Ordering::Relaxed),
    };
}

pub(crate) fn open_device(index: usize) -> Option<&'static Device> {
    DEVICES.get(index)?.get().filter(|_| !is_forked())
}

pub(crate) fn open_devices() -> impl Iterator<Item = &'static Device> {
    (0..DEVICE_LIMIT.load(Ordering::Acquire)).filter_map(open_device)
}
