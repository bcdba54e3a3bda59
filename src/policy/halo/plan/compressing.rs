//! Whether weights should cross the link compressed.
//!
//! Expanding a weight takes the device's time, so compression pays only where the job waits for the link.
//! Turning it on or off takes about a second, so the choice rests on an average over several passes.

use super::forecast::forecast_with;
use super::moves::Plan;
use crate::Forecast;
use crate::timing::Cost;

/// The factor by which the running totals decay with each pass.
const MEMORY: f64 = 7.0 / 8.0;
/// Compression begins once it would have saved this share of the time, and ends once it would have cost any.
const LEAST_SAVED: f64 = 0.03;

/// A plan's forecast without compression, and with the pass's read-only weights compressed.
#[derive(Clone, Copy, Default)]
pub(crate) struct CompressionForecast {
    pub plain: Forecast,
    pub compressed: Forecast,
    /// The seconds that compression saves, with the host's time taken as zero. The host is timed in the first
    /// passes, when it is slowest, and those times would hide the waits for the link that later passes have.
    saved: f64,
}

impl CompressionForecast {
    /// The speeds are in bytes a second.
    pub(super) fn of(plan: &Plan, costs: &[Cost], link: f64, memory_speed: f64) -> Self {
        let with = |host_factor, expansion_speed| {
            forecast_with(plan, costs, link, host_factor, expansion_speed)
        };
        let (plain, expansion_speed) = (with(1.0, None), Some(memory_speed));
        if plan.record.switch_points.is_empty() {
            return Self { plain, compressed: plain, saved: 0.0 };
        }
        let saved = with(0.0, None).seconds - with(0.0, expansion_speed).seconds;
        Self { plain, compressed: with(1.0, expansion_speed), saved }
    }
}

#[derive(Default)]
pub(crate) struct Compressing {
    /// The user's choice, which takes precedence.
    setting: Option<bool>,
    /// The seconds of the recent passes, and how many of them compression would save.
    seconds: f64,
    saved: f64,
    is_faster: bool,
}

impl Compressing {
    pub fn new(setting: Option<bool>) -> Self {
        Self { setting, ..Self::default() }
    }

    pub fn is_on(&self) -> bool {
        self.setting.unwrap_or(self.is_faster)
    }

    /// Takes the forecasts of a pass that has ended.
    pub fn learn(&mut self, pass: CompressionForecast) {
        self.seconds = self.seconds * MEMORY + pass.plain.seconds;
        self.saved = self.saved * MEMORY + pass.saved;
        let least = if self.is_faster { 0.0 } else { LEAST_SAVED };
        self.is_faster = self.saved > self.seconds * least;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The choice after each pass, where every pass takes a second and `saved` has what compression saves in
    /// each.
    fn choices(setting: Option<bool>, saved: &[f64]) -> Vec<bool> {
        let (mut compressing, plain) =
            (Compressing::new(setting), Forecast::new(1.0, 0.0, 0.0, 0.0));
        let after = |&saved: &f64| {
            compressing.learn(CompressionForecast {
                plain,
                saved,
                ..CompressionForecast::default()
            });
            compressing.is_on()
        };
        saved.iter().map(after).collect()
    }

    #[test]
    fn a_clear_gain_turns_it_on_and_only_a_lasting_loss_turns_it_off() {
        assert_eq!(choices(None, &[0.02; 20]), [false; 20]);
        let saved = [[0.05; 10], [0.01; 10], [-0.03; 10]].concat();
        assert_eq!(choices(None, &saved), [[true; 23].as_slice(), &[false; 7]].concat());
    }

    #[test]
    fn one_pass_that_would_gain_among_many_that_would_lose_changes_nothing() {
        assert_eq!(choices(None, &[-0.03, -0.03, -0.03, 0.1].repeat(5)), [false; 20]);
    }

    #[test]
    fn the_setting_takes_precedence() {
        assert_eq!([choices(Some(true), &[-0.5]), choices(Some(false), &[0.5])], [[true], [false]]);
    }
}
