//! Why an allocation or a free in a kernel heap failed.

use std::fmt;

use crate::Bytes;

/// The kinds of [`Failure`]. The numbers are those that kernels and C callers see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// Neither the budget nor the host's limit has room.
    Full = 1,
    /// The service did not answer in time.
    Timeout,
    /// The service has stopped.
    Stopped,
    /// The block was free already.
    DoubleFree,
    /// The address is not that of a block of this heap.
    ForeignFree,
    /// The kernel was built for another version of halomem.
    BadHandle,
    /// The driver refused a call.
    Driver,
}

impl Reason {
    pub(crate) const ALL: [Self; 7] = [
        Self::Full,
        Self::Timeout,
        Self::Stopped,
        Self::DoubleFree,
        Self::ForeignFree,
        Self::BadHandle,
        Self::Driver,
    ];
}

/// A failed allocation or free.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct Failure {
    /// Its kind.
    pub reason: Reason,
    /// The size that was asked for, or the address that was freed.
    pub about: u64,
    pub(crate) was_free: bool,
    /// What the heap held, or what the driver said.
    pub(crate) detail: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { about, detail, .. } = self;
        if self.was_free {
            write!(f, "can't free {about:#x}: ")?;
        } else {
            write!(f, "can't allocate {}: ", Bytes(*about))?;
        }
        match self.reason {
            Reason::Full => write!(
                f,
                "the heap is full ({detail}); free some blocks, or raise the budget or the host budget"
            ),
            Reason::Timeout => {
                f.write_str("the service did not answer in time; raise the timeout, or the reserve")
            }
            Reason::Stopped => f.write_str("the service has stopped"),
            Reason::DoubleFree => f.write_str("it is free already"),
            Reason::ForeignFree => f.write_str("it is not the start of a block of this heap"),
            Reason::BadHandle => {
                f.write_str("the kernel was built with the header of another version of halomem")
            }
            Reason::Driver => f.write_str(detail),
        }
    }
}
