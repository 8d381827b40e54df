use zmlc_runtime::DType;

use crate::{Tensor, ops::example};

/// How a router's logits become each token's choice of [experts](super::Experts), and their weights.
#[doc = example!(nn::Routing::new(2).normalized(true).choose(Tensor::new([[1.0, -5.0, 1.0]]), None).1 => "[[0.5, 0.5]]")]
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Routing {
    chosen: usize,
    sigmoid: bool,
    normalized: bool,
    groups: [usize; 2],
    scale: f64,
}

impl Routing {
    /// A token takes so many of the best experts, each weighted by its share of the softmax over all.
    pub fn new(chosen: usize) -> Routing {
        Routing { chosen, sigmoid: false, normalized: false, groups: [1; 2], scale: 1.0 }
    }

    /// Scores each expert by the sigmoid of its logit instead.
    pub fn sigmoid(self) -> Routing {
        Routing { sigmoid: true, ..self }
    }

    /// Scales a token's weights to add up to 1.
    pub fn normalized(self, normalized: bool) -> Routing {
        Routing { normalized, ..self }
    }

    /// Divides the experts into `count` runs, and chooses only from the `kept` ones whose two best scores add up to the most.
    pub fn groups(self, count: usize, kept: usize) -> Routing {
        Routing { groups: [count, kept], ..self }
    }

    /// Multiplies the weights by this, last.
    pub fn scale(self, scale: f64) -> Routing {
        Routing { scale, ..self }
    }

    /// The choices and the weights, from a row of logits for each token. A `correction` is added to the scores only for choosing.
    #[track_caller]
    pub fn choose(&self, logits: Tensor, correction: Option<Tensor>) -> (Tensor, Tensor) {
        let (&Routing { chosen, sigmoid, normalized, groups: [count, kept], scale }, logits) =
            (self, logits.unnamed());
        let (choices, weights) = if normalized && !sigmoid && correction.is_none() && kept >= count
        {
            let (best, choices) = logits.top_k(1, chosen);
            (choices, best.softmax(1))
        } else {
            let scores = if sigmoid { logits.sigmoid() } else { logits.softmax(1) };
            let mut ranked =
                correction.map_or(scores, |it| scores + it.unnamed().convert(scores.dtype()));
            if kept < count {
                let runs = ranked.reshape([ranked.dim(0), count, ranked.dim(1) / count]);
                let best = runs.top_k(2, 2).0.sum(2).top_k(1, kept).1;
                let is_kept =
                    best.unsqueeze(1).eq(Tensor::arange(count, DType::I32).unsqueeze(1)).any(2);
                ranked = is_kept
                    .unsqueeze(2)
                    .select(runs, f32::NEG_INFINITY)
                    .reshape(ranked.shape.dims());
            }
            let choices = ranked.top_k(1, chosen).1;
            let weights = scores.take_along(1, choices);
            (
                choices,
                if normalized { weights / (weights.sum(1) + 1e-20).unsqueeze(1) } else { weights },
            )
        };
        (choices, if scale == 1.0 { weights } else { weights * scale })
    }
}
