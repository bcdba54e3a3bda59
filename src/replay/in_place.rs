//! A replay's machine as a CPU with HBM and DRAM, where pages move at the link's speed.

use std::sync::{Arc, Weak};

use super::machine::{ReplayMachine, UNLIMITED};
use crate::backend::Backend;
use crate::backend::numa::{MoveOutcome, NodeChain, Nodes};
use crate::units::Span;
use crate::{Bytes, Result, Stream};

struct TwoLevels {
    machine: Weak<ReplayMachine>,
    link: Bytes,
}

/// The machine, with its two tiers as a chain.
pub(super) fn chained(mut machine: ReplayMachine, link: Bytes) -> Arc<ReplayMachine> {
    Arc::new_cyclic(|weak| {
        machine.chain = Some(Arc::new(TwoLevels { machine: weak.clone(), link }));
        machine
    })
}

impl TwoLevels {
    fn machine(&self) -> Arc<ReplayMachine> {
        self.machine.upgrade().expect("the runtime keeps its backend")
    }
}

impl NodeChain for TwoLevels {
    fn nodes(&self) -> Option<&Nodes> {
        None
    }

    fn depth(&self) -> usize {
        2
    }

    fn available(&self, _level: usize) -> Bytes {
        UNLIMITED
    }

    fn reserve(&self, len: Bytes, unit: Bytes) -> Result<Option<Span>> {
        Ok(Some(Span::new(self.machine().reserve(len, unit)?, len)))
    }

    fn unreserve(&self, _span: Span) -> Result<()> {
        Ok(())
    }

    fn place(&self, _span: Span, _level: usize) {}

    fn release(&self, _span: Span) {}

    fn relocate(&self, span: Span, _level: usize) -> (MoveOutcome, Bytes) {
        self.machine().work(Stream::DEFAULT, span.len.0 as f64 / self.link.0 as f64);
        (MoveOutcome::Arrived, span.len)
    }
}
