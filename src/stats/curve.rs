//! Speed and host memory against the budget, as the planner forecasts them.

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// The memory of common cards, in GiB.
const CARDS: [u64; 6] = [12, 16, 24, 32, 48, 80];
/// The part of a card's memory that CUDA's context and the heap's margin take.
const BESIDE_THE_BUDGET: Bytes = Bytes::mib(1600);
const NEARLY_FREE: f64 = 0.97;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Curve {
    /// The latest step or pass that it was made from.
    pub step: u64,
    pub policy: String,
    pub link_bytes_per_second: Bytes,
    pub link_is_measured: bool,
    /// Whether the job's state was bound. If not, the points end where the state would have to move.
    pub is_whole: bool,
    /// Largest budget first.
    pub points: Vec<Point>,
    /// The smallest budget down to which nothing spills, and the speed is at least `nearly_free_speed`.
    pub nearly_free_bytes: Option<Bytes>,
    pub nearly_free_speed: f64,
    /// The least budget without spills. `None` unless `is_whole`.
    pub floor: Option<Floor>,
}

/// The operator that needs the most at once. Under a smaller budget the job must spill.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Floor {
    /// The bytes that the operator needs, plus `fixed_bytes`, which can't move at all.
    pub bytes: Bytes,
    pub fixed_bytes: Bytes,
    pub line: Option<String>,
    /// The largest tensors that it reads or makes, by name.
    pub tensors: Vec<(String, Bytes)>,
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Point {
    pub budget_bytes: Bytes,
    /// The speed, as a share of that with no budget. The cost of spilling is not included.
    pub speed: f64,
    pub host_bytes: Bytes,
    /// Whether no plan fits, so that the job may spill.
    pub spills: bool,
    /// The memory in GiB of the card that has this budget.
    pub card: Option<u64>,
}

impl Point {
    fn is_nearly_free(&self) -> bool {
        self.speed >= NEARLY_FREE && !self.spills
    }
}

impl Curve {
    pub fn new(step: u64, policy: &str, link: (f64, bool), is_whole: bool) -> Self {
        Self {
            step,
            policy: policy.into(),
            link_bytes_per_second: Bytes(link.0 as u64),
            link_is_measured: link.1,
            is_whole,
            points: Vec::new(),
            nearly_free_bytes: None,
            nearly_free_speed: NEARLY_FREE,
            floor: None,
        }
    }

    /// Adds the points for a job that would need `need` unaided, and has a budget of `now`.
    pub fn draw(&mut self, need: Bytes, now: Bytes, at: impl Fn(Bytes) -> Point) {
        let cards = CARDS.map(|gib| (Bytes::gib(gib) - BESIDE_THE_BUDGET, Some(gib)));
        let ample = cards.iter().find(|card| card.0 >= need).map_or(need, |card| card.0);
        let mut budgets: Vec<_> = (1..=11).map(|tenths| (need * tenths / 10, None)).collect();
        budgets.extend(cards.into_iter().filter(|card| card.0 <= ample));
        budgets.extend((now < need).then_some((now, None)));
        budgets.sort_by(|one, other| other.cmp(one));
        budgets.dedup_by_key(|budget| budget.0);
        for (budget_bytes, card) in budgets {
            let point = match self.points.last() {
                Some(above) if above.spills && card.is_none() => continue,
                Some(above) if above.spills => Point { spills: true, ..Point::default() },
                _ => at(budget_bytes),
            };
            self.points.push(Point { budget_bytes, card, ..point });
        }
        self.refine(Point::is_nearly_free, &at);
        if self.is_whole {
            self.refine(|point| !point.spills, &at);
        } else {
            self.points.retain(|point| !point.spills);
        }
        let free = self.points.iter().take_while(|point| point.is_nearly_free());
        self.nearly_free_bytes = free.last().map(|point| point.budget_bytes);
    }

    /// Bisects for the smallest budget at which `is_good` still holds, and adds a point there.
    fn refine(&mut self, is_good: impl Fn(&Point) -> bool, at: impl Fn(Bytes) -> Point) {
        let knee = self.points.iter().take_while(|point| is_good(point)).count();
        let Some(mut high) = knee.checked_sub(1).map(|last| self.points[last].budget_bytes) else {
            return;
        };
        let mut low = self.points.get(knee).map_or(Bytes::ZERO, |point| point.budget_bytes);
        let mut best = None;
        for _ in 0..3 {
            let middle = (low + high) / 2;
            match Some(at(middle)).filter(&is_good) {
                Some(point) => (high, best) = (middle, Some(point)),
                None => low = middle,
            }
        }
        self.points.splice(knee..knee, best);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A job of 50 GiB that runs at nearly full speed down to a budget of 42 GiB, and spills below 13 GiB.
    fn curve(is_whole: bool) -> Curve {
        let mut curve = Curve::new(5, "halo", (1e9, true), is_whole);
        curve.draw(Bytes::gib(50), Bytes::gib(26), |budget_bytes| Point {
            budget_bytes,
            speed: if budget_bytes >= Bytes::gib(42) { 1.0 } else { 0.8 },
            spills: budget_bytes < Bytes::gib(13),
            ..Point::default()
        });
        curve
    }

    #[test]
    fn it_marks_the_cards_and_finds_both_knees() {
        let Curve { points, nearly_free_bytes, .. } = curve(true);
        assert!(points.is_sorted_by(|one, other| one.budget_bytes > other.budget_bytes));
        let cards: Vec<_> = points.iter().filter_map(|it| Some((it.card?, it.spills))).collect();
        assert_eq!(cards, CARDS.map(|gib| (gib, gib == 12)).into_iter().rev().collect::<Vec<_>>());
        assert!(points.iter().any(|point| point.budget_bytes == Bytes::gib(26)));
        assert!((Bytes::gib(42)..Bytes::gib(43)).contains(&nearly_free_bytes.unwrap()));
        let least = points.iter().rfind(|point| !point.spills).unwrap().budget_bytes;
        assert!((Bytes::gib(13)..Bytes::gib(14)).contains(&least));
    }

    #[test]
    fn it_claims_no_spill_where_state_could_move_instead() {
        assert!(curve(false).points.iter().all(|point| !point.spills));
    }
}
