//! The effects on the storage table of each operator, and of each address that is taken through the barrier.
//!
//! An address that PyTorch takes inside an operator is *borrowed* until that ends. Any other may be
//! kept, so its object is *fixed*: it never moves again, and nothing is rebuilt from it.

use std::cell::RefCell;
use std::sync::Once;

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::collectives::{self, Work};
use super::compiled::GraphCall;
use super::lines::{self, Line};
use super::process::{self, Device};
use super::recording::{self, Inputs, Recorded, Use};
use super::storage::{Retained, Storage};
use super::storage_table::Reach;
use super::table::{Access, Operand, Phase, Taker};
use super::{binding, blocks, claims, shim};
use crate::error::tell;
use crate::{Addr, Bytes, ObjectId, Result};

const UNKNOWN_LAUNCHER: &str = "a compiled graph takes addresses outside the kernel launches that \
    halomem knows. Those tensors stay in place while the graph runs, and are copied and not rebuilt.";
static TOLD_OF_LAUNCHER: Once = Once::new();

/// What kind of thing is running.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    /// An operator.
    Operator,
    /// The launch of a kernel. It counts as an operator, and is known to keep no address.
    Launch,
    /// A compiled graph. It runs operators, and allocates their buffers without the dispatcher.
    Graph,
    /// A function that saves or compares tensors. It reads them where they are.
    Reader,
}

/// An operator that is running on this thread, or a function that counts as one.
struct Running {
    operator: u64,
    /// The kind of thing that is running. A launch is stored as `Operator`, with `is_launch` set.
    manner: Manner,
    is_launch: bool,
    /// Whether it is, or runs inside, a reader.
    is_in_reader: bool,
    /// The number of the first block that may be claimed when this ends. `None` inside another operator,
    /// which may write to new blocks from a parallel loop, where PyTorch forbids the barrier.
    first_block: Option<u64>,
    /// Whether autograd runs or records it, so that its results are unlikely to last.
    is_passing: bool,
    uses: SmallVec<[Use; 4]>,
    /// The operator's inputs, if it is being recorded in the lineage.
    inputs: Option<Inputs>,
    /// The state of the call, for a compiled graph whose saved tensors may leave while it runs.
    run: Option<Box<GraphCall>>,
    /// The operator's source line, while lines are being collected.
    line: Option<Line>,
}

thread_local! {
    static RUNNING: RefCell<Vec<Running>> = const { RefCell::new(Vec::new()) };
}

fn with_running<T>(work: impl FnOnce(&mut Vec<Running>) -> T) -> Option<T> {
    RUNNING.try_with(|running| work(&mut running.borrow_mut())).ok()
}

pub(super) fn is_any_running() -> bool {
    with_running(|all| all.is_empty()) != Some(true)
}

/// What kind of thing this thread is running, if any.
pub(crate) fn innermost() -> Option<Manner> {
    let manner = |it: &Running| if it.is_launch { Manner::Launch } else { it.manner };
    with_running(|all| all.last().map(manner)).flatten()
}

/// `Some` if this thread is running an operator, with that operator's source line if it is known.
pub(crate) fn line() -> Option<Option<Line>> {
    let operator = |it: &&Running| it.manner == Manner::Operator || it.first_block.is_none();
    with_running(|all| all.last().filter(operator).map(|it| it.line)).flatten()
}

/// Starts an operator. True if it can be recorded, and should be.
pub(crate) fn begin(
    operator: u64,
    manner: Manner,
    operands: &[Operand],
    may_record: bool,
) -> Result<bool> {
    let is_launch = manner == Manner::Launch;
    let manner = if is_launch { Manner::Operator } else { manner };
    let outer =
        with_running(|all| all.last().map(|it| (it.manner, it.is_in_reader, it.first_block)));
    // Don't poll inside an operator, which may start a collective and run other operators before it waits.
    if outer.flatten().is_none_or(|outer| outer.0 != Manner::Operator) {
        collectives::look()?;
    }
    let (is_in_reader, first_block) = match outer.flatten() {
        None => (false, Some(blocks::so_far())),
        Some((Manner::Graph, is_in_reader, first_block)) => (is_in_reader, first_block),
        Some((_, is_in_reader, _)) => (is_in_reader, None),
    };
    let is_in_reader = is_in_reader || manner == Manner::Reader;
    // Don't record a nested operator, since the outer one's kernels may write its results unseen.
    let is_wanted =
        may_record && outer.is_some() && first_block.is_some() && recording::is_wanted();
    let inputs = is_wanted.then(|| Inputs::of(operands)).flatten();
    let (records, uses) = (inputs.is_some(), SmallVec::new());
    let line = match first_block {
        Some(_) if manner != Manner::Operator => None,
        Some(_) => lines::are_wanted().then(|| lines::current(true)).flatten(),
        None => line().flatten(),
    };
    // A compiled graph's results are always claimed, since it needs either all or none of them on loan.
    let is_passing = manner == Manner::Operator && outer == Some(None) && is_autograds(operands);
    let mut running = Running {
        operator,
        manner,
        is_launch,
        is_in_reader,
        first_block,
        is_passing,
        uses,
        inputs,
        run: None,
        line,
    };
    let mut wanted = SmallVec::<[Use; 8]>::new();
    for &Operand { context, access, .. } in operands {
        match claims::decode(context) {
            Some((device, id)) => wanted.push((device, id, access)),
            None if access == Access::Keep => claims::never_claim(Addr(context)),
            None => {}
        }
    }
    if let Err(error) = running.enter(&wanted) {
        running.leave();
        return Err(error);
    }
    if manner == Manner::Operator && !is_in_reader && first_block.is_some() {
        let watchful = process::open_devices().filter(|device| device.runtime.may_cross());
        watchful.for_each(|device| device.note_operands(operands, line));
    }
    with_running(|all| all.push(running));
    Ok(records)
}

fn is_autograds(operands: &[Operand]) -> bool {
    match shim::current_phase() {
        Phase::Forward => operands.iter().any(|it| it.requires_grad),
        phase => phase == Phase::Backward,
    }
}

/// Runs the runtime's own `work` on these storages as an operator.
pub(super) fn run<T>(uses: &[(Storage, Access)], work: impl FnOnce() -> Result<T>) -> Result<T> {
    let operand = |&(it, access): &(Storage, _)| Operand::new(it.view().context, access);
    begin(0, Manner::Operator, &uses.iter().map(operand).collect::<Vec<_>>(), false)?;
    let outcome = work();
    end(&[], None);
    outcome
}

/// Copies a storage, as an operator that reads it.
pub(super) fn copy(storage: Storage) -> Result<Retained> {
    run(&[(storage, Access::Read)], || storage.copy())
}

/// Runs `work` as if this thread were not inside any operator.
pub(super) fn apart<T>(work: impl FnOnce() -> T) -> T {
    let outer = with_running(std::mem::take).unwrap_or_default();
    let outcome = work();
    with_running(|all| *all = outer);
    outcome
}

pub(crate) fn begin_graph(run: Option<GraphCall>) -> Result<()> {
    begin(0, Manner::Graph, &[], false)?;
    // A graph that runs inside another operator has none of its buffers watched.
    let keep =
        |graph: &mut Running| graph.run = run.filter(|_| graph.first_block.is_some()).map(Box::new);
    with_running(|all| all.last_mut().map(keep));
    Ok(())
}

/// Ends this thread's innermost operator, and watches those of `results` that are new. For a compiled
/// graph, returns the `GraphCall` that `begin_graph` was given.
pub(crate) fn end(
    results: &[Option<Storage>],
    recorded: Option<Recorded>,
) -> Option<Box<GraphCall>> {
    let mut running = with_running(Vec::pop).flatten()?;
    let Running { first_block, is_passing, .. } = running;
    let born =
        |result: &Option<Storage>| claims::claim_if_new((*result)?, first_block?, is_passing);
    let born: SmallVec<[_; 2]> = results.iter().map(born).collect();
    if let Some((inputs, recorded)) = running.inputs.take().zip(recorded) {
        inputs.record(running.operator, &running.uses, recorded, &born);
    }
    running.leave();
    // The `GraphCall` is taken off the stack meanwhile, since saving may run a finaliser that runs operators.
    if let Some(mut run) = with_running(|all| all.last_mut()?.run.take()).flatten() {
        let index = run.device();
        let uses = running.uses.iter().filter(|it| it.0.index == index).map(|it| (it.1, it.2));
        let born = born.iter().flatten().filter(|it| it.0.index == index).map(|it| it.1);
        let (uses, born): (SmallVec<[_; 8]>, SmallVec<[_; 2]>) = (uses.collect(), born.collect());
        // After a failure, which the next allocation reports, the rest is saved when the graph returns.
        if running.manner == Manner::Reader || run.note(running.operator, &uses, &born).is_ok() {
            with_running(|all| all.last_mut().map(|graph| graph.run = Some(run)));
        }
    }
    running.run
}

/// Keeps the operands of this thread's innermost operator, a collective, in use until `work` has ended.
/// Unless `is_async`, the collective's caller waits for it at once.
pub(crate) fn outlast(operands: &[Operand], work: Option<Work>, is_async: bool) -> Result<()> {
    if work.is_none() && !is_async {
        return Ok(());
    }
    let unclaimed = operands.iter().filter(|it| claims::decode(it.context).is_none());
    unclaimed.for_each(|it| claims::never_claim(Addr(it.context)));
    let uses = with_running(|all| all.last_mut().map(|it| std::mem::take(&mut it.uses)));
    let mut lasting = Vec::new();
    for (device, id, _) in uses.flatten().unwrap_or_default() {
        let storages = device.storages.lock();
        // Holding the work keeps its tensors alive, so a temporary is fixed instead.
        let is_worth_it = |it: &_| !is_async || storages.is_old(it);
        let lasts = storages.claims.get(&id).is_some_and(|it| it.may_move && is_worth_it(it));
        drop(storages);
        if lasts && work.is_some() {
            lasting.push((device, id));
        } else {
            device.fix(id, false)?;
            device.storages.lock().end_use(id, true);
        }
    }
    if let Some(work) = work.filter(|_| !lasting.is_empty()) {
        collectives::add(work, lasting, is_async);
    }
    Ok(())
}

/// Called when PyTorch hands out an armed storage's address. Inside an operator that borrows the address, and
/// outside one it fixes the storage.
pub(crate) fn expose(context: u64) -> Result<()> {
    let Some((device, id)) = claims::decode(context) else { return Ok(()) };
    // The operator is taken off the stack meanwhile, since a copy allocates, which may run a finaliser.
    let Some(mut running) = with_running(Vec::pop).flatten() else { return device.fix(id, false) };
    let access = if running.manner == Manner::Reader { Access::Read } else { Access::Write };
    // Don't warn if there are private pools: CUDA graphs use those, and only compare their inputs' addresses.
    if running.manner == Manner::Graph
        && device.runtime.is_short_of(Bytes::ZERO)
        && !device.runtime.has_pools()
    {
        TOLD_OF_LAUNCHER.call_once(|| tell(format_args!("{UNKNOWN_LAUNCHER}")));
    }
    let outcome = running.enter(&[(device, id, access)]);
    with_running(|all| all.push(running));
    outcome
}

/// Fixes a storage from inside an operator, even one that the operator has made.
pub(crate) fn keep(context: u64) -> Result<()> {
    begin(0, Manner::Operator, &[Operand::new(context, Access::Keep)], false)?;
    end(&[], None);
    Ok(())
}

/// Whether one of this thread's operators uses the object.
fn is_borrowed(device: &Device, id: ObjectId) -> bool {
    let is_it = |used: &Use| used.0.index == device.index && used.1 == id;
    with_running(|all| all.iter().rev().any(|it| it.uses.iter().any(is_it))) == Some(true)
}

/// As [`expose`], for a storage that may be disarmed, by this thread or another.
pub(crate) fn expose_unless_borrowed(context: u64) -> Result<()> {
    let is_ours = claims::decode(context).is_none_or(|(device, id)| is_borrowed(device, id));
    if is_ours { Ok(()) } else { expose(context) }
}

/// Called when an extension takes an address, which fixes the storage. A listed library, a kernel's launch
/// and a compiled graph's own C++ only borrow it.
pub(crate) fn give_address(context: u64, taker: Taker) -> Result<()> {
    let borrows =
        |it: &Running| taker == Taker::Borrower || it.is_launch || it.manner == Manner::Graph;
    match with_running(|all| all.last().is_some_and(borrows)) {
        Some(true) => expose_unless_borrowed(context),
        _ => keep(context),
    }
}

impl Device {
    /// Tells the runtime an operator's operands, once those that can be brought in have been.
    fn note_operands(&self, operands: &[Operand], line: Option<Line>) {
        let storages = self.storages.lock();
        let object = |operand: &Operand| match claims::decode(operand.context) {
            Some((device, id)) => (device.index == self.index).then_some(id),
            None => storages.at_address.get(&Addr(operand.context)).map(|entry| entry.0),
        };
        let is_large = |id| self.runtime.size_of(id) >= self.min_object;
        let is_fixed = |id| storages.claims.get(&id).map_or_else(|| is_large(id), |it| it.is_fixed);
        let mut objects: SmallVec<[_; 8]> =
            operands.iter().filter_map(object).map(|id| (id, is_fixed(id))).collect();
        objects.sort();
        objects.dedup();
        self.runtime.note_operands(&objects, line, storages.fixed_bytes);
    }
}

impl Running {
    fn enter(&mut self, wanted: &[Use]) -> Result<()> {
        let Some(&(first, ..)) = wanted.first() else { return Ok(()) };
        if wanted.iter().all(|it| it.0.index == first.index) {
            return self.enter_on(first, wanted);
        }
        process::open_devices().try_for_each(|device| {
            let here: Vec<_> =
                wanted.iter().copied().filter(|it| it.0.index == device.index).collect();
            self.enter(&here)
        })
    }

    fn enter_on(&mut self, device: &'static Device, wanted: &[Use]) -> Result<()> {
        // A CUDA graph keeps the address, and its replays are not seen as operators.
        if device.is_capturing() || wanted.iter().any(|it| it.2 == Access::Keep) {
            return wanted.iter().try_for_each(|&(_, id, _)| device.fix(id, false));
        }
        let stream = device.current_stream()?;
        let mut storages = device.storages.lock();
        if storages.latest_stream.replace(stream) != Some(stream) {
            device.runtime.meet_stream(stream)?;
        }
        if wanted.iter().any(|it| storages.is_away(it.1)) {
            let fetch = || wanted.iter().try_for_each(|it| device.take_back(it.1, stream));
            MutexGuard::unlocked(&mut storages, fetch)?;
        }
        let mut large = SmallVec::<[(ObjectId, bool); 8]>::new();
        for &(_, id, access) in wanted {
            let Some(claim) = storages.claims.get_mut(&id) else { continue };
            // The fingerprint catches a write only in a use that is reported to the runtime. In any other use,
            // assume a write.
            let is_unheard = || self.is_in_reader || !binding::is_of_the_job();
            let access =
                if access == Access::Unknown && is_unheard() { Access::Write } else { access };
            claim.begin_use();
            claim.hides_writes |= access == Access::Unknown;
            self.uses.push((device, id, access));
            if claim.may_move && !self.is_in_reader {
                claim.entering += 1;
                let again = (claim.entering > 1).then(|| large.iter_mut().find(|it| it.0 == id));
                match again.flatten() {
                    Some((_, writes)) => *writes |= access == Access::Write,
                    None => large.push((id, access == Access::Write)),
                }
            }
        }
        if !large.is_empty() {
            let outcome = device.before_operator(&mut storages, self.operator, &large, stream);
            large
                .iter()
                .for_each(|it| _ = storages.claims.entry(it.0).and_modify(|it| it.entering = 0));
            outcome?;
        }
        // Only a bound storage can be concealed.
        if storages.reach > Reach::Nothing {
            wanted.iter().try_for_each(|it| device.reveal(&mut storages, it.1))?;
        }
        let mut relied_on = SmallVec::<[ObjectId; 2]>::new();
        for &(_, id, _) in wanted.iter().filter(|it| it.2 != Access::Read) {
            let Some(claim) = storages.claims.get_mut(&id) else { continue };
            claim.value = None;
            relied_on.extend(claim.is_relied_on().then_some(id));
        }
        drop(storages);
        relied_on.into_iter().try_for_each(|id| device.before_write(id, stream))
    }

    fn leave(&self) {
        for uses in self.uses.chunk_by(|one, other| one.0.index == other.0.index) {
            uses[0].0.note_launched();
            let storages = &mut *uses[0].0.storages.lock();
            uses.iter().for_each(|&(_, id, access)| storages.end_use(id, access == Access::Write));
        }
    }
}
