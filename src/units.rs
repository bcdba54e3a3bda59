//! Sizes, addresses and tiers.

use std::fmt;
use std::ops::{Add, Div, Mul, Sub};

use derive_more::{Add, AddAssign, Sub, SubAssign, Sum};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// A number of bytes. Displays in binary units.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Add,
    AddAssign,
    Sub,
    SubAssign,
    Sum,
)]
pub struct Bytes(pub u64);

impl Bytes {
    /// No bytes.
    pub const ZERO: Self = Self(0);

    /// `n` times 2^10 bytes.
    pub const fn kib(n: u64) -> Self {
        Self(n << 10)
    }

    /// `n` times 2^20 bytes.
    pub const fn mib(n: u64) -> Self {
        Self(n << 20)
    }

    /// `n` times 2^30 bytes.
    pub const fn gib(n: u64) -> Self {
        Self(n << 30)
    }

    /// The difference, or zero if `other` is larger.
    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    pub(crate) fn abs_diff(self, other: Self) -> Self {
        Self(self.0.abs_diff(other.0))
    }

    pub(crate) fn round_up(self, unit: Self) -> Self {
        Self(self.0.next_multiple_of(unit.0))
    }

    pub(crate) fn round_down(self, unit: Self) -> Self {
        Self(self.0 - self.0 % unit.0)
    }

    pub(crate) fn usize(self) -> usize {
        self.0 as usize
    }
}

impl Mul<u64> for Bytes {
    type Output = Self;
    fn mul(self, factor: u64) -> Self {
        Self(self.0 * factor)
    }
}

impl Div<u64> for Bytes {
    type Output = Self;
    fn div(self, divisor: u64) -> Self {
        Self(self.0 / divisor)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)]
            .into_iter()
            .find(|&(_, shift)| self.0 >> shift > 0);
        f.pad(&match unit {
            Some((name, shift)) => format!("{:.2} {name}", self.0 as f64 / (1u64 << shift) as f64),
            None => format!("{} B", self.0),
        })
    }
}

/// An address that the backend's kernels can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Addr(pub u64);

/// No machine maps an address with this bit.
const CONCEALED: u64 = 1 << 61;

impl Addr {
    /// This address with the `CONCEALED` bit set. Nothing is mapped there, but it stays unique and aligned.
    pub(crate) fn concealed(self) -> Self {
        Self(self.0 | CONCEALED)
    }

    pub(crate) fn is_concealed(self) -> bool {
        self.0 & CONCEALED != 0
    }
}

impl Add<Bytes> for Addr {
    type Output = Self;
    fn add(self, offset: Bytes) -> Self {
        Self(self.0 + offset.0)
    }
}

impl Sub for Addr {
    type Output = Bytes;
    fn sub(self, earlier: Self) -> Bytes {
        Bytes(self.0 - earlier.0)
    }
}

/// A range of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: Addr,
    pub len: Bytes,
}

pub(crate) type Spans = SmallVec<[Span; 1]>;

impl Span {
    pub fn new(start: Addr, len: Bytes) -> Self {
        Self { start, len }
    }

    /// The part that it shares with `other`, if there is any.
    pub fn overlap(self, other: Self) -> Option<Self> {
        let (start, end) = (self.start.max(other.start), self.end().min(other.end()));
        (start < end).then(|| Self::new(start, end - start))
    }

    pub fn end(self) -> Addr {
        self.start + self.len
    }

    /// The first `len` bytes, or all if there are fewer.
    pub fn prefix(self, len: Bytes) -> Self {
        Self::new(self.start, self.len.min(len))
    }

    /// What follows the first `len` bytes.
    pub fn skip(self, len: Bytes) -> Self {
        Self::new(self.start + len, self.len - len)
    }

    /// The whole, aligned pages inside. May be empty.
    pub fn whole_pages(self, page: Bytes) -> Self {
        let start = Bytes(self.start.0).round_up(page);
        let end = Bytes(self.end().0).round_down(page);
        Self::new(Addr(start.0), end.saturating_sub(start))
    }

    /// The start of each page.
    pub fn pages(self, page: Bytes) -> impl Iterator<Item = Addr> {
        (self.start.0..self.end().0).step_by(page.usize()).map(Addr)
    }
}

/// The first `len` bytes of `spans`.
pub(crate) fn prefix(
    spans: impl IntoIterator<Item = Span>,
    mut len: Bytes,
) -> impl Iterator<Item = Span> {
    spans.into_iter().map_while(move |span| {
        let part = (len > Bytes::ZERO).then(|| span.prefix(len))?;
        len -= part.len;
        Some(part)
    })
}

/// One of the two tiers that a runtime moves objects between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tier {
    /// The budgeted tier: `device` on a GPU, `hbm` on a CPU.
    Fast,
    /// The `host` tier.
    Slow,
}
