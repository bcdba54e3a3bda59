//! The simulated device's managed memory, and the GPUs beside it.

use super::Sim;
use crate::backend::extra_tier::{Advice, ExtraTier};
use crate::units::Span;
use crate::{Addr, Bytes, Result, Stream};

pub(super) struct Peer {
    memory: Bytes,
    is_reachable: bool,
}

#[derive(Default)]
pub(super) struct ExtraTiers {
    pub managed_cap: Bytes,
    pub peers: Vec<Peer>,
    /// Each range, with the index of its peer unless it is managed.
    ranges: Vec<(Span, Option<usize>)>,
    direct: Bytes,
    through_host: Bytes,
    advice: Vec<(Addr, Advice)>,
}

impl ExtraTiers {
    fn peer_at(&self, addr: Addr) -> Option<&Peer> {
        let range = self.ranges.iter().find(|range| (range.0.start..range.0.end()).contains(&addr));
        Some(&self.peers[range?.1?])
    }

    /// Counts a copy, and says how many links it crosses.
    pub fn route(&mut self, from: Span, to: Addr) -> u64 {
        match self.peer_at(from.start).or(self.peer_at(to)).map(|peer| peer.is_reachable) {
            Some(true) => self.direct += from.len,
            Some(false) => {
                self.through_host += from.len;
                return 2;
            }
            None => {}
        }
        1
    }
}

impl Sim {
    /// Adds a GPU, whose ordinal is the next from 1. Unless `is_reachable`, copies to it go through
    /// the host, and a kernel that touches its memory faults.
    pub fn add_peer(&self, memory: Bytes, is_reachable: bool) {
        self.account.lock().extra_tiers.peers.push(Peer { memory, is_reachable });
    }

    /// The bytes copied to and from other GPUs: directly, and through the host.
    pub fn peer_traffic(&self) -> (Bytes, Bytes) {
        let extra_tiers = &self.account.lock().extra_tiers;
        (extra_tiers.direct, extra_tiers.through_host)
    }

    #[cfg(test)]
    pub(crate) fn take_advice(&self) -> Vec<(Addr, Advice)> {
        std::mem::take(&mut self.account.lock().extra_tiers.advice)
    }

    pub(super) fn check_reach(&self, addr: Addr) -> Result<()> {
        if self.account.lock().extra_tiers.peer_at(addr).is_none_or(|peer| peer.is_reachable) {
            return self.check_access(addr);
        }
        Err(self.machine.lock().fault(format!("a kernel touches {addr:x?}, on a GPU out of reach")))
    }
}

pub(super) struct SimExtraTier {
    pub sim: Sim,
    pub peer: Option<usize>,
}

impl ExtraTier for SimExtraTier {
    fn is_reachable(&self) -> bool {
        self.peer.is_none_or(|peer| self.sim.account.lock().extra_tiers.peers[peer].is_reachable)
    }

    fn total(&self) -> Bytes {
        self.peer.map_or(self.sim.spec.fast_total, |peer| {
            self.sim.account.lock().extra_tiers.peers[peer].memory
        })
    }

    /// Managed memory counts as being on the host.
    fn room(&self) -> Result<Bytes> {
        self.sim.enter("room")?;
        let (total, account) = (self.total(), self.sim.account.lock());
        let own = account.extra_tiers.ranges.iter().filter(|range| range.1 == self.peer);
        Ok(total.saturating_sub(match self.peer {
            Some(_) => own.map(|range| range.0.len).sum(),
            None => account.committed + account.taken_by_others,
        }))
    }

    fn get(&self, len: Bytes) -> Result<Option<Addr>> {
        self.sim.enter("get")?;
        let span =
            Span::new(self.sim.machine.lock().addresses(len, self.sim.spec.granularity), len);
        self.sim.machine.lock().create(span, None);
        self.sim.memory_call(|account| account.extra_tiers.ranges.push((span, self.peer)));
        Ok(Some(span.start))
    }

    fn put(&self, span: Span) -> Result<()> {
        self.sim.enter("put")?;
        self.sim.machine.lock().unmap(span)?;
        self.sim.memory_call(|account| account.extra_tiers.ranges.retain(|range| range.0 != span));
        Ok(())
    }

    fn advise(&self, span: Span, advice: Advice, _stream: Stream) -> Result<()> {
        self.sim.enter("advise")?;
        self.sim.account.lock().extra_tiers.advice.push((span.start, advice));
        Ok(())
    }
}
