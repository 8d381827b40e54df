//! The ways of narrowing a choice that only a model's own settings ask for, with transformers' meaning.

use crate::GenerateDefaults;

/// A token, and a number above 0 in proportion to its probability.
type Weighted = (u32, f64);

/// How many of the best tokens top-H looks at.
pub(super) const TOP_H_CANDIDATES: usize = 100;

/// Those that are on.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Cutoffs {
    pub top_h: Option<f64>,
    typical_p: Option<f64>,
    epsilon: Option<f64>,
    eta: Option<f64>,
}

impl Cutoffs {
    pub fn of(defaults: &GenerateDefaults) -> Cutoffs {
        let on = |share: Option<f64>| share.filter(|&it| it > 0.0 && it < 1.0);
        Cutoffs {
            top_h: defaults.top_h,
            typical_p: on(defaults.typical_p),
            epsilon: on(defaults.epsilon_cutoff),
            eta: on(defaults.eta_cutoff),
        }
    }

    /// Applies all but top-H, each to what the one before has left. At least one token stays.
    pub fn apply(&self, tokens: &mut Vec<Weighted>) {
        if let Some(mass) = self.typical_p {
            keep_typical(tokens, mass);
        }
        if let Some(least) = self.epsilon {
            keep_likely(tokens, least);
        }
        if let Some(eta) = self.eta {
            let least = eta.min(eta.sqrt() * (-entropy_terms(tokens).sum::<f64>()).exp());
            keep_likely(tokens, least);
        }
    }
}

pub(super) fn total(tokens: &[Weighted]) -> f64 {
    tokens.iter().map(|it| it.1).sum()
}

/// The place at which the weights first add up to `amount`, or else the last.
pub(super) fn reaching(tokens: &[Weighted], mut amount: f64) -> usize {
    let reaches = |&(_, weight): &Weighted| {
        amount -= weight;
        amount <= 0.0
    };
    tokens.iter().position(reaches).unwrap_or(tokens.len() - 1)
}

fn entropy_terms(tokens: &[Weighted]) -> impl Iterator<Item = f64> {
    let total = total(tokens);
    tokens.iter().map(move |it| -it.1 / total * (it.1 / total).ln())
}

/// Of tokens that are sorted with the best first, keeps those that add up to no more than `share` of the entropy.
pub(super) fn keep_top_h(tokens: &mut Vec<Weighted>, share: f64) {
    tokens.retain(|it| it.1 > 0.0);
    let (most, mut sum) = (share * entropy_terms(tokens).sum::<f64>(), 0.0);
    let fits = |term: &f64| {
        sum += term;
        sum <= most
    };
    let count = entropy_terms(tokens).take_while(fits).count();
    tokens.truncate(count.max(1));
}

/// Keeps those whose surprise is nearest to the entropy, until their probabilities reach `mass`.
fn keep_typical(tokens: &mut Vec<Weighted>, mass: f64) {
    let total = total(tokens);
    let typical = total * (-entropy_terms(tokens).sum::<f64>()).exp();
    let distance = |it: &Weighted| (it.1 / typical).max(typical / it.1);
    tokens.sort_by(|a, b| distance(a).total_cmp(&distance(b)));
    let furthest = distance(&tokens[reaching(tokens, mass * total)]);
    tokens.retain(|it| distance(it) <= furthest);
}

/// Keeps the best, and those whose probability is at least `least`.
fn keep_likely(tokens: &mut Vec<Weighted>, least: f64) {
    let best = tokens.iter().map(|it| it.1).fold(0.0, f64::max);
    let least = best.min(least * total(tokens));
    tokens.retain(|it| it.1 >= least);
}
