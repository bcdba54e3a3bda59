//! The script's source line for each operator. In backward it is the line of the matching forward operator.
//!
//! Finding one takes the GIL, so it is done only for a trace, or while the job works in host memory.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::OnceLock;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::table::{Phase, Saver};
use super::{process, shim};

pub(crate) type Line = &'static str;

/// How many autograd nodes' lines are remembered, for a forward and for a checkpoint's recomputation.
const MOST_NODES: usize = 1 << 17;
const MOST_RECOMPUTED: usize = 1 << 12;

/// Returns the script's innermost line on this thread, or `None` if a backward has been entered from there.
/// Its argument says whether it may wait for the GIL.
pub(crate) static IN_PYTHON: OnceLock<fn(bool) -> Option<Line>> = OnceLock::new();

#[derive(Default)]
struct LineCache {
    /// The line that made each autograd node, by the node's sequence number.
    nodes: BTreeMap<u64, Line>,
    backwards: FxHashMap<Line, Line>,
}

static KNOWN: Mutex<Option<LineCache>> = Mutex::new(None);

thread_local! {
    /// The lines of nodes made during backward, whose thread on a GPU has its own sequence numbers.
    static RECOMPUTED: RefCell<BTreeMap<u64, Line>> = const { RefCell::new(BTreeMap::new()) };
    static LATEST_IN_BACKWARD: Cell<Option<Line>> = const { Cell::new(None) };
}

pub(super) fn are_wanted() -> bool {
    let mut devices = process::open_devices().peekable();
    if devices.peek().is_none() {
        process::is_traced()
    } else {
        devices.any(|it| it.runtime.wants_lines())
    }
}

/// The source line that this thread is working for. Pass `may_wait`, which allows waiting for the GIL,
/// only with no lock of ours or of PyTorch's held.
pub(super) fn current(may_wait: bool) -> Option<Line> {
    let (phase, in_python) = (shim::current_phase(), || IN_PYTHON.get()?(may_wait));
    if phase != Phase::Backward {
        let line = in_python()?;
        if phase == Phase::Forward {
            note(&mut KNOWN.lock().get_or_insert_default().nodes, line, MOST_NODES);
        }
        return Some(line);
    }
    if shim::current_saver() != Saver::Nobody
        && let Some(line) = in_python()
    {
        _ = RECOMPUTED.try_with(|nodes| note(&mut nodes.borrow_mut(), line, MOST_RECOMPUTED));
        return Some(line);
    }
    // A node that accumulates a gradient has no number, so it gets the line of the node before.
    if let Some(line) = shim::running_node().and_then(behind) {
        LATEST_IN_BACKWARD.set(Some(line));
    }
    LATEST_IN_BACKWARD.get()
}

/// Records the line of autograd's latest node, which is made just before its operator runs. A view's node
/// is not seen, and gets the line of the next operator.
fn note(nodes: &mut BTreeMap<u64, Line>, line: Line, most: usize) {
    if nodes.len() == most {
        nodes.pop_first();
    }
    nodes.entry(shim::next_node().saturating_sub(1)).or_insert(line);
}

fn behind(node: u64) -> Option<Line> {
    let recomputed = RECOMPUTED.try_with(|nodes| nodes.borrow().get(&node).copied()).ok()?;
    let mut known = KNOWN.lock();
    let LineCache { nodes, backwards } = known.get_or_insert_default();
    let nearest = || nodes.range(node..).next().or(nodes.last_key_value()).map(|it| *it.1);
    let line = recomputed.or_else(nearest)?;
    Some(backwards.entry(line).or_insert_with(|| format!("{line} (backward)").leak()))
}
