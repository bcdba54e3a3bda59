//! The process's runtimes, one for each device. PyTorch's callbacks carry no state, which forces
//! this global.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::ledger::Ledger;
use crate::backend::limits::LOCAL_RANKS;
use crate::policy::Registry;
use crate::policy::halo::Halo;
use crate::policy::halo::ranking::{Question, Ranking};
use crate::{Bytes, Config, Error, Result, Runtime, Size};

pub(super) const MOST_DEVICES: usize = 64;
/// The name under which a policy that is written in Python runs.
pub(super) const PYTHON_POLICY: &str = "python";

static CONFIG: Mutex<Option<Config>> = Mutex::new(None);
static DEVICES: [OnceLock<Device>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];
/// No device from this index on is open.
static DEVICE_LIMIT: AtomicUsize = AtomicUsize::new(0);
static FORKED: AtomicBool = AtomicBool::new(false);

/// A runtime, and PyTorch's side of its objects.
pub(super) struct Device {
    pub index: usize,
    pub runtime: Runtime,
    /// Taken before the runtime's lock. Nothing waits for the GIL, or runs Python, under either.
    pub ledger: Mutex<Ledger>,
    pub min_object: Bytes,
    pub questions: Arc<Mutex<Vec<Question>>>,
}

/// Sets what runtimes are opened with. False, and no change, if one is open already.
pub(super) fn configure(config: Config) -> bool {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    let mut current = CONFIG.lock();
    if open_devices().next().is_some() {
        return false;
    }
    if current.replace(config).is_none() {
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
    true
}

/// Leaves this process one of `ranks` equal shares of the host's memory, and of the host budget.
/// False if a runtime has started with another share of that budget, which it keeps.
pub(super) fn share_host(ranks: NonZeroU64) -> bool {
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

/// A forked child has the runtime's memory, but not its threads, and maybe its locks taken. It
/// leaves all of that alone.
pub(super) fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// The device's runtime, opened at its first use so that a script can still choose its GPU.
pub(super) fn device(index: usize) -> Result<&'static Device> {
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
    let (questions, mut registry) = (Arc::default(), Registry::default());
    let ranking = Ranking::Delegated(Arc::clone(&questions));
    registry.add(PYTHON_POLICY, move |params| Halo::new(params, ranking.clone()));
    let runtime = Runtime::open(&with_own_share(config.clone()), &registry, index as u32)?;
    let (ledger, min_object) = (Mutex::default(), config.min_object);
    DEVICE_LIMIT.fetch_max(index + 1, Ordering::Release);
    Ok(slot.get_or_init(|| Device { index, runtime, ledger, min_object, questions }))
}

pub(super) fn open_device(index: usize) -> Option<&'static Device> {
    DEVICES.get(index)?.get().filter(|_| !is_forked())
}

pub(super) fn open_devices() -> impl Iterator<Item = &'static Device> {
    (0..DEVICE_LIMIT.load(Ordering::Acquire)).filter_map(open_device)
}
