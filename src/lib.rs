//! A memory tiering runtime for deep-learning training.
//!
//! A [`Runtime`] is a stream-ordered allocator with a hard budget on fast memory. Objects that the
//! caller *parks* may be moved to the slow tier and back, as a [`policy::Policy`] decides.
//!
//! ```
//! use halomem::{BackendKind, Bytes, Config, Runtime, Stream, policy::Registry};
//!
//! let config = Config::default().with_backend(BackendKind::Cpu).with_budget("4MiB".parse()?);
//! let runtime = Runtime::open(&config, &Registry::default(), 0)?;
//! let (stream, site) = (Stream::DEFAULT, runtime.site("layer"));
//!
//! let mut layers = Vec::new();
//! for layer in 0..8 {
//!     let object = runtime.allocate(Bytes::mib(1), stream)?.id;
//!     runtime.write(object, &[layer; 1 << 20], stream)?;
//!     runtime.save(object, site, stream)?;
//!     runtime.park(object)?;
//!     layers.push((layer, object));
//! }
//! for (layer, object) in layers.into_iter().rev() {
//!     runtime.fetch(object, stream)?;
//!     assert_eq!(runtime.read(object, stream)?, [layer; 1 << 20]);
//!     runtime.free(object)?;
//! }
//! assert_eq!(runtime.stats().bytes_written_back, Bytes::mib(4));
//! # Ok::<(), halomem::Error>(())
//! ```

#![deny(unsafe_code, missing_docs)]
#![warn(clippy::undocumented_unsafe_blocks)]

#[allow(unsafe_code)]
mod backend;
mod config;
mod error;
#[allow(unsafe_code)]
mod ffi;
mod heap;
mod hotness;
mod ids;
pub mod lifetime;
mod migrate;
mod object;
mod order;
pub mod policy;
mod replay;
#[cfg(feature = "python")]
mod report;
mod runtime;
mod service;
mod stats;
mod syncmalloc;
mod text;
mod timing;
#[allow(unsafe_code)]
mod torch;
pub mod trace;
mod units;

pub use backend::sim::{Sim, SimSpec};
pub use backend::sysfs::Node;
pub use backend::topology::{Gpu, Host, SamplerStatus, Topology};
pub use config::{BackendKind, Config, Size};
pub use error::{Error, Failure, Reason, Result};
pub use ids::{Kind, ObjectId, SiteId, Stream};
pub use runtime::{Allocation, GraphPool, Owner, Runtime};
pub use stats::{
    Crossing, Forecast, Gauge, Latency, NodeStats, NumaStats, Recent, SiteStats, Stats, TierStats,
};
pub use syncmalloc::{Handle, KernelHeap, KernelHeapOptions, KernelHeapStats};
pub use units::{Addr, Bytes, Tier};
