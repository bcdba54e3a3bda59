//! The link in a forecast: a queue of copies in each direction, which slow each other down.

/// Each direction's speed while the other is busy too, as a share of its best. Machines range from
/// 0.55 to 0.8 inbound, and from 0.6 to nearly 1 outbound.
const SHARED: f64 = 0.67;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Out,
    In,
}

/// The end of a copy: the seconds of work that its direction had been given by then.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct CopyEnd(f64);

#[derive(Default)]
pub(crate) struct Link {
    /// For each direction, all the work ever queued and the work left, in seconds at its best speed.
    queued: [f64; 2],
    left: [f64; 2],
}

impl Link {
    pub fn queue(&mut self, direction: Direction, seconds: f64) -> CopyEnd {
        self.queued[direction as usize] += seconds;
        self.left[direction as usize] += seconds;
        CopyEnd(self.queued[direction as usize])
    }

    /// The seconds of work queued so far.
    pub fn total(&self) -> f64 {
        self.queued.iter().sum()
    }

    pub fn run_for(&mut self, seconds: f64) {
        let together = (self.left[0].min(self.left[1]) / SHARED).min(seconds);
        let done = together * SHARED + (seconds - together);
        self.left = self.left.map(|left| (left - done).max(0.0));
    }

    /// The seconds until a copy has ended.
    pub fn until(&self, direction: Direction, CopyEnd(end): CopyEnd) -> f64 {
        let ours = direction as usize;
        let work = (self.left[ours] - (self.queued[ours] - end)).max(0.0);
        let shared = work.min(self.left[1 - ours]);
        shared / SHARED + (work - shared)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_copy_the_other_way_slows_one_that_is_queued() {
        let mut link = Link::default();
        let [first, second] = [1.0, 3.0].map(|seconds| link.queue(Direction::In, seconds));
        link.run_for(2.0);
        assert_eq!([first, second].map(|copy| link.until(Direction::In, copy)), [0.0, 2.0]);
        let out = link.queue(Direction::Out, SHARED);
        assert!((link.until(Direction::Out, out) - 1.0).abs() < 1e-9);
        assert!((link.until(Direction::In, second) - (3.0 - SHARED)).abs() < 1e-9);
        link.run_for(2.0);
        assert!((link.until(Direction::In, second) - (1.0 - SHARED)).abs() < 1e-9);
    }
}
