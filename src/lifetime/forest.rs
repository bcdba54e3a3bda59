//! A random forest over yes-or-no questions.
//!
//! A stack's features are the set of its frames, out of thousands. Decision-tree libraries take dense
//! matrices, which would be a thousand times larger and slower than these sparse rows.

use serde::{Deserialize, Serialize};

use super::features::Measures;

const TREES: u64 = 64;
const DEEPEST: usize = 32;
/// A split considers a random one in this many of the questions, or all of them if none of those helps.
const QUESTION_SHARE: u64 = 3;

/// Whether the stack holds a frame, or a figure is above a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Question {
    Frame(u32),
    Step(u8),
    Time(u8),
    Frequency(u8),
    Size(u8),
}

impl Question {
    /// `frames` is sorted.
    fn holds(self, frames: &[u32], figures: Measures) -> bool {
        match self {
            Self::Frame(frame) => frames.binary_search(&frame).is_ok(),
            Self::Step(limit) => figures.step > limit,
            Self::Time(limit) => figures.time > limit,
            Self::Frequency(limit) => figures.frequency > limit,
            Self::Size(limit) => figures.size > limit,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum TreeNode {
    /// A leaf, with the share of its objects that are permanent.
    Leaf(f32),
    /// For no, go on to the next node. For yes, go to the one with this index.
    Split(Question, usize),
}

pub(super) type Tree = Vec<TreeNode>;

/// Whether every walk through the tree ends at a leaf.
pub(super) fn is_sound(tree: &Tree) -> bool {
    let is_sound = |(index, node): (usize, &TreeNode)| match *node {
        TreeNode::Leaf(share) => (0.0..=1.0).contains(&share),
        TreeNode::Split(_, yes) => (index + 1..tree.len()).contains(&yes),
    };
    !tree.is_empty() && tree.iter().enumerate().all(is_sound)
}

pub(super) fn vote(trees: &[Tree], frames: &[u32], figures: Measures) -> bool {
    let share = |tree: &Tree| {
        let mut index = 0;
        loop {
            index = match tree[index] {
                TreeNode::Leaf(share) => return share,
                TreeNode::Split(question, yes) if question.holds(frames, figures) => yes,
                TreeNode::Split(..) => index + 1,
            }
        }
    };
    2.0 * trees.iter().map(share).sum::<f32>() > trees.len() as f32
}

/// A training row: all the objects that have the same features.
#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    pub frames: &'a [u32],
    pub figures: Measures,
    /// How many are temporary, and how many permanent.
    pub counts: [f64; 2],
}

/// The trees, and by how much each of their splits lowered the impurity. The result is repeatable.
pub(super) fn fit(rows: &[Row<'_>], frames: usize) -> (Vec<Tree>, Vec<(Question, f64)>) {
    let mut grower = Grower { random: 0, frames, tree: Vec::new(), gains: Vec::new() };
    let tree = |_| {
        // Exponentially distributed weights replace bootstrap sampling. Unlike that, they drop no row,
        // which matters because many stacks allocate just one permanent object.
        let mut weighed = rows.to_vec();
        for row in &mut weighed {
            let weight = -(((grower.random() >> 11) + 1) as f64 / (1u64 << 53) as f64).ln();
            row.counts = row.counts.map(|count| count.sqrt() * weight);
        }
        grower.grow(weighed, 0);
        std::mem::take(&mut grower.tree)
    };
    ((0..TREES).map(tree).collect(), grower.gains)
}

struct Grower {
    random: u64,
    frames: usize,
    tree: Tree,
    gains: Vec<(Question, f64)>,
}

impl Grower {
    fn random(&mut self) -> u64 {
        self.random += 1;
        xxhash_rust::xxh3::xxh3_64(&self.random.to_le_bytes())
    }

    fn draw(&mut self) -> bool {
        self.random().is_multiple_of(QUESTION_SHARE)
    }

    fn grow(&mut self, rows: Vec<Row<'_>>, depth: usize) {
        let total = rows.iter().fold([0.0; 2], |sum, row| plus(sum, row.counts));
        let may_split = depth < DEEPEST && total.iter().all(|&count| count > 0.0);
        let Some((question, gain)) = may_split.then(|| self.best(&rows, total)).flatten() else {
            let share = total[1] / (total[0] + total[1]).max(f64::MIN_POSITIVE);
            return self.tree.push(TreeNode::Leaf(share as f32));
        };
        self.gains.push((question, gain));
        let (yes, no) = rows.into_iter().partition(|row| question.holds(row.frames, row.figures));
        let index = self.tree.len();
        self.tree.push(TreeNode::Leaf(0.0));
        self.grow(no, depth + 1);
        self.tree[index] = TreeNode::Split(question, self.tree.len());
        self.grow(yes, depth + 1);
    }

    fn best(&mut self, rows: &[Row<'_>], total: [f64; 2]) -> Option<(Question, f64)> {
        let mut by_frame = vec![[0.0; 2]; self.frames];
        let mut by_figure = [[[0.0; 2]; 65]; 4];
        for row in rows {
            for &frame in row.frames {
                by_frame[frame as usize] = plus(by_frame[frame as usize], row.counts);
            }
            let Measures { step, time, frequency, size } = row.figures;
            for (counts, value) in by_figure.iter_mut().zip([step, time, frequency, size]) {
                counts[usize::from(value)] = plus(counts[usize::from(value)], row.counts);
            }
        }
        // For each question, whether it is drawn, and the weight on one side of it.
        let mut sides = Vec::new();
        for (frame, counts) in (0..).zip(by_frame).filter(|(_, counts)| *counts != [0.0; 2]) {
            sides.push((self.draw(), Question::Frame(frame), counts));
        }
        let kinds = [Question::Step, Question::Time, Question::Frequency, Question::Size];
        for (kind, by_value) in kinds.into_iter().zip(by_figure) {
            let (is_drawn, mut below) = (self.draw(), [0.0; 2]);
            for (limit, counts) in (0..).zip(by_value).filter(|(_, counts)| *counts != [0.0; 2]) {
                below = plus(below, counts);
                sides.push((is_drawn, kind(limit), below));
            }
        }
        let scored = sides.into_iter().map(|(is_drawn, question, side)| {
            let rest = [total[0] - side[0], total[1] - side[1]];
            (is_drawn, question, impurity(total) - impurity(side) - impurity(rest))
        });
        let useful = scored.filter(|&(_, _, gain)| gain > impurity(total) * 1e-9);
        // Among equally good questions the first wins. Those about the stack come first, as the most
        // stable.
        let best = useful.min_by(|a, b| b.0.cmp(&a.0).then((b.2 as f32).total_cmp(&(a.2 as f32))));
        best.map(|(_, question, gain)| (question, gain))
    }
}

fn plus(a: [f64; 2], b: [f64; 2]) -> [f64; 2] {
    [a[0] + b[0], a[1] + b[1]]
}

/// The Gini impurity of two classes, times their total weight.
fn impurity([a, b]: [f64; 2]) -> f64 {
    if a > 0.0 && b > 0.0 { 2.0 * a * b / (a + b) } else { 0.0 }
}
