//! The names by which every layer refers to objects, sites and streams.

use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasherDefault, Hasher};

/// One allocation, wherever its bytes are. Ids are never reused, and later objects have higher ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(pub(crate) u64);

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "object {}", self.0)
    }
}

/// A hash map keyed by object id, tuned for the allocation path.
pub(crate) type ObjectMap<T> = HashMap<ObjectId, T, BuildHasherDefault<Neighbourly>>;

/// A hasher that puts each run of `NEIGHBOURS` consecutive ids side by side in a table. PyTorch's work
/// between two allocations flushes the CPU's caches, so a cache miss here would dominate an allocation's
/// cost.
#[derive(Default)]
pub(crate) struct Neighbourly(u64);

const NEIGHBOURS: u64 = 32;

impl Hasher for Neighbourly {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(self.0 << 8 | u64::from(byte)));
    }

    fn write_u64(&mut self, id: u64) {
        self.0 = id;
    }

    /// The low bits choose the bucket. The top seven are the table's tag, which tells neighbours apart.
    fn finish(&self) -> u64 {
        let run = (self.0 / NEIGHBOURS).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        (run * NEIGHBOURS + self.0 % NEIGHBOURS) | self.0 << 57
    }
}

/// What an object is to the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    /// Anything that is not [bound](crate::Runtime::bind).
    Activation,
    /// A model's weights.
    Parameter,
    /// A parameter's gradient.
    Gradient,
    /// An optimizer's state.
    State,
    /// Any other bound object.
    Other,
}

/// Where objects come from, such as a line of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SiteId(pub(crate) u32);

/// A queue of work that runs in order. On the CPU, the default stream is the calling thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stream(pub(crate) u64);

/// A stream's handle is an address, so the bits from this one up are free to hold another GPU's ordinal.
const GPU_SHIFT: u32 = 56;

impl Stream {
    /// CUDA's legacy default stream.
    pub const DEFAULT: Self = Self(0);

    /// Wraps a `CUstream`.
    ///
    /// # Safety
    /// It must belong to the primary context of the runtime's device, and outlive the runtime.
    #[allow(unsafe_code)]
    pub unsafe fn from_raw(handle: u64) -> Self {
        Self(handle)
    }

    /// The `CUstream`, for launching kernels.
    pub fn raw(self) -> u64 {
        self.0 & ((1 << GPU_SHIFT) - 1)
    }

    /// This handle as a stream of another GPU than the runtime's, for
    /// [`Runtime::record_stream`](crate::Runtime::record_stream).
    pub fn on_gpu(self, ordinal: u32) -> Self {
        Self(self.raw() | u64::from(ordinal + 1) << GPU_SHIFT)
    }

    /// The ordinal that [`on_gpu`](Self::on_gpu) gave it.
    pub(crate) fn other_gpu(self) -> Option<u32> {
        ((self.0 >> GPU_SHIFT) as u32).checked_sub(1)
    }
}
