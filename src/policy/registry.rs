//! Policies by name.

use std::collections::BTreeMap;

use super::baselines::{Interleave, Lru, PreferFast, SlowOnly};
use super::halo::Halo;
use super::halo::plan::Ranking;
use super::{Params, Policy};
use crate::config::unknown;
use crate::{Config, Error, Result};

type Factory = Box<dyn Fn(&mut Params) -> Result<Box<dyn Policy>> + Send + Sync>;

/// The policies that a configuration can name. The default registry has the built-in ones.
pub struct Registry {
    factories: BTreeMap<String, Factory>,
}

impl Default for Registry {
    fn default() -> Self {
        let mut registry = Self { factories: BTreeMap::new() };
        registry.add("halo", |params| Halo::new(params, Ranking::Halo));
        registry.add("hotness-only", |params| Halo::new(params, Ranking::HotnessOnly));
        registry.add("lifetime-only", |params| Halo::new(params, Ranking::LifetimeOnly));
        registry.add("prefer-fast", |_| Ok(PreferFast));
        registry.add("slow-only", |_| Ok(SlowOnly));
        registry.add("interleave", Interleave::new);
        registry.add("lru", |_| Ok(Lru));
        registry
    }
}

impl Registry {
    /// Adds or replaces a policy. `factory` reads its parameters from the table `[policy.NAME]`.
    pub fn add<P: Policy + 'static>(
        &mut self,
        name: &str,
        factory: impl Fn(&mut Params) -> Result<P> + Send + Sync + 'static,
    ) {
        self.factories.insert(name.into(), Box::new(move |params| Ok(Box::new(factory(params)?))));
    }

    /// The names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.factories.keys().map(String::as_str)
    }

    /// Builds the selected policy. The other policies' tables are checked too, since a flag can
    /// select them later.
    pub(crate) fn build(&self, config: &Config) -> Result<Box<dyn Policy>> {
        let mut tables = config.policy_params.clone();
        let mut selected = None;
        for (name, factory) in &self.factories {
            let mut params = tables.table(name)?;
            if *name == config.policy || !params.is_empty() {
                let policy = factory(&mut params)?;
                params.finish()?;
                selected = selected.or((*name == config.policy).then_some(policy));
            }
        }
        tables.finish()?;
        selected.ok_or_else(|| {
            let problem = unknown("policy", &config.policy, &self.names().collect::<Vec<_>>());
            Error::Config(match &config.policy_origin {
                Some(origin) => format!("{origin}: {problem}"),
                None => problem,
            })
        })
    }
}
