use zmlc_compiler::prelude::*;

/// T5's bias on attention scores, which has a bucket for each near distance and for each range of far ones.
#[derive(Debug, Module)]
#[module(config = usize)]
pub(crate) struct RelativeBias {
    #[axes(bucket, h)]
    weight: Tensor,
    /// The distance from which all share the last bucket.
    #[module(value = *config)]
    far: usize,
}

impl RelativeBias {
    /// As `[h, q, k]`, for `queries` along `q` and as many `keys` from position 0. If it is not
    /// `two_sided`, all buckets are for earlier keys.
    pub fn forward(&self, queries: Tensor, keys: usize, two_sided: bool) -> Tensor {
        let count = self.weight.dim("bucket") >> usize::from(two_sided);
        let (exact, reach) = (count / 2, keys as i64);
        let bucket = |ahead: i64| {
            let distance = if two_sided { ahead.abs() } else { (-ahead).max(0) } as usize;
            // In f32, since its rounding decides where a range ends.
            let share = (distance as f32 / exact as f32).ln()
                / (self.far as f64 / exact as f64).ln() as f32;
            let far = exact
                .saturating_add((share * (count - exact) as f32) as usize)
                .min(count.saturating_sub(1));
            (if distance < exact { distance } else { far })
                + if two_sided && ahead > 0 { count } else { 0 }
        };
        let buckets = Array::from_scalars(shape![2 * keys + 1; i32], (-reach..=reach).map(bucket));
        let buckets = Tensor::constant(&buckets.expect("there is a bucket for each distance"));
        let by_distance = self.weight.convert(DType::F32).take("bucket", buckets).transpose([1, 0]);
        let ahead = Tensor::arange(("k", keys), DType::I32) - queries.expand(-1, ("k", keys));
        by_distance.take(1, ahead + keys).transpose(["h", "q", "k"])
    }
}
