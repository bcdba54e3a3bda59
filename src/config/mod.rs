//! Settings: from a TOML file, the environment and the caller.

pub(crate) mod numa;
pub(crate) mod others;
mod params;
mod pool;
mod rules;
mod size;

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

pub use params::Params;
pub(crate) use params::unknown;
pub(crate) use pool::PoolSettings;
use rules::Rule;
pub use size::Size;

use crate::{Bytes, Error, Result, text};

const LARGEST_FILE: Bytes = Bytes::mib(1);

/// Which memory is tiered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackendKind {
    /// CUDA if there is a GPU, else the CPU.
    #[default]
    Auto,
    /// A GPU's memory over pinned host memory.
    Cuda,
    /// The CPU's memory: its NUMA nodes if they can be tiered, or else two arenas.
    Cpu,
}

impl FromStr for BackendKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "cuda" => Ok(Self::Cuda),
            "cpu" => Ok(Self::Cpu),
            _ => Err(Error::Config(unknown("backend", name, &["auto", "cuda", "cpu"]))),
        }
    }
}

/// The settings of one fast tier.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FastTier {
    pub budget: Option<Size>,
    pub page_size: Option<Bytes>,
}

/// Everything that a [`Runtime`](crate::Runtime) is opened with. `docs/configuration.md` lists the keys.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) backend: BackendKind,
    pub(crate) device: FastTier,
    pub(crate) hbm: FastTier,
    /// A second limit on the fast tier, beside the budget: the memory fraction that a script sets in
    /// PyTorch.
    pub(crate) share_of_card: Size,
    pub(crate) host_budget: Option<Size>,
    pub(crate) numa: numa::Numa,
    pub(crate) min_object: Bytes,
    pub(crate) summary: bool,
    pub(crate) verify: bool,
    /// The C++ extensions that, according to the user, keep no tensor's address after a call.
    pub(crate) borrowers: Vec<String>,
    pub(crate) others: others::Others,
    pub(crate) rules: Vec<Rule>,
    pub(crate) pool: PoolSettings,
    pub(crate) policy: String,
    /// Where the policy was named, for the error if there is no such policy.
    pub(crate) policy_origin: Option<String>,
    /// The `[policy]` table. Only a registry knows which keys are valid in it.
    pub(crate) policy_params: Params,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            backend: BackendKind::Auto,
            device: FastTier::default(),
            hbm: FastTier::default(),
            share_of_card: Size::Exact(Bytes(u64::MAX)),
            host_budget: None,
            numa: numa::Numa::default(),
            min_object: Bytes::kib(64),
            summary: true,
            verify: false,
            borrowers: Vec::new(),
            others: others::Others::default(),
            rules: Vec::new(),
            pool: PoolSettings::default(),
            policy: "halo".into(),
            policy_origin: None,
            policy_params: Params::default(),
        }
    }
}

impl Config {
    /// Reads a TOML file of at most 1 MiB.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().display().to_string();
        let refuse = |why: String| Error::Config(format!("{name}: {why}"));
        let mut bytes = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(LARGEST_FILE.0 + 1).read_to_end(&mut bytes))
            .map_err(|error| refuse(format!("can't read the configuration: {error}")))?;
        if bytes.len() > LARGEST_FILE.usize() {
            return Err(refuse(format!("a configuration is at most {LARGEST_FILE}")));
        }
        match text::decode(&bytes) {
            (text, false) => Self::parse(&text, &name),
            _ => Err(refuse("this is not text; save it as UTF-8".into())),
        }
    }

    /// Reads TOML text. Errors call it `name`.
    pub fn parse(text: &str, name: &str) -> Result<Self> {
        let mut config = Self::default();
        let mut top = Params::parse(text, name)?;
        let mut runtime = top.table("runtime")?;
        let mut tiers = top.table("tiers")?;
        config.policy_params = top.table("policy")?;
        let rules = top.tables("rules")?;
        let numa = top.table("numa")?;
        config.pool = PoolSettings::read(&mut top)?;
        top.finish()?;
        config.rules = rules.into_iter().map(Rule::read).collect::<Result<_>>()?;

        if let Some(name) = runtime.text("backend")? {
            config.backend = name.parse().map_err(|error| runtime.invalid("backend", error))?;
        }
        config.min_object = exact(&mut runtime, "min_object")?.unwrap_or(config.min_object);
        config.summary = runtime.flag("summary")?.unwrap_or(config.summary);
        config.verify = runtime.flag("verify")?.unwrap_or(config.verify);
        config.borrowers = runtime.texts("borrowers")?.unwrap_or_default();
        runtime.finish()?;

        config.device = fast_tier(tiers.table("device")?)?;
        let mut hbm = tiers.table("hbm")?;
        let mut host = tiers.table("host")?;
        config.numa = numa::Numa::read(numa, &mut hbm, &mut host)?;
        config.hbm = fast_tier(hbm)?;
        config.host_budget = host.size("budget")?;
        host.finish()?;
        config.others = others::Others::read(&mut tiers)?;
        tiers.finish()?;

        if let Some(name) = config.policy_params.text("name")? {
            config.policy = name;
            config.policy_origin = Some(config.policy_params.locate("name"));
        }
        Ok(config)
    }

    /// Applies `HALOMEM_BUDGET`, `HALOMEM_HOST_BUDGET`, `HALOMEM_POLICY` and `HALOMEM_BACKEND`.
    pub fn with_env(mut self) -> Result<Self> {
        if let Some(budget) = env("HALOMEM_BUDGET")? {
            self = self.with_budget(budget);
        }
        self.host_budget = env("HALOMEM_HOST_BUDGET")?.or(self.host_budget);
        self.backend = env("HALOMEM_BACKEND")?.unwrap_or(self.backend);
        if let Some(name) = env("HALOMEM_POLICY")? {
            self.policy = name;
            self.policy_origin = Some("HALOMEM_POLICY".into());
        }
        Ok(self)
    }

    /// Sets the fast tier's budget. A percentage is of the card's, or the machine's, memory.
    pub fn with_budget(mut self, budget: Size) -> Self {
        self.device.budget = Some(budget);
        self.hbm.budget = Some(budget);
        self
    }

    /// Sets the most that the host tier may take.
    pub fn with_host_budget(mut self, budget: Size) -> Self {
        self.host_budget = Some(budget);
        self
    }

    /// Selects a policy by its name in the registry.
    pub fn with_policy(mut self, name: &str) -> Self {
        self.policy = name.into();
        self.policy_origin = None;
        self
    }

    /// Selects the backend.
    pub fn with_backend(mut self, backend: BackendKind) -> Self {
        self.backend = backend;
        self
    }
}

fn fast_tier(mut table: Params) -> Result<FastTier> {
    let tier =
        FastTier { budget: table.size("budget")?, page_size: exact(&mut table, "page_size")? };
    if tier.page_size.is_some_and(|page| !page.0.is_power_of_two()) {
        return Err(table.invalid("page_size", "expected a power of two, like \"8MiB\""));
    }
    table.finish()?;
    Ok(tier)
}

fn exact(table: &mut Params, key: &str) -> Result<Option<Bytes>> {
    match table.size(key)? {
        Some(Size::Percent(_)) => Err(table.invalid(key, "expected a size, not a percentage")),
        size => Ok(size.map(|size| size.of(Bytes::ZERO))),
    }
}

fn env<T: FromStr<Err: std::fmt::Display>>(name: &str) -> Result<Option<T>> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty());
    let parsed = value.map(|value| value.to_string_lossy().parse()).transpose();
    parsed.map_err(|error| Error::Config(format!("{name}: {error}")))
}
