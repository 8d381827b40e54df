//! The parts that transformers have in common. Each family gives them its own weight names.

use zmlc_compiler::{
    Result,
    nn::{Attention, Embedding, KvCache, Linear},
    prelude::*,
};

use crate::{Json, cache::Rows};

pub(crate) type Activation = fn(Tensor) -> Tensor;

/// The one that a config names under `key`.
pub(crate) fn activation(json: &Json, key: &str, default: &str) -> Result<Activation> {
    named_activation(&json.or(key, default.to_owned())?).ok_or_else(|| {
        json.unsupported(key, "gelu, gelu_new, gelu_pytorch_tanh, quick_gelu, relu and silu")
    })
}

pub(crate) fn named_activation(name: &str) -> Option<Activation> {
    Some(match name {
        "gelu" | "gelu_python" => Tensor::gelu,
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Tensor::gelu_tanh,
        "quick_gelu" => Tensor::quick_gelu,
        "relu" => Tensor::relu,
        "silu" | "swish" => Tensor::silu,
        _ => return None,
    })
}

/// The rows of a table, as `f32`.
pub(crate) fn look_up(table: &Embedding, ids: Tensor) -> Tensor {
    table.forward_nonnegative(ids).convert(DType::F32)
}

/// The names of the queries', keys', values' and output's layers, and the number of heads.
pub(crate) struct Heads(pub [&'static str; 4], pub usize);

/// Attention between projections, over the axes `s` and `d`.
#[derive(Debug, Module)]
#[module(config = Heads)]
pub(crate) struct MultiHead {
    #[module(rename = config.0[0], split = "out")]
    query: Linear,
    #[module(rename = config.0[1], split = "out")]
    key: Linear,
    #[module(rename = config.0[2], split = "out")]
    value: Linear,
    #[module(rename = config.0[3], split = "d")]
    output: Linear,
    #[module(value = config.1)]
    heads: usize,
}

impl MultiHead {
    /// Self-attention.
    pub fn forward(&self, x: Tensor, attention: &Attention<'_>) -> Tensor {
        self.between(x, |[queries, keys, values]| (attention.forward(queries, keys, values), ())).0
    }

    /// Self-attention for one token of each of several sequences, which also sees that one's cache. `how` gives a row's attention and position.
    pub fn cached<'a>(
        &self,
        x: Tensor,
        how: impl Fn(usize) -> (Attention<'a>, Tensor),
        caches: Vec<KvCache>,
    ) -> (Tensor, Vec<KvCache>) {
        self.between(x, |all| {
            let attend = |(row, cache): (usize, KvCache)| {
                let ([queries, keys, values], (attention, start)) =
                    (all.map(|it| it.slice("s", row..row + 1)), how(row));
                let cache = cache.update("s", start, keys, values);
                let [keys, values] = [cache.keys(), cache.values()].map(|it| it.convert(x.dtype()));
                (attention.causal().start(start).forward(queries, keys, values), cache)
            };
            let (rows, caches): (Vec<_>, _) = caches.into_iter().enumerate().map(attend).unzip();
            (Tensor::concat(rows, "s"), caches)
        })
    }

    /// Runs `mix` between the projections.
    pub fn between<T>(
        &self,
        x: Tensor,
        mix: impl FnOnce([Tensor; 3]) -> (Tensor, T),
    ) -> (Tensor, T) {
        let (mixed, rest) = mix([&self.query, &self.key, &self.value].map(|it| self.split(it, x)));
        (self.output.forward(mixed.merge(["h", "hd"], "d")), rest)
    }

    /// The keys and values of an encoder's result, for [`cross`](Self::cross).
    pub fn memory(&self, encoded: Tensor, dtype: DType) -> [Tensor; 2] {
        [&self.key, &self.value]
            .map(|it| self.split(it, encoded).transpose(["h", "s", "hd"]).convert(dtype))
    }

    /// Attention of one token of each of several sequences to that one's memory.
    pub fn cross<'a>(
        &self,
        x: Tensor,
        how: impl Fn(usize) -> Attention<'a>,
        memories: &[[Tensor; 2]],
    ) -> Tensor {
        let queries = self.split(&self.query, x);
        let attend = |(row, memory): (usize, &[Tensor; 2])| {
            let [keys, values] = memory.map(|it| it.convert(x.dtype()));
            how(row).forward(queries.slice("s", row..row + 1), keys, values)
        };
        let mixed = Tensor::concat(Vec::from_iter(memories.iter().enumerate().map(attend)), "s");
        self.output.forward(mixed.merge(["h", "hd"], "d"))
    }

    /// Its queries, which it makes of `own`, and its keys and values, which it makes of `seen`.
    pub fn rows(&self, own: &Rows, seen: &Rows) -> [Rows; 3] {
        [own.through(&self.query), seen.through(&self.key), seen.through(&self.value)]
    }

    /// The number of heads, and the features of each.
    pub fn sizes(&self) -> [usize; 2] {
        [self.heads, self.key.weight.dim("out") / self.heads]
    }

    /// That of its keys or its values, at `len` positions.
    pub fn shape(&self, len: usize, dtype: DType) -> Shape {
        let [heads, width] = self.sizes();
        shape![h = heads, s = len, hd = width; dtype]
    }

    fn split(&self, linear: &Linear, x: Tensor) -> Tensor {
        linear.forward(x).split_axis("d", [("h", Some(self.heads)), ("hd", None)])
    }
}

/// An encoder's keys and values for each layer of its decoder.
pub(crate) type Memory = Vec<[Tensor; 2]>;

/// Runs one token of each of several sequences through the layers of a decoder. Each sequence has a memory and a cache for each layer.
pub(crate) fn through_layers<L: Module>(
    layers: &[L],
    (mut x, memories, mut caches): (Tensor, Vec<Memory>, Vec<Vec<KvCache>>),
    forward: impl Fn(&L, (Tensor, Vec<[Tensor; 2]>, Vec<KvCache>)) -> (Tensor, Vec<KvCache>),
) -> (Tensor, Vec<Vec<KvCache>>) {
    for (at, layer) in layers.iter().enumerate() {
        let own = (
            x,
            memories.iter().map(|it| it[at]).collect(),
            caches.iter().map(|it| it[at].clone()).collect(),
        );
        let (y, updated) = layer.call(&forward, own);
        caches.iter_mut().zip(updated).for_each(|(all, cache)| all[at] = cache);
        x = y;
    }
    (x, caches)
}

/// The names of an MLP's layers in the order gate, up and down, where only a gated one has three; and its activation.
pub(crate) struct Layers(pub &'static [&'static str], pub Activation);

/// A feed-forward block, plain or gated.
#[derive(Debug, Module)]
#[module(custom_load)]
pub(crate) struct Mlp {
    layers: Vec<Linear>,
    #[module(skip)]
    activation: Activation,
}

impl FromWeights<Layers> for Mlp {
    fn load(weights: &Weights, &Layers(names, activation): &Layers) -> Result<Mlp> {
        // Each device has some of the hidden features.
        let layers = names.iter().enumerate().map(|(at, name)| {
            Ok(Linear::from_weights(&weights.at(name))?.split_along(if at + 1 < names.len() {
                "out"
            } else {
                "d"
            }))
        });
        Ok(Mlp { layers: layers.collect::<Result<_>>()?, activation })
    }
}

impl Mlp {
    pub fn forward(&self, x: Tensor) -> Tensor {
        let (first, last) = (&self.layers[0], self.layers.len() - 1);
        let hidden = (self.activation)(first.forward(x));
        self.layers[last]
            .forward(self.layers[1..last].iter().fold(hidden, |it, up| it * up.forward(x)))
    }
}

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

/// Settles whether the output layer is the embedding, for a model whose config says that it is `tied`.
/// As in transformers, a `head` that differs is kept.
pub(crate) fn tie(
    weights: Weights,
    [embedding, head]: [&str; 2],
    tied: bool,
) -> Result<(Weights, bool)> {
    if !tied || !weights.contains(head) {
        return Ok((weights, tied));
    } else if !weights.contains(embedding) {
        return Ok((
            weights.renamed(|name| Some(if name == head { embedding } else { name }.into()))?,
            true,
        ));
    }
    let (ours, theirs) = (weights.read(head)?, weights.read(embedding)?);
    let is_copy = ours.shape().sizes().eq(theirs.shape().sizes())
        && (ours.dtype() == theirs.dtype() && ours.bytes() == theirs.bytes()
            || ours.scalars().eq(theirs.scalars()));
    Ok((weights.renamed(|name| (!is_copy || name != head).then(|| name.into()))?, is_copy))
}

/// The name and the number of rows of a part of a layer; `None` shares what the others leave.
pub(crate) type Part<'a> = (&'a str, Option<usize>);

/// Puts `parts` in the place of each layer whose name ends in `fused`, which holds their rows in turn.
pub(crate) fn unfuse(weights: Weights, fused: &str, parts: &[Part<'_>]) -> Result<Weights> {
    let around = |name: &str| {
        let (before, after) = name.rsplit_once(fused)?;
        ["", ".weight", ".bias"].contains(&after).then(|| (before.to_owned(), after.to_owned()))
    };
    let mut made = Vec::new();
    for (name, shape) in weights.iter() {
        let Some((before, after)) = around(name) else { continue };
        let (axis, mut start) = (shape.rank().saturating_sub(2), 0);
        let rest = shape.dim(axis)?.saturating_sub(parts.iter().filter_map(|it| it.1).sum());
        for &(part, rows) in parts {
            let rows =
                rows.unwrap_or_else(|| rest / parts.iter().filter(|it| it.1.is_none()).count());
            made.push((
                format!("{before}{part}{after}"),
                weights.lazy(name)?.slice(axis, start..start + rows)?,
            ));
            start += rows;
        }
        if start != shape.dim(axis)? {
            return Err(weights.misshapen(name, format!("{start} rows")).into());
        }
    }
    Ok(weights.renamed(|name| around(name).is_none().then(|| name.into()))?.with(made))
}
