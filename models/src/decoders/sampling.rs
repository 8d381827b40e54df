//! The entry `sample`, with which an accelerator chooses tokens and keeps their scores to itself.

use zmlc_compiler::{Result, prelude::*};
use zmlc_text::internal::MOST_CANDIDATES;

/// The scores in a block of the vocabulary that is kept or dropped as one.
const BLOCK: usize = 64;

/// For logits of this shape, which has one row or none.
pub(crate) fn program(logits: &Shape) -> Result<Program> {
    let vocabulary = logits.dim(-1)?;
    let rows = logits.len() / vocabulary;
    let forward = |(logits, settings): (Tensor, Tensor)| {
        choose(logits.reshape([rows, vocabulary]), settings.unnamed())
    };
    trace_fn(forward, (logits.clone(), shape![rows, 5; f32]))?
        .with_input_names(["logits", "settings"])?
        .with_output_names(["ids"])
}

/// As `zmlc_text::Sampler` does. A row with a NaN, or whose best score is not finite, gives -1.
fn choose(logits: Tensor, settings: Tensor) -> Tensor {
    let [temperature, top_k, top_p, min_p, random] = settings.chunk(1);
    let (scores, ids) = best(logits);
    let (first, ranks) = (scores.slice(1, ..1), Tensor::arange(scores.dim(1), DType::F32));
    let weights = ranks.lt(top_k).select(((scores - first) / temperature).exp(), 0);
    // The place at which the weights first add up to a share of their sum.
    let reaching = |weights: Tensor, share: Tensor| {
        let sums = weights.cumsum(1);
        sums.lt(share * sums.max(1).unsqueeze(1)).convert(DType::F32).sum(1).unsqueeze(1)
    };
    let weights = (ranks.le(reaching(weights, top_p)) & weights.ge(min_p)).select(weights, 0);
    let id = ids.take_along(1, reaching(weights, random).convert(DType::I32)).squeeze(1);
    (first.squeeze(1).is_finite() & !logits.is_nan().any(1)).select(id, -1)
}

/// The best scores of each row, and their tokens. They lie in the blocks with the best maxima,
/// so two short sorts do for one of the whole vocabulary.
fn best(logits: Tensor) -> (Tensor, Tensor) {
    let [rows, vocabulary] = [0, 1].map(|axis| logits.dim(axis));
    let blocks = vocabulary.div_ceil(BLOCK);
    if blocks <= MOST_CANDIDATES {
        return logits.top_k(1, MOST_CANDIDATES.min(vocabulary));
    }
    let padded = logits.pad(1, 0, (blocks * BLOCK - vocabulary) as isize, f32::NEG_INFINITY);
    let kept = padded.reshape([rows, blocks, BLOCK]).max(2).top_k(1, MOST_CANDIDATES).1.sort(1);
    let ids = kept.unsqueeze(2) * BLOCK + Tensor::arange(BLOCK, DType::I32);
    let ids = ids.reshape([rows, MOST_CANDIDATES * BLOCK]);
    let (scores, places) = padded.take_along(1, ids).top_k(1, MOST_CANDIDATES);
    (scores, ids.take_along(1, places))
}
