//! Whether weights should cross the link compressed.
//!
//! Expanding a weight takes the device's time, so that pays only where the job waits for the link. Changing
//! over takes about a second, so the choice follows several passes and not each one.

use crate::Forecast;

/// The weight of the passes so far beside the latest.
const MEMORY: f64 = 7.0 / 8.0;
/// Compression begins once it would have saved this share of the time, and ends once it would have cost any.
const LEAST_SAVED: f64 = 0.02;

/// A plan's forecast as it is, and with the weights that no pass writes compressed.
#[derive(Clone, Copy)]
pub(crate) struct Forecasts {
    pub plain: Forecast,
    pub compressed: Forecast,
}

#[derive(Default)]
pub(crate) struct Compressing {
    /// The user's choice, which takes precedence.
    setting: Option<bool>,
    /// The seconds of the recent passes with each choice.
    plain: f64,
    compressed: f64,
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
    pub fn learn(&mut self, pass: Forecasts) {
        self.plain = self.plain * MEMORY + pass.plain.seconds;
        self.compressed = self.compressed * MEMORY + pass.compressed.seconds;
        let least = if self.is_faster { 0.0 } else { LEAST_SAVED };
        self.is_faster = self.compressed < self.plain * (1.0 - least);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The choice after each pass, where a pass takes a second and compression adds that much.
    fn choices(setting: Option<bool>, added: &[f64]) -> Vec<bool> {
        let mut compressing = Compressing::new(setting);
        let after = |&added: &f64| {
            let [plain, compressed] = [0.0, added].map(|it| Forecast::new(1.0, 0.0, it, 0.0));
            compressing.learn(Forecasts { plain, compressed });
            compressing.is_on()
        };
        added.iter().map(after).collect()
    }

    #[test]
    fn a_clear_gain_turns_it_on_and_only_a_lasting_loss_turns_it_off() {
        assert_eq!(choices(None, &[-0.01; 20]), [false; 20]);
        let added = [[-0.05; 10], [-0.01; 10], [0.03; 10]].concat();
        assert_eq!(choices(None, &added), [[true; 23].as_slice(), &[false; 7]].concat());
    }

    #[test]
    fn one_pass_that_would_gain_among_many_that_would_lose_changes_nothing() {
        assert_eq!(choices(None, &[0.03, 0.03, 0.03, -0.1].repeat(5)), [false; 20]);
    }

    #[test]
    fn the_setting_takes_precedence() {
        assert_eq!([choices(Some(true), &[0.5]), choices(Some(false), &[-0.5])], [[true], [false]]);
    }
}
