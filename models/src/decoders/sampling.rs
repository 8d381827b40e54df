//! The entries with which an accelerator chooses tokens and keeps their scores to itself.

use zmlc_compiler::{Result, prelude::*};
use zmlc_text::internal::MOST_CANDIDATES;

/// The scores in a block of the vocabulary that is kept or dropped as one.
const BLOCK: usize = 64;

/// The scores that one call of `penalize` changes, for each row and at least.
const CHANGES: [usize; 2] = [256, 2048];

/// Those of `sample`, `penalize` and `restrict`, for logits of this shape, which has one row or none.
pub(crate) fn programs(logits: &Shape) -> Result<[Program; 3]> {
    let vocabulary = logits.dim(-1)?;
    let (rows, dims) = (logits.len() / vocabulary, logits.dims());
    let sample = |(logits, settings): (Tensor, Tensor)| {
        choose(logits.reshape([rows, vocabulary]), settings.unnamed())
    };
    // A place past the end changes nothing.
    let penalize = |(logits, places, changes): (Tensor, Tensor, Tensor)| {
        let ([bias, repetition, penalty], all) =
            (changes.chunk(1).map(|it| it.squeeze(1)), logits.flatten().unnamed());
        let biased = all.take(0, places) + bias;
        all.put(0, places, biased.lt(0).select(biased * repetition, biased / repetition) - penalty)
            .reshape(dims)
    };
    // A score that is not finite stays so.
    let restrict = |(logits, allowed): (Tensor, Tensor)| {
        let bits = (allowed.unsqueeze(2) >> Tensor::arange(32, DType::U32)) & 1;
        let is_allowed = bits.reshape([rows, 32 * allowed.dim(1)]).slice(1, ..vocabulary).ne(0);
        is_allowed.reshape(dims).select(logits, logits - f32::INFINITY)
    };
    let count = (rows * CHANGES[0]).max(CHANGES[1]);
    let named = |program: Result<Program>, inputs: &[&str], output: &str| {
        program?.with_input_names(inputs)?.with_output_names([output])
    };
    Ok([
        named(
            trace_fn(sample, (logits.clone(), shape![rows, 5; f32])),
            &["logits", "settings"],
            "ids",
        )?,
        named(
            trace_fn(penalize, (logits.clone(), shape![count; i32], shape![count, 3; f32])),
            &["logits", "places", "changes"],
            "logits",
        )?,
        named(
            trace_fn(restrict, (logits.clone(), shape![rows, vocabulary.div_ceil(32); u32])),
            &["logits", "allowed"],
            "logits",
        )?,
    ])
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
