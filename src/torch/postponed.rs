//! The last pieces of an optimizer's update, which wait until the next forward needs them.
//!
//! An update that is larger than the budget waits for its state to come in. If a piece is *postponed*, its
//! state can arrive while the first layers run. The piece keeps its tensors alive, and runs before anything
//! else uses one of them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::operators;
use super::process::{self, Device};
use super::program::Call;
use super::storage::{Retained, Storage};
use super::table::{Access, Phase};
use super::{claims, extensions, gil, shim, threads};
use crate::{Bytes, Error, Result};

/// At most an update's bytes divided by this are postponed. Their gradients stay alive meanwhile, and one
/// forward can overlap only so much copying.
const UPDATES_PER_TAIL: u64 = 3;

struct Piece {
    number: u64,
    call: Call,
    inputs: Vec<(Retained, Access)>,
}

#[derive(Default)]
struct Queue {
    /// The one device that has pieces.
    device: Option<&'static Device>,
    pieces: VecDeque<Piece>,
    /// The number of the last piece that uses each storage, by its context.
    last_uses: FxHashMap<u64, u64>,
    /// The index, among all the inputs that pieces write, of the next one to check for deletion
    /// by the script.
    checked: usize,
    /// Whether the holder of the device's `rebuilding` lock is running a piece.
    is_running: bool,
}

/// Nothing enters the runtime, and no storage is dropped, under this lock.
static QUEUE: Mutex<Option<Queue>> = Mutex::new(None);
static HAS_PIECES: AtomicBool = AtomicBool::new(false);
static PIECES_SO_FAR: AtomicU64 = AtomicU64::new(0);
/// If set, whether to postpone. By default only a GPU does: a CPU has no copies to overlap, and its tensors
/// can be read without an operator.
pub(crate) static OVERRIDE: Mutex<Option<bool>> = Mutex::new(None);

fn with_queue<T>(work: impl FnOnce(&mut Queue) -> T) -> T {
    work(QUEUE.lock().get_or_insert_default())
}

pub(crate) fn pieces_so_far() -> u64 {
    PIECES_SO_FAR.load(Ordering::Relaxed)
}

impl Device {
    /// How many bytes to postpone at the end of an update whose tensors take `total` together.
    pub fn tail_of_update(&self, total: Bytes) -> Bytes {
        let is_wanted = OVERRIDE.lock().unwrap_or(self.runtime.backend().peering().is_some())
            && shim::current_phase() != Phase::Backward
            && !operators::is_any_running()
            // An extension that bypasses a tensor's accessors could read a stale weight without our knowing.
            && !extensions::are_loaded();
        // About half of a piece is state, and only the state that does not fit is in the slow tier.
        // A survey records the step as it would run under smaller budgets.
        let is_survey = process::IS_SURVEY.load(Ordering::Relaxed);
        let excess = if is_survey { total } else { total.saturating_sub(self.runtime.capacity()) };
        if is_wanted { (excess * 2).min(total / UPDATES_PER_TAIL) } else { Bytes::ZERO }
    }

    /// Postpones a call on these storages. False if it has to run now, since a storage could be used unseen.
    pub fn postpone(&'static self, call: Call, uses: &[(Storage, Access)]) -> Result<bool> {
        gil::with(|| {
            let _rebuilding = threads::lock(&self.rebuilding);
            let is_free = with_queue(|it| it.device.is_none_or(|it| it.index == self.index));
            let Some(inputs) = is_free.then(|| self.take_inputs(uses)).transpose()?.flatten()
            else {
                return Ok(false);
            };
            let number = PIECES_SO_FAR.fetch_add(1, Ordering::Relaxed);
            let contexts = inputs.iter().map(|it| (it.0.storage().view().context, number));
            let last_uses: Vec<_> = contexts.collect();
            with_queue(|queue| {
                queue.device = Some(self);
                queue.last_uses.extend(last_uses);
                queue.pieces.push_back(Piece { number, call, inputs });
                HAS_PIECES.store(true, Ordering::Release);
            });
            Ok(true)
        })
    }

    /// Retains a piece's inputs. Small read-only ones are copied, since a step count is soon written again.
    fn take_inputs(&self, uses: &[(Storage, Access)]) -> Result<Option<Vec<(Retained, Access)>>> {
        let is_copied = |&(storage, access): &(Storage, Access)| {
            access == Access::Read && Bytes(storage.view().size) < self.min_object
        };
        let keep = |storage, access| {
            let Some((_, id)) = claims::claimed(storage).filter(|it| it.0.index == self.index)
            else {
                return Ok(None);
            };
            // From now on nothing may be rebuilt from the old content.
            if access != Access::Read {
                self.before_write(id, self.current_stream()?)?;
            }
            let storages = self.storages.lock();
            let idle = storages.claims.get(&id).filter(|claim| claim.users == 0);
            Ok::<_, Error>(idle.and_then(|claim| claim.storage.retain()))
        };
        let mut inputs = Vec::new();
        for used @ &(storage, access) in uses {
            let input = match is_copied(used) {
                true => {
                    run_before(storage.view().context)?;
                    Some(operators::copy(storage)?)
                }
                false => keep(storage, access)?,
            };
            let Some(input) = input else { return Ok(None) };
            inputs.push((input, access));
        }
        Ok(Some(inputs))
    }

    /// Runs the pieces up to number `last`.
    fn run_pieces(&self, last: u64) -> Result<()> {
        if self.is_capturing() {
            let problem = "an optimizer's update has to end before a graph is captured";
            return Err(Error::Config(problem.into()));
        }
        let _rebuilding = threads::lock(&self.rebuilding);
        let next = |queue: &mut Queue| {
            let is_due = !queue.is_running && queue.pieces.front()?.number <= last;
            queue.is_running |= is_due;
            is_due.then(|| queue.pieces.pop_front())?
        };
        while let Some(piece) = with_queue(next) {
            let mut is_spent = false;
            let outcome = self.run_piece(&piece, &mut is_spent);
            let _spent = with_queue(|queue| queue.end_piece(piece, is_spent));
            outcome?;
        }
        Ok(())
    }

    /// The script ordered its streams for the moment of its call, so the piece waits for all streams, and
    /// they all wait for it. It is no part of whatever operator or graph has asked for it.
    fn run_piece(&self, piece: &Piece, is_spent: &mut bool) -> Result<()> {
        let stream = self.current_stream()?;
        let uses: Vec<_> = piece.inputs.iter().map(|it| (it.0.storage(), it.1)).collect();
        let launch = || {
            *is_spent = true;
            piece.call.run(&piece.inputs.iter().map(|it| &it.0).collect::<Vec<_>>(), 0).map(drop)
        };
        let ordered = || self.runtime.among_all_streams(stream, launch);
        operators::apart(|| operators::run(&uses, ordered))
    }
}

impl Queue {
    fn is_next_deleted(&mut self) -> bool {
        let inputs = self.pieces.iter().flat_map(|piece| &piece.inputs);
        let written = inputs.filter(|it| it.1 == Access::Write).map(|it| it.0.storage());
        let Some(next) = written.clone().nth(self.checked) else {
            self.checked = 0;
            return false;
        };
        self.checked += 1;
        next.users() as usize <= written.filter(|&it| it == next).count()
    }

    /// Puts a piece back unless it `is_spent`. Otherwise returns it, to be dropped outside the lock.
    fn end_piece(&mut self, piece: Piece, is_spent: bool) -> Option<Piece> {
        self.is_running = false;
        if !is_spent {
            self.pieces.push_front(piece);
            return None;
        }
        self.last_uses.retain(|_, last| *last > piece.number);
        if self.pieces.is_empty() {
            self.device = None;
            HAS_PIECES.store(false, Ordering::Release);
        }
        Some(piece)
    }
}

/// Runs the pieces up to the one that `choose` names.
fn run_up_to(choose: impl FnOnce(&mut Queue) -> Option<u64>) -> Result<()> {
    if !HAS_PIECES.load(Ordering::Acquire) || process::is_forked() {
        return Ok(());
    }
    let Some((device, last)) = with_queue(|it| it.device.zip(choose(it))) else { return Ok(()) };
    gil::with(|| device.run_pieces(last))
}

/// Runs the pieces that use the storage with this context.
pub(super) fn run_before(context: u64) -> Result<()> {
    run_up_to(|queue| queue.last_uses.get(&context).copied())
}

pub(crate) fn run_all() -> Result<()> {
    run_up_to(|_| Some(u64::MAX))
}

/// Called before each operator. Runs all pieces, to free their memory, if no forward may come to need them:
/// once a backward has begun, or the script has deleted a weight or a state. Each call checks one
/// tensor for deletion.
pub(super) fn run_overdue() -> Result<()> {
    run_up_to(|queue| {
        let is_overdue = shim::current_phase() == Phase::Backward || queue.is_next_deleted();
        is_overdue.then_some(u64::MAX)
    })
}
