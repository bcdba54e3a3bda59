//! Lineage: the calls that produced each value, so that a saved one can be dropped and rebuilt.
//!
//! A *value* is a storage's content from one write to the next. Lineage keeps calls and geometry,
//! and no tensor. It covers one *epoch*, which ends with a backward or a step.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use super::program::{Instruction, Program, Variable};
use crate::{Bytes, ObjectId};

/// The most calls in a recipe. More would cost more than a copy.
const MOST_STEPS: usize = 24;
/// The most calls recorded in one epoch, in case no backward or step ever ends it.
const MOST_NODES: usize = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ValueId {
    epoch: u32,
    index: u32,
}

struct Value {
    object: ObjectId,
    size: Bytes,
    /// The index of the node that made it, unless that is unknown or can't be replayed.
    node: Option<usize>,
    /// An earlier value with the same bits. Autocast makes one cast for each use of a tensor.
    twin: Option<ValueId>,
    /// The index of a node that recovers this value from a later one, by undoing a call.
    inverse: Option<usize>,
}

/// One call of an operator.
pub(crate) struct CallNode<C> {
    pub call: Arc<C>,
    pub operator: u64,
    /// The call's cost, as in `Recording::work`.
    pub work: u64,
    pub inputs: SmallVec<[ValueId; 3]>,
    /// For each result, the new object and its size, unless it made none.
    pub results: SmallVec<[Option<(ObjectId, Bytes)>; 2]>,
}

/// What has become of a value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    /// The value has been overwritten or freed, or its address was given out.
    Gone,
    /// The value exists, but is a temporary: keeping it would hold memory that is about to be freed.
    Passing,
    /// The value exists, and is likely to stay alive anyway, as a weight does.
    Lasting,
    /// Autograd keeps the value anyway, or it is too small to matter.
    Kept,
}

pub(crate) struct Lineage<C> {
    epoch: u32,
    values: Vec<Value>,
    nodes: Vec<CallNode<C>>,
    casts: FxHashMap<(ValueId, u64), ValueId>,
    /// The epoch in which each cuDNN plan (`Recording::plan`) was first seen, and the earliest such epoch.
    plans: FxHashMap<u64, u32>,
    first_plan: Option<u32>,
}

impl<C> Default for Lineage<C> {
    fn default() -> Self {
        let (epoch, values, nodes, casts, plans, first_plan) = Default::default();
        Self { epoch, values, nodes, casts, plans, first_plan }
    }
}

impl<C> Lineage<C> {
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    pub fn is_full(&self) -> bool {
        self.nodes.len().max(self.values.len() / 4) >= MOST_NODES
    }

    /// Forgets every value. The programs that have been written stay valid.
    pub fn end_epoch(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        self.values.clear();
        self.nodes.clear();
        self.casts.clear();
    }

    pub fn knows(&self, value: ValueId) -> bool {
        value.epoch == self.epoch
    }

    /// Whether to record a call that needs this cuDNN plan. A replay on backward's thread builds the plan
    /// again, in tens of milliseconds. That pays only for shapes that recur, which those of the first epoch
    /// are assumed to do.
    pub fn is_worth_planning(&mut self, plan: u64) -> bool {
        if self.plans.len() >= MOST_NODES {
            self.plans.clear();
        }
        let seen = *self.plans.entry(plan).or_insert(self.epoch);
        seen != self.epoch || *self.first_plan.get_or_insert(seen) == seen
    }

    /// Adds a value of unknown origin.
    pub fn source(&mut self, object: ObjectId, size: Bytes) -> ValueId {
        self.values.push(Value { object, size, node: None, twin: None, inverse: None });
        ValueId { epoch: self.epoch, index: self.values.len() as u32 - 1 }
    }

    /// Adds a call, all of whose inputs are [known](Self::knows).
    pub fn add(&mut self, node: CallNode<C>) {
        self.nodes.push(node);
    }

    /// Adds a value that the latest call made or wrote. `cast` is as in `Recording`.
    pub fn result(&mut self, object: ObjectId, size: Bytes, cast: u64) -> ValueId {
        let (id, node) = (self.source(object, size), self.nodes.len() - 1);
        let input = self.nodes[node].inputs.first().filter(|_| cast != 0);
        let first = input.map(|&input| *self.casts.entry((input, cast)).or_insert(id));
        let value = &mut self.values[id.index as usize];
        (value.node, value.twin) = (Some(node), first.filter(|&first| first != id));
        id
    }

    /// Adds a call that undoes the latest call, whose only result is `result`.
    pub fn add_inverse(&mut self, call: Arc<C>, result: ValueId) {
        let Some(&CallNode { operator, work, ref inputs, .. }) = self.nodes.last() else { return };
        let value = &mut self.values[inputs[0].index as usize];
        value.inverse = Some(self.nodes.len());
        let (inputs, results) = (smallvec![result], smallvec![Some((value.object, value.size))]);
        self.nodes.push(CallNode { call, operator, work, inputs, results });
    }

    /// The program that rebuilds `target` from values that stay alive anyway, if there is one.
    pub fn program(
        &self,
        target: ValueId,
        standing: impl Fn(ObjectId, ValueId) -> Standing,
    ) -> Option<Program<C>> {
        let value = |id: ValueId| &self.values[id.index as usize];
        let standing = |id: ValueId| standing(value(id).object, id);
        let &Value { object, size, node, twin, .. } = self.knows(target).then(|| value(target))?;
        if let Some(twin) = twin.filter(|&twin| standing(twin) == Standing::Kept) {
            return Some(Program::copy_of(value(twin).object, size));
        }
        let is_input = |id: ValueId| match standing(id) {
            Standing::Kept => true,
            Standing::Lasting => value(id).node.is_none(),
            Standing::Passing | Standing::Gone => false,
        };
        let (mut nodes, mut inverses, mut next) = (vec![node?], Vec::new(), 0);
        while let Some(&node) = nodes.get(next) {
            for &input in self.nodes[node].inputs.iter().filter(|&&input| !is_input(input)) {
                let is_usable = |&node: &usize| {
                    let later = self.nodes[node].inputs[0];
                    later != target && standing(later) == Standing::Kept
                };
                let inverse = value(input).inverse.filter(is_usable);
                inverses.extend(inverse);
                let maker = inverse.or(value(input).node)?;
                nodes.extend((!nodes.contains(&maker)).then_some(maker));
            }
            next += 1;
            if nodes.len() > MOST_STEPS {
                return None;
            }
        }
        // In the job's own order, each write in place comes after the reads that came before it.
        nodes.sort_unstable_by_key(|node| (!inverses.contains(node), *node));
        let made = nodes.iter().flat_map(|&node| self.nodes[node].results.iter().flatten());
        let mut objects = FxHashSet::default();
        // Give up if two steps would make the same object, as an inverse and an earlier call can.
        if !made.into_iter().all(|&(object, _)| objects.insert(object)) {
            return None;
        }
        let mut inputs = Vec::new();
        let mut place = |&id: &ValueId| {
            let object = value(id).object;
            if !is_input(id) {
                return Variable::Scratch(object);
            }
            inputs.extend((!inputs.contains(&object)).then_some(object));
            Variable::Input(inputs.iter().position(|&input| input == object).unwrap_or_default())
        };
        let nodes = || nodes.iter().map(|&node| &self.nodes[node]);
        let step = |node: &CallNode<C>| Instruction {
            call: node.call.clone(),
            reads: node.inputs.iter().map(&mut place).collect(),
            results: node.results.clone(),
        };
        let steps = nodes().map(step).collect();
        let signature = nodes().fold(0, |hash, node| hash_of((hash, node.operator)));
        let work = nodes().map(|node| node.work).sum();
        Some(Program { steps, inputs, target: Variable::Scratch(object), size, signature, work })
    }
}

fn hash_of(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Objects are numbers, and a call is its name.
    #[derive(Default)]
    struct Job {
        lineage: Lineage<&'static str>,
        current: FxHashMap<u64, ValueId>,
    }

    impl Job {
        fn call(&mut self, name: &'static str, inputs: &[u64], target: u64, cast: u64) {
            let Self { lineage, current } = self;
            let size = Bytes(8);
            let value = |&it: &u64| {
                *current.entry(it).or_insert_with(|| lineage.source(ObjectId(it), size))
            };
            let is_new = !inputs.contains(&target);
            let inputs = inputs.iter().map(value).collect();
            let results = [is_new.then_some((ObjectId(target), size))].into_iter().collect();
            lineage.add(CallNode { call: Arc::new(name), operator: 0, work: 1, inputs, results });
            current.insert(target, lineage.result(ObjectId(target), size, cast));
        }

        /// The program's calls and inputs. Every value that is neither kept nor overwritten is `Passing`.
        fn program(&self, target: u64, kept: &[u64]) -> Option<(Vec<&'static str>, Vec<u64>)> {
            let standing = |object: ObjectId, value| match self.current[&object.0] == value {
                true if kept.contains(&object.0) => Standing::Kept,
                true => Standing::Passing,
                false => Standing::Gone,
            };
            let program = self.lineage.program(self.current[&target], standing)?;
            let calls = program.steps.iter().map(|step| *step.call).collect();
            Some((calls, program.inputs.iter().map(|input| input.0).collect()))
        }
    }

    #[test]
    fn a_program_goes_back_to_what_is_kept_and_keeps_the_order_of_writes() {
        let mut job = Job::default();
        job.call("relu", &[1], 2, 0);
        job.call("square", &[2], 3, 0);
        job.call("clamp_", &[2], 2, 0);
        job.call("add", &[2, 3], 4, 0);
        assert_eq!(job.program(4, &[1]), Some((vec!["relu", "square", "clamp_", "add"], vec![1])));
        // The square read the value that the clamp has since overwritten, so that has to be rebuilt.
        assert_eq!(job.program(4, &[1, 2]), Some((vec!["relu", "square", "add"], vec![1, 2])));
        assert_eq!(job.program(4, &[2, 3]), Some((vec!["add"], vec![2, 3])));
        assert_eq!(job.program(4, &[2]), None);
    }

    #[test]
    fn a_repeated_cast_is_a_copy_of_the_first_unless_their_input_was_written_in_between() {
        let mut job = Job::default();
        (2..4).for_each(|target| job.call("cast", &[1], target, 7));
        job.call("add_", &[1], 1, 0);
        job.call("cast", &[1], 4, 7);
        assert_eq!(job.program(3, &[1, 2]), Some((vec![], vec![2])));
        assert_eq!(job.program(4, &[1, 2]), Some((vec!["cast"], vec![1])));
    }

    #[test]
    fn a_plan_for_a_new_shape_is_worth_it_only_in_the_first_epoch() {
        let mut lineage = Lineage::<()>::default();
        let answers = [[1, 2], [1, 3], [3, 4]].map(|plans| {
            lineage.end_epoch();
            plans.map(|plan| lineage.is_worth_planning(plan))
        });
        assert_eq!(answers, [[true, true], [true, false], [true, false]]);
    }

    #[test]
    fn a_long_way_back_and_an_ended_epoch_give_no_program() {
        let mut job = Job::default();
        (1..40).for_each(|input| job.call("sin", &[input], input + 1, 0));
        assert!(job.program(40, &[1]).is_none() && job.program(40, &[30]).is_some());
        job.lineage.end_epoch();
        assert_eq!(job.program(40, &[30]), None);
    }
}
