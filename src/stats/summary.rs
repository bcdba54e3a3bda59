//! The few lines that a job prints at exit.

use std::fmt::{Display, Formatter, Result};

use super::{Recent, SiteStats, Stats, TierStats, printable};
use crate::Bytes;

const SITES_SHOWN: usize = 3;

impl Display for Stats {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let (count, rounds) = match &self.recent {
            Some(recent) if self.steps == 0 => (recent.last, "passes"),
            _ => (self.steps, "steps"),
        };
        writeln!(f, "halomem: {count} {rounds} under policy {} on {}", self.policy, self.hardware)?;
        tier(f, &self.fast)?;
        self.others.iter().try_for_each(|other| tier(f, other))?;
        tier(f, &self.slow)?;
        self.numa.iter().try_for_each(|numa| numa.fmt(f))?;
        if self.bytes_moved + Bytes(self.slow.used.high_water) == Bytes::ZERO {
            writeln!(f, "  moved    nothing")?;
        } else {
            let Self {
                bytes_written_back: out, bytes_fetched: back, bytes_on_demand: late, ..
            } = self;
            writeln!(f, "  moved    {out} out and {back} back, {late} of it on demand")?;
            if self.bytes_compressed > Bytes::ZERO {
                writeln!(
                    f,
                    "           {} of weights came back compressed",
                    self.bytes_compressed
                )?;
            }
            writeln!(f, "  stalls   {}, {:.3} s in all", self.stalls.count, self.stalls.seconds)?;
        }
        if self.bytes_tiled > Bytes::ZERO {
            writeln!(f, "  tiled    {} that never had to exist whole", self.bytes_tiled)?;
        }
        if self.bytes_recomputed > Bytes::ZERO {
            writeln!(f, "  rebuilt  {} by computing them again", self.bytes_recomputed)?;
        }
        if let Some(step) = self.forecast.filter(|step| step.rebuilding + step.copying > 0.0) {
            let [all, rebuilding, copying, queueing] =
                [step.seconds, step.rebuilding, step.copying, step.queueing].map(|it| it * 1e3);
            let mut parts = format!("{rebuilding:.0} to rebuild and {copying:.0} to copy");
            if queueing >= 1.0 {
                parts += &format!("; the GPU waits {queueing:.0} for the host");
            }
            writeln!(f, "  a step   is predicted to take {all:.0} ms, with {parts}")?;
        }
        match self.recent.as_ref().and_then(Recent::warning) {
            Some(warning) => writeln!(f, "  spilled  {} in all; {warning}", self.bytes_spilled)?,
            None if self.bytes_spilled > Bytes::ZERO => {
                let when = self.recent.as_ref().and_then(|it| it.when_in_host.as_deref());
                let when = when.unwrap_or("which is slow");
                writeln!(f, "  spilled  {} used in host memory, {when}", self.bytes_spilled)?;
            }
            None => {}
        }
        // A site too small to matter would otherwise head both lists.
        let least = self.sites.iter().map(|site| site.bytes_per_pass).sum::<Bytes>() / 200;
        let ranked: Vec<_> =
            self.sites.iter().filter(|site| site.bytes_per_pass >= least).collect();
        let (hot, cold) = ranked.split_at(ranked.len().div_ceil(2));
        sites(f, "hottest", hot.iter().copied())?;
        sites(f, "coldest", cold.iter().rev().copied())
    }
}

fn tier(f: &mut Formatter<'_>, tier: &TierStats) -> Result {
    let (used, reserved) = (Bytes(tier.used.high_water), Bytes(tier.reserved.high_water));
    write!(f, "  {:<8} peak {used} in use, {reserved} reserved, of {}", tier.name, tier.budget)?;
    if reserved > tier.budget {
        write!(f, " (the budget was lowered)")?;
    } else if tier.capacity < tier.budget {
        write!(f, " ({} could be had)", tier.capacity)?;
    }
    writeln!(f)
}

fn sites<'a>(
    f: &mut Formatter<'_>,
    title: &str,
    sites: impl Iterator<Item = &'a SiteStats>,
) -> Result {
    for (index, site) in sites.take(SITES_SHOWN).enumerate() {
        let title = if index == 0 { title } else { "" };
        let idle = match site.idle {
            Some(idle @ ..=1.0) => format!("idle for {:.0}% of a pass", idle * 100.0),
            Some(_) => "idle for more than a pass".into(),
            None => "never used again".into(),
        };
        writeln!(f, "  {title:<8} {}: {}, {idle}", printable(&site.name), site.bytes_per_pass)?;
    }
    Ok(())
}
