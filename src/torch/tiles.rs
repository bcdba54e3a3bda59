//! Chains of row-wise operators, and running them a tile of rows at a time.
//!
//! A chain's nodes never change. It starts from *leaves*, which are storages that have memory.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::shim::calls;
use super::storage::Retained;
use super::table::{Content, Place, Rows};
use crate::{Bytes, Result};

/// A row's alignment decides the order in which a kernel adds it up. Tiles begin at multiples of this,
/// so that each row is aligned as it would be in the whole.
const ALIGNMENT: u64 = 16;

/// A call of the shim's that can be made on any number of rows.
pub(crate) struct RowCall(*mut c_void);

// SAFETY: the shim never changes a call, and it has nothing that belongs to a thread.
unsafe impl Send for RowCall {}
// SAFETY: as above.
unsafe impl Sync for RowCall {}

impl Drop for RowCall {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { (calls().forget_row_call)(self.0) };
    }
}

impl RowCall {
    /// # Safety
    /// `call` is null or a `RowWise`'s call, and nothing else will own it.
    pub unsafe fn adopt(call: *mut c_void) -> Option<Self> {
        (!call.is_null()).then(|| Self(call))
    }

    fn run(&self, inputs: &[Tile], rows: u64) -> Result<Retained> {
        let places: Vec<Place> = inputs.iter().map(Tile::place).collect();
        // SAFETY: there is a live place for each input.
        Retained::made_by(|tile| unsafe {
            (calls().run_on_rows)(self.0, places.as_ptr(), rows, tile)
        })
    }
}

/// A storage that a chain reads. Before the script writes to it, a copy takes its place.
pub(crate) struct Leaf(pub Mutex<Retained>);

#[derive(Clone)]
pub(super) enum TileInput {
    Leaf(Arc<Leaf>),
    Node(Arc<Node>),
}

pub(super) enum RowWork {
    Call(RowCall),
    /// A call that overwrites its first input.
    InPlace(RowCall),
    /// A matrix of zeros, with this many rows of the one input copied to the given rows.
    Spread(u64, Rows),
}

/// A contiguous matrix that has not been computed.
pub(super) struct Node {
    pub work: RowWork,
    pub inputs: Vec<(TileInput, Rows)>,
    pub rows: u64,
    pub row_size: u64,
    /// Whether it or a node before it is a softmax.
    pub has_softmax: bool,
}

/// Rows that lie at even distances in a storage.
#[derive(Clone)]
struct Tile {
    storage: Retained,
    offset: u64,
    stride: u64,
}

impl Tile {
    fn new(device: usize, rows: u64, stride: u64, content: Content) -> Result<Self> {
        let storage = Retained::new(device, Bytes(rows * stride), content)?;
        Ok(Self { storage, offset: 0, stride })
    }

    fn skip(&self, rows: u64) -> Self {
        Self { offset: self.offset + rows * self.stride, ..self.clone() }
    }

    fn place(&self) -> Place {
        Place { storage: self.storage.raw(), offset: self.offset, stride: self.stride }
    }

    /// Copies `rows` rows of `from` to the start of this tile, whose rows are contiguous.
    fn fill(&self, from: &Self, rows: u64) -> Result<()> {
        // SAFETY: both storages are alive, and have those rows.
        unsafe { (calls().copy_rows)(&self.place(), &from.place(), self.stride, rows) }.result()
    }
}

impl Rows {
    fn offset_of(&self, row: u64) -> u64 {
        self.offset + row / self.run * self.run_stride + row % self.run * self.stride
    }

    /// The parts of `rows` that each lie in one run.
    fn runs(&self, rows: Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
        let (run, Range { start, end }) = (self.run, rows);
        (start / run..end.div_ceil(run)).map(move |it| start.max(it * run)..end.min((it + 1) * run))
    }

    /// Whether they are whole rows of a contiguous matrix whose rows have this size.
    pub(super) fn are_rows_of(&self, size: u64) -> bool {
        let is_whole = |bytes: u64| bytes.is_multiple_of(size);
        (self.size, self.stride) == (size, size)
            && is_whole(self.offset)
            && is_whole(self.run_stride)
    }
}

/// All the nodes and leaves that a node is computed from.
#[derive(Default)]
pub(super) struct Chain {
    /// How many times each node is read by other nodes of the chain.
    uses: FxHashMap<*const Node, usize>,
    pub leaves: Vec<Arc<Leaf>>,
}

impl Node {
    /// Whether this node or an earlier one in its chain was recorded under a global setting that has since
    /// changed.
    pub fn is_outdated(&self) -> bool {
        // SAFETY: this node keeps the others alive.
        let before = Chain::of(self).uses.into_keys().map(|node| unsafe { &*node });
        before.chain([self]).any(|node| match &node.work {
            // SAFETY: the node owns the call.
            RowWork::Call(call) | RowWork::InPlace(call) => unsafe {
                (calls().is_row_call_outdated)(call.0)
            },
            RowWork::Spread(..) => false,
        })
    }
}

impl Chain {
    pub fn of(last: &Node) -> Self {
        let (mut chain, mut waiting) = (Self::default(), vec![last]);
        while let Some(node) = waiting.pop() {
            for (source, _) in &node.inputs {
                match source {
                    TileInput::Leaf(leaf)
                        if chain.leaves.iter().any(|it| Arc::ptr_eq(it, leaf)) => {}
                    TileInput::Leaf(leaf) => chain.leaves.push(leaf.clone()),
                    TileInput::Node(input) => {
                        let uses = chain.uses.entry(Arc::as_ptr(input)).or_default();
                        *uses += 1;
                        waiting.extend((*uses == 1).then_some(&**input));
                    }
                }
            }
        }
        chain
    }

    pub fn len(&self) -> usize {
        self.uses.len() + 1
    }

    /// A leaf that the last node's result can overwrite: each tile reads only its own rows of the leaf, and
    /// nothing outside the chain refers to it.
    pub fn spare_leaf(&self, last: &Node) -> Option<&Arc<Leaf>> {
        let is_all = |at: &Rows| (at.offset, at.run) == (0, last.rows);
        let (mut inputs, mut waiting) = (Vec::new(), vec![last]);
        let mut seen = FxHashSet::default();
        while let Some(node) = waiting.pop() {
            if node.rows != last.rows || matches!(node.work, RowWork::Spread(1.., _)) {
                return None;
            }
            for (source, at) in &node.inputs {
                match source {
                    TileInput::Leaf(leaf) => inputs.push((leaf, at)),
                    TileInput::Node(it) if Arc::strong_count(it) > self.uses[&Arc::as_ptr(it)] => {
                        return None;
                    }
                    TileInput::Node(_) if !is_all(at) => return None,
                    TileInput::Node(it) => {
                        waiting.extend(seen.insert(Arc::as_ptr(it)).then_some(&**it))
                    }
                }
            }
        }
        self.leaves.iter().find(|leaf| {
            let mut reads = inputs.iter().filter(|it| Arc::ptr_eq(it.0, leaf));
            Arc::strong_count(leaf) == reads.clone().count() + 1
                && reads.all(|(_, at)| is_all(at) && at.are_rows_of(last.row_size))
                && leaf.0.lock().storage().view().size == last.rows * last.row_size
        })
    }

    /// Computes the remaining rows of `last`, in tiles of at least `least` rows. The leaves must be in use.
    pub fn run(&self, last: &Node, device: usize, least: u64, output: &mut Output) -> Result<()> {
        let whole = Tile { storage: output.storage.clone(), offset: 0, stride: last.row_size };
        for rows in cut(output.rows..last.rows, least) {
            let mut pass = TileRun { chain: self, device, shared: Vec::new() };
            whole.skip(rows.start).fill(&pass.compute(last, rows.clone())?, len(&rows))?;
            output.rows = rows.end;
        }
        Ok(())
    }
}

/// The storage for a node's result, and how many of its rows have been computed.
pub(super) struct Output {
    pub storage: Retained,
    pub rows: u64,
}

fn len(rows: &Range<u64>) -> u64 {
    rows.end - rows.start
}

/// Cuts `rows` into nearly equal tiles, so that the last is no shorter than the others.
fn cut(rows: Range<u64>, least: u64) -> impl Iterator<Item = Range<u64>> {
    let count = (len(&rows) / least.next_multiple_of(ALIGNMENT)).max(1);
    let start = move |nth| match nth == count {
        true => rows.end,
        false => rows.start + len(&rows) * nth / count / ALIGNMENT * ALIGNMENT,
    };
    (0..count).map(move |nth| start(nth)..start(nth + 1))
}

/// The making of one tile of a chain's last node.
struct TileRun<'a> {
    chain: &'a Chain,
    device: usize,
    /// The tiles of the nodes that several others read.
    shared: Vec<(*const Node, Range<u64>, Tile)>,
}

impl TileRun<'_> {
    fn compute(&mut self, node: &Node, rows: Range<u64>) -> Result<Tile> {
        let (call, overwrites) = match &node.work {
            RowWork::Call(call) => (call, false),
            RowWork::InPlace(call) => (call, true),
            &RowWork::Spread(count, to) => return self.spread(node, count, to, rows),
        };
        let input = |(place, input): (usize, &(TileInput, Rows))| {
            self.input(input, rows.clone(), overwrites && place == 0)
        };
        let inputs: Vec<Tile> = node.inputs.iter().enumerate().map(input).collect::<Result<_>>()?;
        Ok(Tile { storage: call.run(&inputs, len(&rows))?, offset: 0, stride: node.row_size })
    }

    fn spread(&mut self, node: &Node, count: u64, to: Rows, rows: Range<u64>) -> Result<Tile> {
        let tile = Tile::new(self.device, len(&rows), node.row_size, Content::Zeros)?;
        let Some(input) = node.inputs.first() else { return Ok(tile) };
        for run in to.runs(0..count) {
            let first = to.offset_of(run.start) / node.row_size;
            let (start, end) = (first.max(rows.start), rows.end.min(first + len(&run)));
            if start < end {
                let from = run.start + start - first..run.start + end - first;
                tile.skip(start - rows.start)
                    .fill(&self.input(input, from, false)?, end - start)?;
            }
        }
        Ok(tile)
    }

    /// The given rows of an input, as a tile. They are copied if `is_own`, or if they lie in several runs,
    /// since PyTorch would copy such an input too.
    fn input(&mut self, input: &(TileInput, Rows), rows: Range<u64>, is_own: bool) -> Result<Tile> {
        let (source, at) = input;
        if !is_own && at.run_stride == at.stride * at.run {
            return self.run_of(source, at, rows);
        }
        let tile = Tile::new(self.device, len(&rows), at.size, Content::Any)?;
        for run in at.runs(rows.clone()) {
            let from = self.run_of(source, at, run.clone())?;
            tile.skip(run.start - rows.start).fill(&from, len(&run))?;
        }
        Ok(tile)
    }

    fn run_of(&mut self, source: &TileInput, at: &Rows, rows: Range<u64>) -> Result<Tile> {
        let offset = at.offset_of(rows.start);
        let node = match source {
            TileInput::Node(node) => node,
            TileInput::Leaf(leaf) => {
                return Ok(Tile { storage: leaf.0.lock().clone(), offset, stride: at.stride });
            }
        };
        let (key, start) = (Arc::as_ptr(node), offset / node.row_size);
        let end = start + len(&rows);
        let covers =
            |it: &&(_, Range<u64>, _)| it.0 == key && it.1.start <= start && end <= it.1.end;
        if let Some((_, rows, tile)) = self.shared.iter().find(covers) {
            return Ok(tile.skip(start - rows.start));
        }
        // Compute at least two rows, since PyTorch treats a single row as contiguous whatever its stride.
        let first = start.min(node.rows - 2) / ALIGNMENT * ALIGNMENT;
        let rows = first..end.next_multiple_of(ALIGNMENT).min(node.rows);
        let tile = self.compute(node, rows.clone())?;
        if self.chain.uses[&key] > 1 {
            self.shared.push((key, rows, tile.clone()));
        }
        Ok(tile.skip(start - first))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn tiles_cover_the_rows_and_are_aligned_and_long_enough(least in 1..2000u64, more in 0..50_000u64) {
            let rows = least + ALIGNMENT + more;
            let tiles: Vec<_> = cut(0..rows, least).collect();
            prop_assert!(tiles.iter().cloned().flatten().eq(0..rows));
            prop_assert!(tiles.iter().all(|it| it.start % ALIGNMENT == 0 && len(it) >= least));
        }
    }

    #[test]
    fn a_shifted_batch_is_a_run_for_each_sequence() {
        let shifted = Rows { offset: 8, size: 8, stride: 8, run: 99, run_stride: 800 };
        assert_eq!(shifted.runs(96..200).collect::<Vec<_>>(), [96..99, 99..198, 198..200]);
        assert_eq!([98, 99].map(|row| shifted.offset_of(row)), [792, 808]);
        assert!(shifted.are_rows_of(8) && !shifted.are_rows_of(16));
    }
}
