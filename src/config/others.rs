//! `[tiers.unified]` and `[tiers.peers]`.

use super::{Params, Size};
use crate::Result;

#[derive(Clone, Debug, Default)]
pub(crate) struct Others {
    /// The budget, and where it was given.
    pub unified: Option<(Size, String)>,
    pub peers: Option<Peers>,
}

#[derive(Clone, Debug)]
pub(crate) struct Peers {
    /// The ordinals of the GPUs, or `None` for all that are visible.
    pub devices: Option<Vec<u32>>,
    pub budget: Option<Size>,
    pub origin: String,
}

impl Others {
    pub(super) fn read(tiers: &mut Params) -> Result<Self> {
        let (mut unified, mut peers) = (tiers.table("unified")?, tiers.table("peers")?);
        let others = Self {
            unified: unified.size("budget")?.map(|budget| (budget, unified.locate("budget"))),
            peers: Peers::read(&mut peers)?,
        };
        unified.finish().and(peers.finish()).map(|()| others)
    }
}

impl Peers {
    fn read(table: &mut Params) -> Result<Option<Self>> {
        let (text, budget) = (table.text("devices")?, table.size("budget")?);
        let wrong = |_| table.invalid("devices", "expected \"all\", or CUDA ordinals like \"1,2\"");
        let devices = match text.as_deref() {
            None if budget.is_none() => return Ok(None),
            None | Some("all") => None,
            Some(list) => Some(
                list.split(',')
                    .map(|ordinal| ordinal.trim().parse().map_err(wrong))
                    .collect::<Result<_>>()?,
            ),
        };
        Ok(Some(Self { devices, budget, origin: table.locate("devices") }))
    }
}
