//! A chain of this machine's nodes, and what the kernel can do with pages on them.

use std::path::PathBuf;

use parking_lot::Mutex;

use super::ranking::Levels;
use super::samplers::{self, Choice, Sampler};
use super::{MoveOutcome, Node, NodeChain, format_list, pages, sysfs};
use crate::backend::mapping::{self, HUGE_PAGE, SMALL_PAGE};
use crate::backend::sysfs::root;
use crate::config::numa::{Numa, SamplerKind};
use crate::units::Span;
use crate::{Addr, Bytes, Result};

pub(crate) struct Nodes {
    levels: Levels,
    root: PathBuf,
    why_unmoving: Option<String>,
    choice: Choice,
    /// The mappings of the heaps that hold the objects too small to move.
    fixed: Mutex<Vec<Span>>,
}

impl Nodes {
    /// Tries the system calls, which a container may refuse. The error says why there is no chain.
    pub(super) fn new(levels: Levels, settings: &Numa) -> Result<Self, String> {
        let start = mapping::map(SMALL_PAGE, SMALL_PAGE).ok().flatten();
        let probe = Span::new(start.ok_or("there is no address space left")?, SMALL_PAGE);
        let placed = levels.iter().try_for_each(|level| mapping::prefer(probe, &ids(level)));
        let located = pages::locate(&[probe.start]);
        _ = mapping::unmap(probe);
        placed.map_err(|error| format!("the kernel refused mbind: {error}"))?;
        let why_unmoving = located.err().map(|e| format!("the kernel refused move_pages: {e}"));
        let choice = match why_unmoving {
            Some(_) => Choice::default(),
            None => samplers::choose(&settings.samplers.0),
        };
        Ok(Self { levels, root: root(), why_unmoving, choice, fixed: Mutex::default() })
    }

    pub fn levels(&self) -> &[Vec<Node>] {
        &self.levels
    }

    pub fn tier_of(&self, node: u32) -> Option<&'static str> {
        let level = (0..self.levels.len()).find(|&level| self.has(level, node))?;
        Some(if level == 0 { "hbm" } else { "host" })
    }

    pub fn has(&self, level: usize, node: u32) -> bool {
        self.levels[level].iter().any(|other| other.id == node)
    }

    pub fn why_unmoving(&self) -> Option<&str> {
        self.why_unmoving.as_deref()
    }

    pub fn take_sampler(&self) -> Option<Box<dyn Sampler>> {
        self.choice.sampler.lock().take()
    }

    pub fn sampler_name(&self) -> Option<&'static str> {
        self.choice.kind.map(SamplerKind::name)
    }

    /// The nodes, and any feature that doesn't work here, in one line.
    pub fn describe(&self) -> String {
        let list: Vec<_> = self.levels.iter().map(|level| format_list(&ids(level))).collect();
        let off = match (&self.why_unmoving, &self.choice.problem) {
            (Some(why), _) => format!(" (pages can't move: {why})"),
            (None, Some(why)) => format!(" ({why})"),
            (None, None) => String::new(),
        };
        format!(
            "the CPU, with hbm on node {} and host on {}{off}",
            list[0],
            list[1..].join(" then ")
        )
    }

    pub fn total(&self, level: usize) -> Bytes {
        self.levels[level].iter().map(|node| node.total_bytes).sum()
    }

    /// Addresses for a heap whose pages stay on one level.
    pub fn reserve_fixed(&self, len: Bytes, unit: Bytes, level: usize) -> Result<Option<Addr>> {
        let Some(span) = self.reserve(len, unit)? else { return Ok(None) };
        self.place(span, level);
        self.fixed.lock().push(span);
        Ok(Some(span.start))
    }

    pub fn fixed(&self) -> Vec<Span> {
        self.fixed.lock().clone()
    }

    /// The bytes that the range has on each node, judged by one page in each `step`.
    pub fn census(&self, span: Span, step: Bytes) -> Vec<(u32, Bytes)> {
        let probes: Vec<Addr> = span.pages(step).collect();
        let mut counts: Vec<(u32, Bytes)> = Vec::new();
        for (node, probe) in pages::locate(&probes).unwrap_or_default().into_iter().zip(probes) {
            let bytes = step.min(span.end() - probe);
            match (node, counts.iter_mut().find(|count| Some(count.0) == node)) {
                (_, Some(count)) => count.1 += bytes,
                (Some(node), None) => counts.push((node, bytes)),
                (None, None) => {}
            }
        }
        counts
    }

    /// Those of `pages` that are not on `level`, each with its node.
    fn astray(&self, pages: Vec<Addr>, level: usize) -> Option<Vec<(Addr, u32)>> {
        let nodes = pages::locate(&pages).ok()?;
        let placed = pages.into_iter().zip(nodes).filter_map(|(page, node)| Some((page, node?)));
        Some(placed.filter(|&(_, node)| !self.has(level, node)).collect())
    }

    /// The level's nodes, nearest to `from` first, so that pages stay on their socket.
    fn nearest(&self, level: usize, from: u32) -> Vec<u32> {
        let mut nodes = ids(&self.levels[level]);
        if nodes.len() > 1 {
            let distances = sysfs::distances(&self.root, from);
            nodes.sort_by_key(|&id| distances.iter().find(|to| to.0 == id).map(|to| to.1));
        }
        nodes
    }
}

impl NodeChain for Nodes {
    fn nodes(&self) -> Option<&Nodes> {
        Some(self)
    }

    fn depth(&self) -> usize {
        self.levels.len()
    }

    fn available(&self, level: usize) -> Bytes {
        self.levels[level].iter().map(|node| sysfs::memory(&self.root, node.id).1).sum()
    }

    fn reserve(&self, len: Bytes, unit: Bytes) -> Result<Option<Span>> {
        let span = mapping::map(len, unit)?.map(|start| Span::new(start, len));
        // Moving a huge page would move the neighbouring objects too, and could exceed the budget.
        if let Some(span) = span.filter(|_| unit < HUGE_PAGE) {
            mapping::advise(span, libc::MADV_NOHUGEPAGE);
        }
        Ok(span)
    }

    fn unreserve(&self, span: Span) -> Result<()> {
        self.fixed.lock().retain(|fixed| fixed.start != span.start);
        mapping::unmap(span)
    }

    fn place(&self, span: Span, level: usize) {
        // A refusal is ignored, since a later `census` finds where the pages really are.
        _ = mapping::prefer(span, &ids(&self.levels[level]));
    }

    fn release(&self, span: Span) {
        mapping::advise(span, libc::MADV_DONTNEED);
    }

    fn relocate(&self, span: Span, level: usize) -> (MoveOutcome, Bytes) {
        let Some(mut astray) = self.astray(span.pages(SMALL_PAGE).collect(), level) else {
            return (MoveOutcome::Stuck, Bytes::ZERO);
        };
        let (at_first, mut is_full) = (astray.len(), true);
        for target in astray.first().map_or_else(Vec::new, |&(_, from)| self.nearest(level, from)) {
            if sysfs::memory(&self.root, target).1 < SMALL_PAGE * astray.len() as u64 {
                continue;
            }
            let mut ran_out = false;
            // One address moves a whole huge page, so try that first. Then move small pages, and retry busy
            // ones.
            for step in [HUGE_PAGE, SMALL_PAGE, SMALL_PAGE] {
                let left: Vec<Addr> = astray.iter().map(|&(page, _)| page).collect();
                let mut heads = left.clone();
                heads.dedup_by_key(|page| page.0 / step.0);
                if !(heads.is_empty() || ran_out) {
                    ran_out = pages::send(&heads, target);
                    astray = self.astray(left, level).unwrap_or(astray);
                }
            }
            is_full &= ran_out;
            if !ran_out {
                break;
            }
        }
        let outcome = match (astray.is_empty(), is_full) {
            (true, _) => MoveOutcome::Arrived,
            (false, true) => MoveOutcome::Full,
            (false, false) => MoveOutcome::Stuck,
        };
        (outcome, SMALL_PAGE * (at_first - astray.len()) as u64)
    }
}

fn ids(level: &[Node]) -> Vec<u32> {
    level.iter().map(|node| node.id).collect()
}
