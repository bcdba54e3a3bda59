//! Where an allocation comes from.
//!
//! Unwinding a stack costs a hundred times as much as an allocation, so it is done only for a trace,
//! which needs every stack, and for a model, which needs those of the first steps.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::features::size_class;
use super::stack;
use crate::Bytes;
use crate::trace::stacks::{FrameId, StackId, Stacks};

/// With a model, every allocation's stack is unwound until the second step ends, or this many have been.
const MOST_CAPTURES: u64 = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Origin {
    /// Only the caller's stack *height* is known: the position of its stack pointer.
    Height(usize),
    Stack(StackId),
    /// The predictor uses the height, as it would with no trace, and the trace records the stack.
    Traced(usize, StackId),
    /// Whether the object is permanent, as a replay can know.
    Known(bool),
}

impl Origin {
    pub fn stack(self) -> StackId {
        match self {
            Self::Stack(stack) | Self::Traced(_, stack) => stack,
            _ => StackId::default(),
        }
    }
}

pub(crate) struct Origins {
    pub stacks: Arc<Mutex<Stacks>>,
    has_model: bool,
    /// The stacks and frames seen so far, or `None` if nobody needs stacks.
    cache: Option<Mutex<Cache>>,
}

struct Cache {
    /// How many more stacks to unwind before the stack cached for a height is reused instead.
    captures_left: u64,
    by_height: FxHashMap<(usize, u8), StackId>,
    by_address: FxHashMap<usize, Native>,
}

#[derive(Clone, Copy)]
enum Native {
    Frame(FrameId),
    Skipped,
    /// A native frame of the Python interpreter. Those change as it specialises code, so Python's own
    /// frames are used from there on.
    Interpreter,
}

impl Origins {
    pub fn new(is_traced: bool, has_model: bool) -> Self {
        let cache = (is_traced || has_model).then(|| {
            let captures_left = if is_traced { u64::MAX } else { MOST_CAPTURES };
            let (by_height, by_address) = Default::default();
            Mutex::new(Cache { captures_left, by_height, by_address })
        });
        Self { stacks: Arc::default(), has_model, cache }
    }

    /// Whether [`here`](Self::here) may ask for an interpreter's frames.
    #[cfg_attr(not(feature = "python"), allow(dead_code))]
    pub fn takes_stacks(&self) -> bool {
        self.cache.is_some()
    }

    /// The origin of the request that this thread is making. `outer` names the frames of an
    /// interpreter, and is called under no lock.
    #[inline]
    pub fn here(&self, size: Bytes, outer: fn() -> Vec<&'static str>) -> Origin {
        let height = stack::height();
        let Some(cache) = &self.cache else { return Origin::Height(height) };
        let stack = self.stack(cache, (height, size_class(size)), outer);
        if self.has_model { Origin::Stack(stack) } else { Origin::Traced(height, stack) }
    }

    /// Notes a step's end. After the second step, unless tracing, a height that was seen before reuses its
    /// cached stack. That is enough, since permanent objects are mostly made in the first steps.
    pub fn step(&self, steps: u64) {
        if let Some(cache) = self.cache.as_ref().filter(|_| steps == 2) {
            let left = &mut cache.lock().captures_left;
            *left = if *left > MOST_CAPTURES { *left } else { 0 };
        }
    }

    fn stack(
        &self,
        cache: &Mutex<Cache>,
        key: (usize, u8),
        outer: fn() -> Vec<&'static str>,
    ) -> StackId {
        if let Cache { captures_left: 0, by_height, .. } = &*cache.lock()
            && let Some(&known) = by_height.get(&key)
        {
            return known;
        }
        self.capture(cache, key, outer)
    }

    #[cold]
    fn capture(
        &self,
        cache: &Mutex<Cache>,
        key: (usize, u8),
        outer: fn() -> Vec<&'static str>,
    ) -> StackId {
        let (addresses, outer) = (stack::return_addresses(), outer());
        let mut frames = Vec::new();
        for address in addresses {
            match self.native(cache, address) {
                Native::Frame(frame) => frames.push(frame),
                Native::Skipped => {}
                Native::Interpreter => break,
            }
        }
        let (mut cache, mut stacks) = (cache.lock(), self.stacks.lock());
        frames.extend(outer.into_iter().map(|name| stacks.frame(name)));
        let stack = stacks.stack(&frames);
        cache.captures_left = cache.captures_left.saturating_sub(1);
        cache.by_height.insert(key, stack);
        stack
    }

    fn native(&self, cache: &Mutex<Cache>, address: usize) -> Native {
        if let Some(&known) = cache.lock().by_address.get(&address) {
            return known;
        }
        // This takes the loader's lock, under which a library that is being loaded may allocate.
        let native = match stack::locate(address) {
            Some((file, _)) if file.trim_start_matches("lib").starts_with("python") => {
                Native::Interpreter
            }
            Some((file, offset)) if !file.starts_with("_native.") => {
                Native::Frame(self.stacks.lock().frame(&format!("{file}+{offset:#x}")))
            }
            _ => Native::Skipped,
        };
        cache.lock().by_address.insert(address, native);
        native
    }
}
