//! From the settings to the budgets and the page size.

use crate::backend::Backend;
use crate::{Bytes, Config, Error, Result, Size};

/// Smaller pages waste less at the edges of holes.
const HBM_PAGES_PER_BUDGET: u64 = 2048;
/// Fewer, larger pages, since a GPU's driver takes tens of microseconds to remap a page of any size.
const DEVICE_PAGES_PER_BUDGET: u64 = 1024;
const LARGEST_DEFAULT_PAGE: Bytes = Bytes::mib(32);

pub(super) struct Sizes {
    /// The budget that was configured.
    pub largest_budget: Bytes,
    /// The configured budget, or the job's share of the card if that is less.
    pub budget: Bytes,
    pub page: Bytes,
    pub host_budget: Option<Bytes>,
}

impl Sizes {
    pub fn choose(config: &Config, backend: &dyn Backend) -> Result<Self> {
        let spec = backend.spec();
        let (tier, pages) = match spec.fast_name {
            "hbm" => (config.hbm, HBM_PAGES_PER_BUDGET),
            _ => (config.device, DEVICE_PAGES_PER_BUDGET),
        };
        let largest_budget = match tier.budget {
            Some(size) => check_budget(size, spec.fast_total, spec.granularity, &spec.name)?,
            // With nothing free now, there may be later: the heap takes only what it finds.
            None => Some(backend.fast_room()?)
                .filter(|&room| room >= spec.granularity)
                .unwrap_or(spec.fast_total),
        };
        let budget = largest_budget.min(config.share_of_card.of(spec.fast_total));
        let fitting = Bytes(1 << (budget / pages).0.max(1).ilog2());
        let page =
            tier.page_size.unwrap_or(fitting.min(LARGEST_DEFAULT_PAGE).max(spec.granularity));
        if !(spec.granularity..=largest_budget).contains(&page) {
            return Err(Error::Config(format!(
                "tiers.{}.page_size is {page}, but must lie between {} and the budget of {largest_budget}",
                spec.fast_name, spec.granularity
            )));
        }
        Ok(Self {
            largest_budget,
            budget,
            page,
            host_budget: config.host_budget.map(|size| size.of(spec.slow_total)),
        })
    }
}

/// The budget in bytes, if `hardware`, which has `total`, can give it.
pub(crate) fn check_budget(
    size: Size,
    total: Bytes,
    least: Bytes,
    hardware: &str,
) -> Result<Bytes> {
    let budget = size.of(total);
    let problem = if budget > total {
        format!(
            "is more than the {total} of {hardware}; lower it, or leave it out to use what is free"
        )
    } else if budget < least {
        format!("is less than one page of {least}; is a unit missing, as in 24GiB or 80%?")
    } else {
        return Ok(budget);
    };
    Err(Error::Config(format!("the budget of {budget} {problem}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Sim, SimSpec};

    #[test]
    fn a_devices_default_page_follows_the_budget_between_two_bounds() {
        let ample = Bytes::gib(128);
        let sim = Sim::new(SimSpec { fast: ample, slow: ample, link: ample });
        let page = |budget: Bytes| {
            Sizes::choose(&Config::default().with_budget(budget.into()), &sim).unwrap().page
        };
        assert_eq!(page(Bytes::mib(1)), sim.spec().granularity);
        assert_eq!(
            [7, 16, 31, 128].map(|gib| page(Bytes::gib(gib))),
            [4, 16, 16, 32].map(Bytes::mib)
        );
    }
}
