//! Large results of row-wise operators that get no memory until something needs them whole.
//!
//! A *deferred* storage has its barrier armed, and an address at which nothing is mapped. A row-wise operator
//! on it is deferred too or, if its result is small, runs in tiles. Any other use *materializes* it:
//! computes it whole.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::claims::{self, DEFERRED};
use super::operators::{self, Manner};
use super::process::{self, Device};
use super::storage::{Claimed, Retained, Storage};
use super::table::{Access, Content, NOWHERE, Operand, Phase, RowKind, RowWise, Rows};
use super::tiles::{Chain, Leaf, Node, Output, RowCall, RowWork, TileInput};
use super::{changes, extensions, gil, postponed, shim, threads};
use crate::{Addr, Bytes, Error, ObjectId, Result, Stream};

/// The fewest columns for which an operator is deferred. Narrower rows are not a vocabulary.
const NARROWEST: u64 = 1024;
/// A chain begins only at a matrix whose size in float32 is at least the budget divided by this.
const CHAINS_PER_BUDGET: u64 = 64;
/// The most operators in a chain. A longer one is likely a loop that updates a tensor, not a loss.
const MOST_NODES: usize = 32;
/// A chain may keep at most this many bytes of leaves alive for each element of its matrix.
const MOST_KEPT: u64 = 8;
/// A tile's size in float32 is at least the budget divided by this.
const TILES_PER_BUDGET: u64 = 256;
/// An input whose writes can't be seen is copied, if its size in bytes is at most the matrix's number of
/// elements divided by this.
const COPIED: u64 = 16;

struct Deferred {
    storage: Claimed,
    device: &'static Device,
    /// What computes it, or `None` once it is materialized. Another thread may still pass its old context.
    node: Option<Arc<Node>>,
    /// The partial result of a failed attempt to materialize it. It is kept since it may have overwritten a leaf.
    output: Option<Output>,
    width: u64,
    least_rows: u64,
    stream: Stream,
}

#[derive(Default)]
struct All {
    storages: FxHashMap<ObjectId, Deferred>,
    latest: u64,
}

/// All deferred storages. No other lock is taken, and no storage is dropped, under this lock.
static ALL: Mutex<Option<All>> = Mutex::new(None);

fn with_all<T>(work: impl FnOnce(&mut All) -> T) -> T {
    work(ALL.lock().get_or_insert_default())
}

fn id_of(context: u64) -> Option<ObjectId> {
    let (device, id) = claims::split(context);
    (context & 1 == 1 && device == DEFERRED).then_some(id)
}

/// As [`operators::begin`], once the operands have memory and their postponed updates have run.
pub(crate) fn begin(
    id: u64,
    manner: Manner,
    operands: &[Operand],
    may_record: bool,
) -> Result<bool> {
    postponed::run_overdue()?;
    operands.iter().try_for_each(|it| postponed::run_before(it.context))?;
    if operands.iter().all(|it| id_of(it.context).is_none()) {
        return operators::begin(id, manner, operands, may_record);
    }
    let materialized = |it: &Operand| Ok(Operand { context: materialize(it.context)?, ..*it });
    operators::begin(
        id,
        manner,
        &operands.iter().map(materialized).collect::<Result<Vec<_>>>()?,
        may_record,
    )
}

/// The context of the deferred storage with this address.
pub(crate) fn context_at(address: u64) -> Option<u64> {
    address.checked_sub(NOWHERE).map(|offset| claims::context(DEFERRED, ObjectId(offset >> 9)))
}

/// The contexts of all deferred storages that are not materialized yet.
pub(crate) fn contexts() -> Vec<u64> {
    with_all(|all| {
        let waiting = all.storages.iter().filter(|(_, it)| it.node.is_some());
        waiting.map(|(&id, _)| claims::context(DEFERRED, id)).collect()
    })
}

/// Whether a deferred storage would be computed by a call that a change of a global setting has outdated.
pub(super) fn is_outdated(context: u64) -> bool {
    let node = id_of(context).and_then(|id| with_all(|all| all.storages.get(&id)?.node.clone()));
    node.is_some_and(|node| node.is_outdated())
}

/// Forgets a storage that has died. False if it was not deferred.
pub(crate) fn free(context: u64) -> bool {
    let Some(id) = id_of(context) else { return false };
    let dead = with_all(|all| all.storages.remove(&id));
    if let Some(Deferred { device, node: Some(node), .. }) = &dead {
        device.runtime.end_deferral(Bytes(node.rows * node.row_size), true);
    }
    true
}

fn node_of(context: u64) -> Option<Arc<Node>> {
    let id = id_of(context)?;
    with_all(|all| all.storages.get(&id).filter(|it| it.output.is_none())?.node.clone())
}

/// Whether a row-wise operator should be deferred, or run in tiles. Tiles cost less for each byte than
/// a rebuild or a copy, so a chain begins whenever memory is short.
pub(crate) fn is_wanted(wise: &RowWise, goes_on: bool) -> bool {
    let &RowWise { kind, rows, width, .. } = wise;
    let Some(device) = process::open_device(wise.device as usize).filter(|_| width >= NARROWEST)
    else {
        return false;
    };
    let size = Bytes(rows.saturating_mul(width).min(1 << 56) * 4);
    let starts = || {
        let phase = shim::current_phase();
        // Without tiles, a loss holds three such matrices at its peak.
        let to_come = if kind == RowKind::Map && phase != Phase::Backward { 3 } else { 2 };
        let widths = &device.storages.lock().widths;
        // A loss that was tiled once is always tiled, so that its passes stay alike and can share a plan.
        widths.may_start(width, kind, phase)
            && (widths.is_of_a_loss(width) || device.runtime.is_short_of(size * to_come))
    };
    (goes_on || (size >= device.runtime.scale() / CHAINS_PER_BUDGET && starts()))
        && !device.is_capturing()
        && !operators::is_any_running()
        // An extension whose reads we don't see could read a deferred storage that has no memory.
        && !extensions::are_any_plain()
        && !extensions::can_change_settings()
}

/// Takes over a row-wise operator. Returns its result's storage, or `None` if it has to run whole.
pub(crate) fn run(
    wise: &RowWise,
    call: Option<RowCall>,
    inputs: &[(Storage, Rows)],
) -> Result<Option<Retained>> {
    gil::with(|| take_over(wise, call, inputs))
}

fn take_over(
    wise: &RowWise,
    call: Option<RowCall>,
    inputs: &[(Storage, Rows)],
) -> Result<Option<Retained>> {
    let device = process::device(wise.device as usize)?;
    let _rebuilding = threads::lock(&device.rebuilding);
    let elements = wise.rows * wise.width;
    let Some(sources) = device.sources(inputs, elements)? else { return Ok(None) };
    let nodes = || sources.iter().filter_map(|it| it.0.node());
    let is_softmax = matches!(wise.kind, RowKind::Softmax | RowKind::LogSumExp);
    let (has_softmax, goes_on) =
        (is_softmax || nodes().any(|it| it.has_softmax), nodes().count() > 0);
    let is_last = matches!(wise.kind, RowKind::Reduce | RowKind::LogSumExp | RowKind::Total);
    if is_last && has_softmax {
        device.storages.lock().widths.note_loss(wise.width);
    }
    let work = match (wise.kind, call) {
        (RowKind::Spread, _) => RowWork::Spread(wise.spread_rows, wise.spread),
        (RowKind::InPlace, Some(call)) if is_all_of_a_node(&sources[0], wise) => {
            RowWork::InPlace(call)
        }
        (RowKind::InPlace, _) | (_, None) => return Ok(None),
        (_, Some(call)) => RowWork::Call(call),
    };
    let node =
        Node { work, inputs: sources, rows: wise.rows, row_size: wise.row_size, has_softmax };
    // Another thread may have changed a setting since the shim recorded the call.
    if changes::check_replay(|| node.is_outdated()).is_err() {
        return Ok(None);
    }
    let chain = Chain::of(&node);
    if is_last {
        let mut output = device.output_for(&node)?;
        device.compute(&chain, &node, wise.width, wise.least_rows, &mut output)?;
        return Ok(Some(output.storage));
    }
    let kept: u64 = chain.leaves.iter().map(|it| it.0.lock().storage().view().size).sum();
    // If a chain's first result is smaller than its inputs, keeping those costs more than deferring saves.
    let most = if goes_on { elements * MOST_KEPT } else { wise.rows * wise.row_size * 9 / 8 };
    if chain.len() > MOST_NODES || kept > most {
        return Ok(None);
    }
    match wise.kind {
        RowKind::InPlace => Ok(overwrite(inputs[0].0, node)),
        _ => device.defer(node, wise).map(Some),
    }
}

fn is_all_of_a_node((source, at): &(TileInput, Rows), wise: &RowWise) -> bool {
    source.node().is_some_and(|node| node.rows == wise.rows && at.run == wise.rows)
}

fn overwrite(storage: Storage, node: Node) -> Option<Retained> {
    let (id, mut node) = (id_of(storage.view().context)?, Some(Arc::new(node)));
    with_all(|all| {
        let deferred = all.storages.get_mut(&id)?;
        std::mem::swap(&mut deferred.node, &mut node);
        deferred.storage.retain()
    })
}

/// Gives a storage its content: computes a deferred one whole, or runs a postponed update. Returns the
/// context that it has from then on.
pub(crate) fn materialize(context: u64) -> Result<u64> {
    postponed::run_before(context)?;
    id_of(context).map_or(Ok(context), |id| gil::with(|| compute_whole(id)))
}

fn compute_whole(id: ObjectId) -> Result<u64> {
    let find = |all: &mut All| {
        let &Deferred { ref storage, device, width, least_rows, stream, .. } =
            all.storages.get(&id)?;
        Some((storage.retain()?, device, width, least_rows, stream))
    };
    let Some((storage, device, width, least_rows, home)) = with_all(find) else { return Ok(0) };
    let _rebuilding = threads::lock(&device.rebuilding);
    let take = |it: &mut Deferred| Some((it.node.clone()?, it.output.take()));
    let Some((node, output)) = with_all(|all| all.storages.get_mut(&id).and_then(take)) else {
        return Ok(storage.storage().view().context);
    };
    device.storages.lock().widths.note_materialized(width, node.has_softmax);
    let chain = Chain::of(&node);
    let spare = || chain.spare_leaf(&node).filter(|_| Arc::strong_count(&node) == 2);
    let reused = || Some(Output { storage: device.give_up_leaf(spare()?)?, rows: 0 });
    let mut output = output.or_else(reused).map_or_else(|| device.output_for(&node), Ok)?;
    if let Err(error) = device.compute(&chain, &node, width, least_rows, &mut output) {
        with_all(|all| all.storages.get_mut(&id).map(|it| it.output = Some(output)));
        return Err(error);
    }
    let _spent = with_all(|all| all.storages.get_mut(&id).map(|it| it.node.take()));
    device.runtime.end_deferral(Bytes(node.rows * node.row_size), false);
    let block = device.hand_over(output.storage, storage.storage());
    // The script assumes that the tensor was made on the stream on which its operator was deferred.
    device.object_at(block).map_or(Ok(()), |object| device.runtime.record_stream(object, home))?;
    Ok(storage.storage().view().context)
}

impl TileInput {
    fn node(&self) -> Option<&Node> {
        if let Self::Node(node) = self { Some(node) } else { None }
    }
}

impl Device {
    /// Turns each input into a node or a leaf of a chain. `None` if an input could change unseen.
    fn sources(
        &self,
        inputs: &[(Storage, Rows)],
        elements: u64,
    ) -> Result<Option<Vec<(TileInput, Rows)>>> {
        let source = |&(storage, at): &(Storage, Rows)| {
            let context = storage.view().context;
            if let Some(node) = node_of(context).filter(|node| at.are_rows_of(node.row_size)) {
                return Ok(Some((TileInput::Node(node), at)));
            }
            let mut leaf = claims::decode(materialize(context)?).and_then(|(_, id)| self.leaf(id));
            if leaf.is_none() && storage.view().size <= elements / COPIED {
                leaf = Some(Arc::new(Leaf(Mutex::new(operators::copy(storage)?))));
            }
            Ok(leaf.map(|leaf| (TileInput::Leaf(leaf), at)))
        };
        inputs.iter().map(source).collect()
    }

    fn defer(&'static self, node: Node, wise: &RowWise) -> Result<Retained> {
        let stream = self.current_stream()?;
        self.runtime.begin_tiles(stream)?;
        let result =
            Retained::new(self.index, Bytes(node.rows * node.row_size), Content::Deferred)?;
        self.runtime.count_deferred(Bytes(node.rows * node.row_size));
        let _materialized: Vec<_> = with_all(|all| {
            all.latest += 1;
            let id = ObjectId(all.latest);
            let storage = result.storage().claim(claims::context(DEFERRED, id));
            storage.repoint(Addr(NOWHERE + (id.0 << 9)));
            storage.set_barrier(true);
            let (node, RowWise { width, least_rows, .. }) = (Some(Arc::new(node)), *wise);
            all.storages.insert(
                id,
                Deferred { storage, device: self, node, output: None, width, least_rows, stream },
            );
            all.storages.extract_if(|_, it| it.node.is_none() && it.storage.is_dead()).collect()
        });
        Ok(result)
    }

    fn output_for(&self, node: &Node) -> Result<Output> {
        let storage = Retained::new(self.index, Bytes(node.rows * node.row_size), Content::Any)?;
        claims::claim_if_new(storage.storage(), 0, false);
        Ok(Output { storage, rows: 0 })
    }

    /// Runs a chain as one operator. The script ordered its streams for the moment of deferral, not for
    /// now, so this work waits for all streams, and they all wait for it.
    fn compute(
        &self,
        chain: &Chain,
        last: &Node,
        width: u64,
        least_rows: u64,
        output: &mut Output,
    ) -> Result<()> {
        if self.is_capturing() {
            let problem = "a tensor that had not been computed yet can't be used during a capture";
            return Err(Error::Config(problem.into()));
        }
        changes::check_replay(|| last.is_outdated())?;
        let stream = self.current_stream()?;
        let rows = least_rows.max(self.runtime.scale().0 / TILES_PER_BUDGET / (width * 4));
        let leaves = chain.leaves.iter().map(|it| (it.0.lock().storage(), Access::Read));
        let uses: Vec<_> = leaves.chain([(output.storage.storage(), Access::Write)]).collect();
        self.runtime.begin_tiles(stream)?;
        let run = || operators::run(&uses, || chain.run(last, self.index, rows, output));
        self.runtime.among_all_streams(stream, run)
    }
}
