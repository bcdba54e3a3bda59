//! Rules that keep some of a model's tensors in one tier.

use serde::Serialize;

use super::{Params, unknown};
use crate::{Kind, Result};

/// One `[[rules]]` table. Matching it is the job of the adapter, which knows the modules.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Rule {
    /// A shell pattern for the name of a module or a parameter.
    module: String,
    kind: Option<Kind>,
    keep_fast: bool,
    /// Its file and line.
    origin: String,
}

impl Rule {
    pub(super) fn read(mut table: Params) -> Result<Self> {
        let (module, kind, tier) =
            (table.text("module")?, table.text("kind")?, table.text("tier")?);
        let kind = kind
            .map(|kind| Kind::named(&kind).map_err(|problem| table.invalid("kind", problem)))
            .transpose()?;
        let keep_fast = match tier.as_deref() {
            Some("fast" | "device" | "hbm") => Some(true),
            Some("host") => Some(false),
            Some(tier) => {
                return Err(table
                    .invalid("tier", unknown("tier", tier, &["fast", "device", "hbm", "host"])));
            }
            None => None,
        };
        let (origin, missing) =
            (table.origin(), table.invalid("tier", "a rule needs tier = \"fast\" or \"host\""));
        table.finish()?;
        Ok(Self {
            module: module.unwrap_or_else(|| "*".into()),
            kind,
            keep_fast: keep_fast.ok_or(missing)?,
            origin,
        })
    }
}

impl Kind {
    pub(crate) fn named(name: &str) -> Result<Self, String> {
        let names = ["activation", "parameter", "gradient", "state"];
        let kinds = [Self::Activation, Self::Parameter, Self::Gradient, Self::State];
        let index = names.iter().position(|&known| known == name);
        index.map(|index| kinds[index]).ok_or_else(|| super::unknown("kind", name, &names))
    }
}
