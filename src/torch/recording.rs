//! Adding a running operator to the lineage.

use std::cell::Cell;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::lineage::{CallNode, ValueId};
use super::process::{self, Device};
use super::program::Call;
use super::storage_table::StorageTable;
use super::table::{Access, Operand, Recording, Saver};
use super::{claims, shim};
use crate::{Bytes, ObjectId};

/// An epoch keeps small values of unknown origin alive, up to a total of this many times `min_object`.
const KEPT_SOURCES: u64 = 16;

pub(super) type Use = (&'static Device, ObjectId, Access);
/// A result that is a new storage, with its size.
pub(super) type Born = Option<(&'static Device, ObjectId, Bytes)>;

thread_local! {
    /// Whether a checkpoint is recomputing, and its hooks pass the tensors that they save on to ours.
    pub(crate) static IS_RECOMPUTING: Cell<bool> = const { Cell::new(false) };
}

/// Whether what this thread computes now may have to be rebuilt.
pub(crate) fn is_wanted() -> bool {
    process::records_lineage()
        && match shim::current_saver() {
            Saver::Nobody => false,
            Saver::Us => true,
            Saver::Others => IS_RECOMPUTING.get(),
        }
}

/// A call that can be made again.
pub(crate) struct Recorded {
    pub call: Call,
    pub inverse: Option<Call>,
    /// The shim's description of the call. `call` and `inverse` own the two pointers in it.
    pub figures: Recording,
}

/// The lineage values that an operator reads, and the objects that it writes.
#[derive(Default)]
pub(super) struct Inputs {
    values: SmallVec<[ValueId; 3]>,
    written: SmallVec<[ObjectId; 1]>,
}

impl Inputs {
    /// The lineage values of the operands. `None` if one has no value that a replay could start from.
    pub fn of(operands: &[Operand]) -> Option<Self> {
        let mut inputs = Self::default();
        let Some(first) = operands.first() else {
            return process::open_devices().all(|it| !it.is_capturing()).then_some(inputs);
        };
        let (device, _) = claims::decode(first.context).filter(|it| !it.0.is_capturing())?;
        let storages = &mut *device.storages.lock();
        for operand in operands {
            let (_, id) =
                claims::decode(operand.context).filter(|it| it.0.index == device.index)?;
            // A storage that is in use has no known value, since its user could write to it unseen.
            let size = storages.claims.get(&id).filter(|it| it.users == 0)?.size;
            let is_once =
                || operands.iter().filter(|it| it.context == operand.context).count() == 1;
            if operand.is_input {
                inputs.values.push(match operand.is_filled && is_once() {
                    true => storages.blank(device.index, id, size),
                    false => storages.value_of(id, device.min_object)?,
                });
                inputs.written.extend((operand.access == Access::Write).then_some(id));
            }
        }
        Some(inputs)
    }

    /// Adds the operator to the lineage, once it has run.
    pub fn record(mut self, operator: u64, uses: &[Use], recorded: Recorded, born: &[Born]) {
        let Recorded { call, inverse, figures: Recording { work, cast, plan, reused, .. } } =
            recorded;
        let devices = || uses.iter().map(|it| it.0).chain(born.iter().flatten().map(|it| it.0));
        let Some(device) = devices().next() else { return };
        let mut storages = device.storages.lock();
        // An operand that has been fixed is missing from `uses`, and one that was resized from the claims.
        let is_whole = uses.len() >= self.values.len()
            && uses.iter().all(|used| storages.claims.contains_key(&used.1))
            && self.values.iter().all(|&input| storages.lineage.knows(input));
        if !is_whole || devices().any(|other| other.index != device.index) {
            return;
        }
        if plan != 0 && !storages.lineage.is_worth_planning(plan) {
            return;
        }
        let (born, reused) = born.split_at(born.len() - reused);
        for result in reused {
            let value = result.and_then(|(_, id, _)| storages.value_of(id, device.min_object));
            let Some(value) = value else { return };
            self.values.push(value);
        }
        let StorageTable { lineage, claims, .. } = &mut *storages;
        let results = born.iter().map(|it| it.map(|it| (it.1, it.2))).collect();
        lineage.add(CallNode {
            call: Arc::new(call),
            operator,
            work,
            inputs: self.values,
            results,
        });
        for id in born.iter().flatten().map(|it| it.1).chain(self.written) {
            if let Some(claim) = claims.get_mut(&id) {
                claim.value = Some(lineage.result(id, claim.size, cast));
            }
        }
        if let Some(inverse) = inverse
            && let Some(result) = born.iter().flatten().find_map(|it| claims.get(&it.1)?.value)
        {
            lineage.add_inverse(Arc::new(inverse), result);
        }
        if lineage.is_full() {
            device.end_epoch(storages);
        }
    }
}

impl StorageTable {
    /// Adds an uninitialised value for an object that the next call overwrites whole.
    fn blank(&mut self, device: usize, id: ObjectId, size: Bytes) -> ValueId {
        let (call, results) = (Arc::new(Call::Blank(device, size)), smallvec![Some((id, size))]);
        self.lineage.add(CallNode { call, operator: 0, work: 0, inputs: SmallVec::new(), results });
        self.lineage.result(id, size, 0)
    }

    /// The lineage value for an object's current content, added if there is none yet.
    fn value_of(&mut self, id: ObjectId, min_object: Bytes) -> Option<ValueId> {
        let claim = self.claims.get_mut(&id)?;
        if let Some(value) = claim.value.filter(|&value| self.lineage.knows(value)) {
            return Some(value);
        }
        // Keep a small temporary alive: it can't be rebuilt, and may die before its results are saved.
        let is_passing = claim.size < min_object && claim.born_in == self.lineage.epoch();
        if is_passing && self.kept_bytes + claim.size <= min_object * KEPT_SOURCES {
            self.kept_bytes += claim.size.max(Bytes(512));
            self.kept.extend(claim.storage.retain());
        }
        Some(*claim.value.insert(self.lineage.source(id, claim.size)))
    }
}
