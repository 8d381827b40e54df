//! What a step costs for each number of rows, as measured on this machine.

use std::time::Duration;

/// What each further row is taken to add to a step that has not been timed, as a share of it.
const PER_ROW: f64 = 0.06;
/// The seconds that a program's use must promise to save before it is loaded.
const LOADING: f64 = 0.1;

/// A running estimate of some work's seconds.
#[derive(Clone, Copy, Default)]
pub(super) struct Timer {
    pub seconds: Option<f64>,
    is_warm: bool,
}

impl Timer {
    /// The first run does not count. Delays are commoner than lucky runs, so it falls faster than it rises.
    pub fn note(&mut self, time: Duration) {
        let (new, is_warm) = (time.as_secs_f64(), std::mem::replace(&mut self.is_warm, true));
        let moved =
            |old: f64| old + (new.min(1.5 * old) - old) * if new < old { 0.4 } else { 0.15 };
        self.seconds = is_warm.then(|| self.seconds.map_or(new, moved));
    }
}

struct Width {
    rows: usize,
    timer: Timer,
    /// The steps since it was timed.
    age: usize,
    /// What it would have saved while its program was not loaded.
    forgone: f64,
}

pub(super) struct Costs(Vec<Width>);

impl Costs {
    pub fn new(widths: &[usize]) -> Costs {
        Costs(
            widths
                .iter()
                .map(|&rows| Width { rows, timer: Timer::default(), age: 0, forgone: 0.0 })
                .collect(),
        )
    }

    /// Of a step with one token in each of so many rows.
    pub fn note(&mut self, rows: usize, time: Duration) {
        self.0.iter_mut().for_each(|it| it.age += 1);
        if let Some(width) = self.0.iter_mut().find(|it| it.rows >= rows) {
            width.timer.note(time);
            width.age = 0;
        }
    }

    /// Each width that has room for `rows`, with its seconds. There are none until the narrowest has been timed.
    /// If times are `assumed`, they are shares of the narrowest one's.
    pub fn from(&self, rows: usize, assumed: bool) -> Vec<(usize, f64)> {
        let widths = &self.0[self.0.partition_point(|it| it.rows < rows)..];
        let base = widths
            .first()
            .and_then(|it| Some((it.rows, if assumed { 1.0 } else { it.timer.seconds? })));
        let Some((fewest, least)) = base else { return Vec::new() };
        let cost = |width: &Width| {
            let guess = least * (1.0 + PER_ROW * (width.rows - fewest) as f64);
            // An old figure fades, so that a width that was once slow is tried again.
            let faded = |seconds: f64| seconds * (1.0 - (0.002 * width.age as f64).min(0.3));
            let seconds = width.timer.seconds.filter(|_| !assumed).map_or(guess, faded);
            (width.rows, seconds.min(0.9 * least * width.rows as f64 / fewest as f64).max(least))
        };
        widths.iter().map(cost).collect()
    }

    /// Notes what a width would have saved in this step, and says whether that has added up to the time for loading it.
    pub fn repays_loading(&mut self, rows: usize, saved: f64) -> bool {
        self.0.iter_mut().find(|it| it.rows == rows).is_some_and(|width| {
            width.forgone += saved;
            width.forgone > LOADING
        })
    }
}
