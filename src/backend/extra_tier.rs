//! Memory beside the fast tier and the host's: managed memory, or another GPU's.

use super::Stream;
use crate::units::Span;
use crate::{Addr, Bytes, Result};

/// What is expected of a range of managed memory. It changes no content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Advice {
    /// Kernels will use it: bring it to the device.
    Needed,
    /// It may stay where it is, but should be the first to leave.
    Idle,
    /// Send it to the host.
    Leave,
}

/// Managed memory, or another GPU's. [`Backend::copy`](super::Backend::copy) reaches all of it, through
/// the host if need be.
pub(crate) trait ExtraTier: Send + Sync {
    /// Whether our kernels can use it in place.
    fn is_reachable(&self) -> bool;
    /// The memory of the card that it is on.
    fn total(&self) -> Bytes;
    /// What that card has free, less a margin.
    fn room(&self) -> Result<Bytes>;
    /// Allocates a segment. `None` if there is not enough memory.
    fn get(&self, len: Bytes) -> Result<Option<Addr>>;
    fn put(&self, span: Span) -> Result<()>;
    fn advise(&self, _span: Span, _advice: Advice, _stream: Stream) -> Result<()> {
        Ok(())
    }
}
