//! Call stacks, each stored once, as lists of frames whose names are the same in every run.

use std::sync::Arc;

use rustc_hash::FxHashMap;

/// Frames beyond this many, from the innermost, are left out.
pub(crate) const DEEPEST_STACK: usize = 256;
/// A longer name is cut.
pub(crate) const LONGEST_NAME: usize = 1024;

/// The index of a stack. The default is the empty stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct StackId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FrameId(pub u32);

#[derive(Clone, Debug)]
pub(crate) struct Stacks {
    pub frames: Vec<Arc<str>>,
    pub stacks: Vec<Arc<[FrameId]>>,
    frame_ids: FxHashMap<Arc<str>, FrameId>,
    stack_ids: FxHashMap<Arc<[FrameId]>, StackId>,
}

impl Default for Stacks {
    fn default() -> Self {
        let (frames, stacks, frame_ids, stack_ids) = Default::default();
        let mut all = Self { frames, stacks, frame_ids, stack_ids };
        all.stack(&[]);
        all
    }
}

impl Stacks {
    pub fn frame(&mut self, name: &str) -> FrameId {
        let name = shortened(name);
        self.frame_ids.get(name).copied().unwrap_or_else(|| {
            let (id, name) = (FrameId(self.frames.len() as u32), Arc::<str>::from(name));
            self.frames.push(name.clone());
            self.frame_ids.insert(name, id);
            id
        })
    }

    pub fn stack(&mut self, frames: &[FrameId]) -> StackId {
        let frames = &frames[..frames.len().min(DEEPEST_STACK)];
        self.stack_ids.get(frames).copied().unwrap_or_else(|| {
            let (id, frames) = (StackId(self.stacks.len() as u32), Arc::<[FrameId]>::from(frames));
            self.stacks.push(frames.clone());
            self.stack_ids.insert(frames, id);
            id
        })
    }

    /// Whether they are call stacks, and not only the names of allocators.
    pub fn are_real(&self) -> bool {
        self.stacks.iter().any(|frames| frames.len() > 1)
    }

    pub fn names(&self, stack: StackId) -> impl Iterator<Item = &str> {
        self.stacks[stack.0 as usize].iter().map(|frame| &*self.frames[frame.0 as usize])
    }
}

pub(crate) fn shortened(name: &str) -> &str {
    let end = (0..=name.len().min(LONGEST_NAME)).rfind(|&end| name.is_char_boundary(end));
    &name[..end.unwrap_or(0)]
}

/// The name of a line of source. It leaves out the folder, which differs between machines.
pub(crate) fn source_frame(file: &str, line: i64, function: &str) -> String {
    format!("{}:{line} {function}", file.rsplit(['/', '\\']).next().unwrap_or(file))
}

pub(crate) fn is_of_a_forward(frame: &str) -> bool {
    frame.ends_with(" forward")
}

/// Whether a frame is of a forward or of a backward, in Python or in PyTorch's C++.
pub(crate) fn is_of_a_pass(frame: &str) -> bool {
    is_of_a_forward(frame) || frame.ends_with("backward") || frame.contains("autograd::Engine")
}
