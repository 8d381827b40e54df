//! Searching for the likeliest text with several beams, as transformers does.

use std::collections::BTreeSet;

use crate::{Beams, Error, GenerateOptions, GenerateSettings, LogProbs, Result};

#[derive(Clone, Default)]
pub(super) struct Beam {
    /// With the decoder's first.
    pub ids: Vec<u32>,
    /// Those of the new ones, if they were asked for.
    pub log_probs: Vec<LogProbs>,
    /// For each token but the last, the row of its step in which it was read.
    rows: Vec<usize>,
    score: f32,
}

pub(super) struct Search {
    how: Beams,
    options: GenerateOptions,
    /// The length at which a text must end.
    longest: usize,
    open: Vec<Beam>,
    /// The best first. Their scores have the length's penalty.
    finished: Vec<Beam>,
}

impl Search {
    /// There is none for options that sample, or that need more than a text's tokens to score the next.
    pub fn new(
        how: Beams,
        options: &GenerateOptions,
        start: u32,
        longest: usize,
    ) -> Option<Search> {
        let is_plain = options.effective_temperature() == 0.0
            && options.constraint.is_none()
            && options.frequency == 0.0
            && options.presence == 0.0;
        let open = vec![Beam { ids: vec![start], ..Beam::default() }];
        is_plain.then(|| Search {
            how,
            options: options.clone(),
            longest,
            open,
            finished: Vec::new(),
        })
    }

    /// Goes back to its first token, for a new cache.
    pub fn restart(&mut self) {
        (self.open, self.finished) =
            (vec![Beam { ids: self.open[0].ids[..1].into(), ..Beam::default() }], Vec::new());
    }

    /// The position of the next step, a token for each row, and the cells that each row sees. A step's rows have neighbouring cells.
    pub fn next(&self) -> (usize, Vec<(u32, Vec<usize>)>) {
        let row = |at: usize| {
            let beam = self.open.get(at).unwrap_or(&self.open[0]);
            (
                beam.ids[beam.rows.len()],
                beam.rows
                    .iter()
                    .chain([&at])
                    .enumerate()
                    .map(|(step, row)| step * self.how.count + row)
                    .collect(),
            )
        };
        (self.open[0].rows.len(), (0..self.how.count).map(row).collect())
    }

    /// Takes the `logits` of that step, and gives the best text once it is known.
    pub fn advance(&mut self, logits: &[f32], settings: &GenerateSettings) -> Result<Option<Beam>> {
        let (Beams { count, length_penalty, stops_early, is_exhaustive }, len) =
            (self.how, self.open[0].ids.len());
        let (kept, is_last, rows) = (
            count * (1 + settings.stop_ids.len()).max(2),
            len + 1 >= self.longest,
            Vec::from_iter(logits.chunks(logits.len() / count)),
        );
        let mut best = Vec::<(f32, usize, u32)>::with_capacity(kept + 1);
        for (row, (beam, logits)) in self.open.iter().zip(&rows).enumerate() {
            let most = logits.iter().copied().fold(f32::MIN, f32::max);
            let total = most + logits.iter().map(|it| (it - most).exp()).sum::<f32>().ln();
            if !total.is_finite() {
                return Err(Error::NotFinite);
            }
            let mut scores = Vec::from_iter(logits.iter().map(|it| it - total));
            self.options.bias.iter().for_each(|(&id, &bias)| scores[id as usize] += bias as f32);
            if let Some(factor) = self.options.repetition {
                BTreeSet::from_iter(&beam.ids).into_iter().for_each(|&id| {
                    scores
                        .get_mut(id as usize)
                        .into_iter()
                        .for_each(|it| *it *= if *it < 0.0 { factor } else { 1.0 / factor } as f32)
                });
            }
            settings.defaults.apply(&mut scores, (&beam.ids, len - 1, is_last), &settings.stop_ids);
            for (id, score) in (0..).zip(scores.iter().map(|it| it + beam.score)) {
                if score > best.get(kept - 1).map_or(f32::NEG_INFINITY, |it| it.0) {
                    best.insert(best.partition_point(|it| it.0 >= score), (score, row, id));
                    best.truncate(kept);
                }
            }
        }
        let (mut open, penalty) =
            (Vec::new(), |len: usize| (len as f64).powf(length_penalty) as f32);
        for (rank, (score, row, id)) in best.into_iter().enumerate() {
            let mut beam = Beam { score, ..self.open[row].clone() };
            beam.ids.push(id);
            beam.rows.push(row);
            beam.log_probs
                .extend(self.options.log_probs.map(|top| LogProbs::of(rows[row], id, top)));
            match is_last || settings.stop_ids.contains(&id) {
                true => self
                    .finished
                    .extend((rank < count).then(|| Beam { score: score / penalty(len), ..beam })),
                false => open.extend((open.len() < count).then_some(beam)),
            }
        }
        self.finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        self.finished.truncate(count);
        let hope =
            penalty(if is_exhaustive && length_penalty > 0.0 { self.longest - 1 } else { len });
        let may_improve = |first: &Beam| {
            self.finished
                .get(count - 1)
                .is_none_or(|worst| !stops_early && first.score / hope > worst.score)
        };
        if open.first().is_some_and(may_improve) {
            self.open = open;
            return Ok(None);
        }
        self.finished.first().cloned().map(Some).ok_or(Error::NotFinite)
    }
}
