//! How the objects of each site are used, as averages that favour recent passes.
//!
//! Distances are on the runtime's clock, which counts bytes allocated. The host runs far ahead of
//! a GPU, so its own clock says little, while a kernel's time follows the bytes that it writes.

mod sampled;

use rustc_hash::FxHashMap;

use crate::stats::SiteStats;
use crate::{Bytes, SiteId};
pub use sampled::Score;

/// The factor by which past observations lose weight with each pass.
const DECAY: f64 = 0.75;

/// An object's accesses, with those of earlier passes fading.
#[derive(Default)]
pub(crate) struct Heat {
    accesses: f64,
    pass: u64,
}

impl Heat {
    pub fn add(&mut self, pass: u64) {
        *self = Self { accesses: self.at(pass) + 1.0, pass };
    }

    #[inline]
    pub fn at(&self, pass: u64) -> f64 {
        if self.accesses == 0.0 || pass == self.pass {
            return self.accesses;
        }
        self.accesses * DECAY.powi((pass - self.pass).min(1000) as i32)
    }

    pub fn is_cold(&self) -> bool {
        self.accesses == 0.0
    }

    /// Whether it has had no access in `pass`.
    pub fn is_older_than(&self, pass: u64) -> bool {
        self.pass < pass || self.accesses == 0.0
    }
}

#[derive(Default)]
struct Mean {
    sum: f64,
    weight: f64,
}

impl Mean {
    fn add(&mut self, value: f64, weight: Bytes) {
        self.sum += value * weight.0 as f64;
        self.weight += weight.0 as f64;
    }

    /// Lowers the weight of past observations. The mean itself stays until new ones arrive.
    fn decay(&mut self) {
        if self.weight > 1.0 {
            self.sum *= DECAY;
            self.weight *= DECAY;
        }
    }

    fn get(&self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }
}

#[derive(Default)]
struct Site {
    name: String,
    accesses: u64,
    idle: Mean,
    lifetime: Mean,
    fetched: Mean,
    bytes_this_pass: Bytes,
    bytes_per_pass: Bytes,
    moved: Bytes,
}

#[derive(Default)]
pub(crate) struct Sites {
    sites: Vec<Site>,
    by_name: FxHashMap<String, SiteId>,
    pass_length: Mean,
    /// Whether some of a pass's objects go unreported. Sizes and means then keep their values from the passes
    /// that were reported in full.
    pub sees_only_part: bool,
}

impl Sites {
    pub fn intern(&mut self, name: &str) -> SiteId {
        self.by_name.get(name).copied().unwrap_or_else(|| {
            let site = SiteId(self.sites.len() as u32);
            self.sites.push(Site { name: name.to_owned(), ..Site::default() });
            self.by_name.insert(name.to_owned(), site);
            site
        })
    }

    pub fn name(&self, site: SiteId) -> &str {
        self.sites.get(site.0 as usize).map_or("", |site| &site.name)
    }

    pub fn saved(&mut self, site: Option<SiteId>, size: Bytes) {
        self.sample(site, |site| site.bytes_this_pass += size);
    }

    /// Notes an access, and for a fetch the time since the one before.
    pub fn accessed(&mut self, site: Option<SiteId>, size: Bytes, idle: Option<u64>) {
        self.update(site, |site| site.accesses += 1);
        self.sample(site, |site| {
            idle.into_iter().for_each(|idle| site.idle.add(idle as f64, size))
        });
    }

    pub fn freed(&mut self, site: Option<SiteId>, size: Bytes, lifetime: u64, was_fetched: bool) {
        self.sample(site, |site| {
            site.lifetime.add(lifetime as f64, size);
            site.fetched.add(f64::from(was_fetched), size);
        });
    }

    pub fn moved(&mut self, site: Option<SiteId>, size: Bytes) {
        self.update(site, |site| site.moved += size);
    }

    pub fn end_pass(&mut self, length: u64) {
        self.pass_length.decay();
        self.pass_length.add(length as f64, Bytes(length));
        for site in &mut self.sites {
            [&mut site.idle, &mut site.lifetime, &mut site.fetched]
                .into_iter()
                .for_each(Mean::decay);
            if site.bytes_this_pass > Bytes::ZERO {
                site.bytes_per_pass = std::mem::take(&mut site.bytes_this_pass);
            }
        }
    }

    /// The share of the site's bytes that were fetched again before they died. 1 until known.
    pub fn reuse(&self, site: Option<SiteId>) -> f64 {
        site.and_then(|site| self.sites.get(site.0 as usize)?.fetched.get()).unwrap_or(1.0)
    }

    /// The sites that have been used, hottest first.
    pub fn report(&self) -> Vec<SiteStats> {
        let pass = self.pass_length.get().unwrap_or(f64::INFINITY);
        let stats = |site: &Site| SiteStats {
            name: site.name.clone(),
            accesses: site.accesses,
            bytes_per_pass: site.bytes_per_pass.max(site.bytes_this_pass),
            bytes_moved: site.moved,
            idle: site.idle.get().map(|idle| idle / pass),
            lifetime: site.lifetime.get().map(|lifetime| lifetime / pass),
        };
        let mut report: Vec<_> =
            self.sites.iter().filter(|site| site.accesses > 0).map(stats).collect();
        let idle = |site: &SiteStats| site.idle.unwrap_or(f64::INFINITY);
        report.sort_by(|a, b| idle(a).total_cmp(&idle(b)));
        report
    }

    fn sample(&mut self, site: Option<SiteId>, change: impl FnOnce(&mut Site)) {
        self.update(site.filter(|_| !self.sees_only_part), change);
    }

    fn update(&mut self, site: Option<SiteId>, change: impl FnOnce(&mut Site)) {
        if let Some(site) = site.and_then(|site| self.sites.get_mut(site.0 as usize)) {
            change(site);
        }
    }
}
