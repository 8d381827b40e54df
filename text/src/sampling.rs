use crate::{Error, Result};

/// How to choose tokens, and when to stop. The default is greedy, until a stop token or the context's end.
#[derive(Debug, Clone, Default)]
pub struct GenerateOptions {
    pub(crate) max_tokens: Option<usize>,
    temperature: f64,
    top_k: usize,
    top_p: Option<f64>,
    seed: Option<u64>,
}

impl GenerateOptions {
    /// Stops after this many tokens.
    pub fn max_tokens(self, count: usize) -> Self {
        Self { max_tokens: Some(count), ..self }
    }

    /// Divides the scores by this before sampling. 0 always takes the best token.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Samples among only the best `count` tokens. 0 means all.
    pub fn top_k(self, count: usize) -> Self {
        Self { top_k: count, ..self }
    }

    /// Samples among the fewest best tokens whose probabilities reach `share`, after `top_k`.
    pub fn top_p(self, share: f64) -> Self {
        Self { top_p: Some(share), ..self }
    }

    /// Makes sampling repeatable. Without it, each generation differs.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }
}

pub(crate) struct Sampler {
    options: GenerateOptions,
    random: fastrand::Rng,
}

impl Sampler {
    pub fn new(options: &GenerateOptions) -> Result<Sampler> {
        if !(options.temperature >= 0.0 && options.temperature.is_finite()) {
            return Err(Error::Option {
                name: "the temperature",
                value: options.temperature,
                expected: "0 or more",
            });
        }
        if let Some(value) = options.top_p.filter(|share| !(*share > 0.0 && *share <= 1.0)) {
            return Err(Error::Option { name: "top-p", value, expected: "above 0 and at most 1" });
        }
        Ok(Sampler {
            options: options.clone(),
            random: options.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
        })
    }

    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        // Better first; of equals, the lower id.
        let rank = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
        let (best, GenerateOptions { temperature, top_k, top_p, .. }) =
            (best(logits).ok_or(Error::NotFinite)?, &self.options);
        if *temperature == 0.0 {
            return Ok(best as u32);
        }
        let mut ids: Vec<usize> = (0..logits.len()).collect();
        let cut = (1..ids.len()).contains(top_k);
        if cut {
            ids.select_nth_unstable_by(*top_k, rank);
            ids.truncate(*top_k);
        }
        if cut || top_p.is_some() {
            ids.sort_unstable_by(rank);
        }
        let add = |total: &mut f64, &id: &usize| {
            *total += (f64::from(logits[id] - logits[best]) / temperature).exp();
            Some(*total)
        };
        let totals: Vec<f64> = ids.iter().scan(0.0, add).collect();
        let needed = top_p.unwrap_or(1.0) * totals[totals.len() - 1];
        let last = totals.partition_point(|&total| total < needed);
        let draw = self.random.f64() * totals[last];
        Ok(ids[totals[..last].partition_point(|&total| total <= draw)] as u32)
    }
}

/// The first of the greatest, unless that is not finite or any is NaN.
fn best(logits: &[f32]) -> Option<usize> {
    // Integers in the order of `total_cmp`, whose extremes the compiler finds with vectors.
    let key = |logit: &f32| {
        let bits = logit.to_bits().cast_signed();
        bits ^ ((bits >> 31) & i32::MAX)
    };
    let extremes = |part: &[f32]| {
        part.iter()
            .map(key)
            .fold([i32::MAX, i32::MIN], |[low, high], it| [low.min(it), high.max(it)])
    };
    let (mut lowest, mut top) = (i32::MAX, (i32::MIN, 0));
    for (start, part) in (0..).step_by(256).zip(logits.chunks(256)) {
        let [low, high] = extremes(part);
        lowest = lowest.min(low);
        top = if high > top.0 { (high, start) } else { top };
    }
    let best = top.1 + logits[top.1..].iter().position(|logit| key(logit) == top.0)?;
    (logits[best].is_finite() && lowest >= key(&f32::NEG_INFINITY)).then_some(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_is_the_first_of_the_greatest() {
        let with = |changes: &[(usize, f32)]| {
            let mut logits = vec![-3.0; 1000];
            changes.iter().for_each(|&(at, logit)| logits[at] = logit);
            best(&logits)
        };
        assert_eq!(
            with(&[(5, f32::NEG_INFINITY), (700, -1.0), (999, -1.0), (300, -2.0)]),
            Some(700)
        );
        assert_eq!([with(&[]), with(&[(999, 0.5)])], [Some(0), Some(999)]);
        for odd in [f32::NAN, -f32::NAN, f32::INFINITY] {
            assert_eq!(with(&[(3, 9.0), (600, odd)]), None);
        }
        assert_eq!([best(&[]), best(&[f32::NEG_INFINITY; 2])], [None; 2]);
    }

    #[test]
    fn frequencies_follow_the_options() {
        let logits = [0.1f32, 0.4, 0.0, 0.2, 0.3].map(f32::ln);
        let hot = GenerateOptions::default().seed(1).temperature(1.0);
        let cases = [
            (GenerateOptions::default(), [0.0, 1.0, 0.0, 0.0, 0.0]),
            (hot.clone(), [0.1, 0.4, 0.0, 0.2, 0.3]),
            (hot.clone().temperature(0.5), [1.0 / 30.0, 16.0 / 30.0, 0.0, 4.0 / 30.0, 9.0 / 30.0]),
            (hot.clone().top_k(2), [0.0, 4.0 / 7.0, 0.0, 0.0, 3.0 / 7.0]),
            (hot.clone().top_p(0.75), [0.0, 4.0 / 9.0, 0.0, 2.0 / 9.0, 3.0 / 9.0]),
            (hot.top_k(99).top_p(0.01), [0.0, 1.0, 0.0, 0.0, 0.0]),
        ];
        for (options, expected) in cases {
            let (mut sampler, mut shares) = (Sampler::new(&options).unwrap(), [0.0f64; 5]);
            (0..20_000)
                .for_each(|_| shares[sampler.sample(&logits).unwrap() as usize] += 1.0 / 20_000.0);
            let close = shares
                .iter()
                .zip(expected)
                .all(|(got, want)| (got - want).abs() < 0.012 && (*got == 0.0) == (want == 0.0));
            assert!(close, "{options:?} gave {shares:?}");
        }
        assert!(
            Sampler::new(&GenerateOptions::default()).unwrap().sample(&[1.0, -f32::NAN]).is_err()
        );
    }
}
