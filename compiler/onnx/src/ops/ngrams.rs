//! Counting n-grams of integers.

use zmlc_compiler::Tensor;
use zmlc_runtime::{DType, Shape};

use super::{
    Operator, one,
    sizes::{dims, divided, positions, table},
};
use crate::{
    call::Call,
    fault::{Result, ensure, fault},
};

pub(super) const OPERATORS: &[Operator] = &[one(
    "TfIdfVectorizer",
    "max_gram_length max_skip_count min_gram_length mode ngram_counts ngram_indexes pool_int64s weights",
    vectorize,
)];

fn vectorize(n: &Call<'_, '_>) -> Result<Tensor> {
    let given = n.input(0)?;
    let rows = if given.rank() == 1 { given.unsqueeze(0) } else { given }.convert(DType::I64);
    let ([batch, _], size) = (dims(rows)?, rows.dim(1));
    let (pool, starts, places): (Vec<i64>, Vec<usize>, Vec<usize>) =
        (n.need("pool_int64s")?, n.need("ngram_counts")?, n.need("ngram_indexes")?);
    let lengths = n.need::<usize>("min_gram_length")?..=n.need("max_gram_length")?;
    let width = places.iter().max().map_or(0, |last| last + 1);
    let (mut counts, mut unplaced) =
        (Tensor::zeros(Shape::new(DType::F32, [batch, width.into()])), &places[..]);
    for (length, &start) in (1..).zip(&starts) {
        let misfit = || fault!("its pool, counts and indexes do not match");
        let grams = pool
            .get(start..starts.get(length).copied().unwrap_or(pool.len()))
            .ok_or_else(misfit)?;
        let own =
            unplaced.split_off(..divided(grams.len(), length, "words")?).ok_or_else(misfit)?;
        if own.is_empty() || !lengths.contains(&length) || length > size {
            continue;
        }
        let gaps = if length == 1 { 1 } else { (n.need::<usize>("max_skip_count")? + 1).min(size) };
        // `[gaps, first word, word]`.
        let at = |count, axis| positions(count, axis, 3, DType::I64);
        let words = at(size, 1) + (at(gaps, 0) + 1) * at(length, 2);
        let grams =
            table(grams.len(), DType::I64, |at| grams[at])?.reshape([own.len(), 1, 1, length]);
        let found = (rows.take(1, words).unsqueeze(1).eq(grams) & words.lt(size)).all(-1);
        let own = table(own.len(), DType::I64, |at| own[at])?;
        counts =
            counts.put_with(1, own, found.convert(DType::F32).sum([2, 3]), |old, new| old + new);
    }
    let weights: Vec<f64> = n.or("weights", vec![1.0; places.len()])?;
    ensure!(weights.len() == places.len(), "its weights do not match its indexes");
    let weights = table(width, DType::F32, |at| weights.get(at).copied().unwrap_or(1.0))?;
    let y = n.choice(
        "mode",
        &[("TF", counts), ("IDF", counts.minimum(1) * weights), ("TFIDF", counts * weights)],
    )?;
    Ok(if given.rank() == 1 { y.squeeze(0) } else { y })
}
