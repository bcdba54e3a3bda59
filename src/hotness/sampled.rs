//! An object's hotness by a sampler's readings.

/// About how many of the latest readings count: the short span detects a change, and the long one gives the
/// score.
const SHORT_MEMORY: u32 = 16;
const LONG_MEMORY: u32 = 128;
/// A mean is trusted only after this many readings. Fewer could all agree by chance.
const LEAST_READINGS: u32 = 12;
/// The margin of doubt, in standard errors. It is wide, since many objects are compared many times.
const DOUBT: f64 = 3.5;

/// A decaying mean of a sampler's readings, with a confidence interval. A referenced bit is very noisy, so
/// the means of objects that are used alike differ widely. Compare one object's
/// [`at_least`](Self::at_least) with the other's [`at_most`](Self::at_most), so that noise does not swap
/// them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    /// The long-term mean, which resolves small differences once it has enough readings.
    steady: Mean,
    /// The short-term mean. If it disagrees with `steady`, the use has changed and the score starts over.
    recent: Mean,
}

#[derive(Clone, Copy, Debug, Default)]
struct Mean {
    value: f64,
    variance: f64,
    /// The effective sample size: how many readings an unweighted mean would need to be as precise.
    worth: u32,
}

impl Mean {
    fn add(&mut self, reading: f64, memory: u32) {
        self.worth = (self.worth + 1).min(2 * memory - 1);
        let (weight, surprise) = (1.0 / f64::from(self.worth.min(memory)), reading - self.value);
        self.value += weight * surprise;
        self.variance = (1.0 - weight) * (self.variance + weight * surprise * surprise);
    }

    fn doubt(&self) -> f64 {
        match self.worth {
            ..LEAST_READINGS => f64::INFINITY,
            worth => {
                // Add a little variance, since readings that all agree so far may do so by chance.
                let worth = f64::from(worth);
                DOUBT * ((self.variance + 0.25 / worth) / worth).sqrt()
            }
        }
    }
}

impl Score {
    pub(crate) fn add(&mut self, reading: f64) {
        self.recent.add(reading, SHORT_MEMORY);
        self.steady.add(reading, LONG_MEMORY);
        let chance = Mean { worth: self.recent.worth, ..self.steady }.doubt();
        if (self.recent.value - self.steady.value).abs() > chance {
            *self = Self::default();
        }
    }

    /// Recent use for the object's size, on a scale that depends on the sampler. 0 until sampled.
    pub fn mean(&self) -> f64 {
        self.steady.value
    }

    /// What its true use is very likely to exceed.
    pub fn at_least(&self) -> f64 {
        (self.steady.value - self.steady.doubt()).max(0.0)
    }

    /// What its true use is very likely to stay under. Infinite until it has been sampled enough.
    pub fn at_most(&self) -> f64 {
        self.steady.value + self.steady.doubt()
    }
}
