//! A sequence of recorded calls that rebuilds one storage's content.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::shim::calls;
use super::storage::Retained;
use super::table::Content;
use crate::{Addr, Bytes, Error, ObjectId, Result};

/// Something that has run, and can be run again on other storages.
pub(crate) enum Call {
    Operator(Operator),
    /// A kernel's launch, given an address for each input. It makes no storage.
    Launch(Box<Launch>),
    /// The making of a storage of this size on this device, for a later call to fill.
    Blank(usize, Bytes),
}

type Launch = dyn Fn(&[Addr]) -> Result<()> + Send + Sync;

/// A call that the shim has recorded.
pub(crate) struct Operator(*mut c_void);

// SAFETY: the shim never changes a call, and it has nothing that belongs to a thread.
unsafe impl Send for Operator {}
// SAFETY: as above.
unsafe impl Sync for Operator {}

impl Drop for Operator {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { (calls().forget_call)(self.0) };
    }
}

impl Call {
    /// # Safety
    /// `call` is null or one of a `Recording`'s calls, and nothing else will own it.
    pub unsafe fn adopt(call: *mut c_void) -> Option<Self> {
        (!call.is_null()).then(|| Self::Operator(Operator(call)))
    }

    /// Runs the call on one storage for each input, and returns the storages of its first `count` results.
    pub(super) fn run(
        &self,
        inputs: &[&Retained],
        count: usize,
    ) -> Result<SmallVec<[Option<Retained>; 4]>> {
        let mut results: SmallVec<[_; 4]> = smallvec![null_mut(); count];
        match self {
            Self::Operator(Operator(call)) => {
                let raw: SmallVec<[_; 4]> = inputs.iter().map(|input| input.raw()).collect();
                // SAFETY: the storages are alive, and there is room for the results.
                unsafe { (calls().replay)(*call, raw.as_ptr(), results.as_mut_ptr(), count) }
                    .result()?;
            }
            &Self::Blank(device, size) => {
                return Ok(smallvec![Some(Retained::new(device, size, Content::Any)?)]);
            }
            Self::Launch(launch) => {
                let address = |input: &&Retained| Addr(input.storage().view().data);
                launch(&inputs.iter().map(address).collect::<Vec<_>>())?;
            }
        }
        // SAFETY: the shim has given us these references.
        Ok(results.into_iter().map(|result| unsafe { Retained::adopt(result) }).collect())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Variable {
    /// An index into the program's inputs, which it only reads.
    Input(usize),
    /// The storage that an earlier step of the program has made, standing in for this object.
    Scratch(ObjectId),
}

pub(crate) struct Instruction<C> {
    pub call: Arc<C>,
    pub reads: SmallVec<[Variable; 3]>,
    /// For each result, the object that it stands for, or `None` if the result is not a new storage.
    pub results: SmallVec<[Option<(ObjectId, Bytes)>; 2]>,
}

pub(crate) struct Program<C = Call> {
    pub steps: Vec<Instruction<C>>,
    pub inputs: Vec<ObjectId>,
    /// Where the result is. It is a `Variable::Input` if the program only copies that input.
    pub target: Variable,
    pub size: Bytes,
    /// Equal for programs with the same operators.
    pub signature: u64,
    /// The cost of all steps, as in `Recording::work`.
    pub work: u64,
}

impl<C> Program<C> {
    pub fn copy_of(input: ObjectId, size: Bytes) -> Self {
        let (steps, inputs, target) = (Vec::new(), vec![input], Variable::Input(0));
        Self { steps, inputs, target, size, signature: 0, work: 2 * size.0 }
    }

    /// The most memory that the program has allocated at once, the result included.
    pub fn peak(&self) -> Bytes {
        let (mut live, mut peak) = (Vec::new(), self.size);
        for (index, step) in self.steps.iter().enumerate() {
            live.extend(step.results.iter().flatten().copied());
            peak = peak.max(live.iter().map(|&(_, size)| size).sum());
            live.retain(|&(object, _)| self.needs_after(index, object));
        }
        peak
    }

    fn needs_after(&self, index: usize, object: ObjectId) -> bool {
        let place = Variable::Scratch(object);
        place == self.target || self.steps[index + 1..].iter().any(|it| it.reads.contains(&place))
    }
}

impl Program {
    /// Whether one of its calls depends on a global setting that has since changed, or draws random numbers
    /// while an extension may do so too.
    pub fn is_outdated(&self) -> bool {
        self.steps.iter().any(|step| match *step.call {
            // SAFETY: we own it.
            Call::Operator(Operator(call)) => unsafe { (calls().is_call_outdated)(call) },
            _ => false,
        })
    }

    /// Makes the calls on this thread's current stream. The inputs are disarmed and in use.
    pub fn run(&self, inputs: &[&Retained]) -> Result<Retained> {
        let astray = || Error::backend("rebuilding", "an operator gave another result than before");
        let mut scratch: FxHashMap<ObjectId, Retained> = FxHashMap::default();
        for (index, step) in self.steps.iter().enumerate() {
            let storage = |place: &Variable| match *place {
                Variable::Input(index) => Some(inputs[index]),
                Variable::Scratch(object) => scratch.get(&object),
            };
            let reads: Option<SmallVec<[_; 4]>> = step.reads.iter().map(storage).collect();
            let results = step.call.run(&reads.ok_or_else(astray)?, step.results.len())?;
            for (result, made) in results.into_iter().zip(&step.results) {
                scratch.extend(made.map(|(object, _)| object).zip(result));
            }
            scratch.retain(|&object, _| self.needs_after(index, object));
        }
        match self.target {
            Variable::Input(index) => inputs[index].storage().copy(),
            Variable::Scratch(object) => scratch.remove(&object).ok_or_else(astray),
        }
    }
}
