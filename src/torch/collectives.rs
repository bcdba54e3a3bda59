//! Collectives that go on after their operators have returned, on streams and threads that we don't
//! see. Their storages stay in use until the collective is known to have ended.
//!
//! Waiting for a collective could hang the job, since a peer may need this rank to go on first. So they are
//! only polled. But the host runs ahead of the collectives, whose tensors could leave no room for the next
//! operator. So under a shortage the host pauses, for a bounded time, while they hold much of the budget.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::process::Device;
use super::shim::calls;
use crate::{ObjectId, Result};

/// Some kinds of work never say that they have ended. After this long, or at the end of this many steps,
/// their storages are fixed and the work is let go.
const PATIENCE: Duration = Duration::from_secs(10);
const MOST_STEPS: u32 = 3;
/// The host pauses while the collectives in flight hold more than this share of the budget.
const MOST_HELD: f64 = 0.25;
/// If no collective ends during a pause this long, the collectives may be waiting for this rank. The rank
/// then stops pausing for `DISTRUST` steps, and for `DISTRUST` times as many after each further timeout.
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
const DISTRUST: u32 = 8;
const POLL_EVERY: Duration = Duration::from_micros(100);

/// A reference to a collective's `Work`. No lock may be held while it is polled or dropped.
pub(crate) struct Work(*mut c_void);

// SAFETY: PyTorch's own threads share it too.
unsafe impl Send for Work {}

struct InFlight {
    work: Work,
    uses: Vec<(&'static Device, ObjectId)>,
    /// For a synchronous collective, the thread that waits for it before its next operator.
    waiter: Option<ThreadId>,
    /// The share of the budget that the collective's tensors take. Zero until objects are bound.
    held: f64,
    began: Instant,
    steps: u32,
}

static IN_FLIGHT: Mutex<VecDeque<InFlight>> = Mutex::new(VecDeque::new());
static HAS_ANY: AtomicBool = AtomicBool::new(false);
static PAUSES: Mutex<Pauses> = Mutex::new(Pauses { in_vain: 0, steps_without: 0 });

struct Pauses {
    /// How many pauses have timed out.
    in_vain: u32,
    /// How many more steps must end before the host may pause again.
    steps_without: u32,
}

impl Pauses {
    fn give_up(&mut self) {
        self.in_vain += 1;
        self.steps_without = DISTRUST.saturating_pow(self.in_vain);
    }

    fn end_step(&mut self) {
        self.steps_without = self.steps_without.saturating_sub(1);
    }
}

impl Work {
    /// # Safety
    /// `work` is null, or a reference that the shim has handed over.
    pub unsafe fn adopt(work: *mut c_void) -> Option<Self> {
        (!work.is_null()).then(|| Self(work))
    }

    fn has_ended(&self) -> bool {
        // SAFETY: we own it.
        unsafe { (calls().has_ended)(self.0) }
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { (calls().forget_work)(self.0) };
    }
}

/// Whether a collective has read its tensors' addresses by the time its operator returns, so that the barrier
/// can be armed again. That holds on a GPU. On a CPU it reads them later, on a thread of its own.
fn takes_addresses_at_once(device: &Device) -> bool {
    device.runtime.backend().spec().kind == "cuda"
}

/// Keeps the storages in `uses` in use until `work` has ended.
pub(super) fn add(work: Work, uses: Vec<(&'static Device, ObjectId)>, is_async: bool) {
    for &(device, id) in uses.iter().filter(|it| takes_addresses_at_once(it.0)) {
        device.storages.lock().set_served(id, true);
    }
    let waiter = (!is_async).then(|| thread::current().id());
    let share = |&(device, id): &(&Device, ObjectId)| {
        device.runtime.size_of(id).0 as f64 / device.runtime.capacity().0 as f64
    };
    let held = uses.iter().filter(|it| it.0.is_binding()).map(share).sum();
    put_back(InFlight { work, uses, waiter, held, began: Instant::now(), steps: 0 });
}

/// Polls the collectives in flight in turn, up to the first that is still running. It pauses there while they
/// hold more than `MOST_HELD` of the budget.
#[inline]
pub(super) fn look() -> Result<()> {
    if HAS_ANY.load(Ordering::Relaxed) { look_until_there_is_room() } else { Ok(()) }
}

fn look_until_there_is_room() -> Result<()> {
    let held = || IN_FLIGHT.lock().iter().map(|it| it.held).sum::<f64>();
    let mut pause = None;
    loop {
        if look_at_one(0)? {
            pause = None;
        } else if held() <= MOST_HELD || PAUSES.lock().steps_without > 0 {
            return Ok(());
        } else if pause.get_or_insert_with(Instant::now).elapsed() > LONGEST_PAUSE {
            PAUSES.lock().give_up();
        } else {
            thread::sleep(POLL_EVERY);
        }
    }
}

pub(super) fn end_step() -> Result<()> {
    PAUSES.lock().end_step();
    let count = IN_FLIGHT.lock().len();
    (0..count).try_for_each(|_| look_at_one(1).map(drop))
}

/// Polls the next collective, after adding `steps` to its age. True if its storages were released.
fn look_at_one(steps: u32) -> Result<bool> {
    let mut all = IN_FLIGHT.lock();
    let next = all.pop_front();
    HAS_ANY.store(!all.is_empty(), Ordering::Relaxed);
    drop(all);
    let Some(mut next) = next else { return Ok(false) };
    next.steps += steps;
    if next.waiter != Some(thread::current().id()) && !next.work.has_ended() {
        if next.steps < MOST_STEPS && next.began.elapsed() < PATIENCE {
            put_back(next);
            return Ok(false);
        }
        next.uses.iter().try_for_each(|&(device, id)| device.fix(id, false))?;
    }
    for &(device, id) in &next.uses {
        let is_served = takes_addresses_at_once(device);
        let storages = &mut *device.storages.lock();
        if is_served {
            storages.set_served(id, false);
        }
        storages.end_use(id, true);
    }
    Ok(true)
}

fn put_back(collective: InFlight) {
    let all = &mut *IN_FLIGHT.lock();
    all.push_back(collective);
    HAS_ANY.store(true, Ordering::Relaxed);
}
