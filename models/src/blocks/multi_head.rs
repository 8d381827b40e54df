//! The attention of encoders, and of the decoders that follow them.

use zmlc_compiler::{
    nn::{Attention, KvCache, Linear},
    prelude::*,
};

use super::Rows;

/// The names of the queries', keys', values' and output's layers, and the number of heads.
#[derive(Debug, Clone, Copy)]
pub struct Heads(pub [&'static str; 4], pub usize);

/// Attention between projections, over the axes `s` and `d`.
#[derive(Debug, Module)]
#[module(config = Heads)]
pub struct MultiHead {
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

    /// Self-attention for as many tokens of each of several sequences, which also see that one's cache. `how` gives a sequence's attention and position.
    pub(crate) fn cached<'a>(
        &self,
        x: Tensor,
        how: impl Fn(usize) -> (Attention<'a>, Tensor),
        caches: Vec<KvCache>,
    ) -> (Tensor, Vec<KvCache>) {
        let each = x.dim("s") / caches.len();
        self.between(x, |all| {
            let attend = |(row, cache): (usize, KvCache)| {
                let ([queries, keys, values], (attention, start)) =
                    (all.map(|it| it.slice("s", row * each..(row + 1) * each)), how(row));
                let cache = cache.update("s", start, keys, values);
                let [keys, values] = [cache.keys(), cache.values()].map(|it| it.convert(x.dtype()));
                (attention.causal().start(start).forward(queries, keys, values), cache)
            };
            let (rows, caches): (Vec<_>, _) = caches.into_iter().enumerate().map(attend).unzip();
            (Tensor::concat(rows, "s"), caches)
        })
    }

    /// Attention whose queries, keys and values each come from an input of their own.
    pub fn forward_apart(
        &self,
        [queries, keys, values]: [Tensor; 3],
        attention: &Attention<'_>,
    ) -> Tensor {
        let mixed = attention.forward(
            self.split(&self.query, queries),
            self.split(&self.key, keys),
            self.split(&self.value, values),
        );
        self.output.forward(mixed.merge(["h", "hd"], "d"))
    }

    /// Runs `mix` between the projections. It gets the queries, keys and values with the axes `h` and `hd`.
    pub fn between<T>(
        &self,
        x: Tensor,
        mix: impl FnOnce([Tensor; 3]) -> (Tensor, T),
    ) -> (Tensor, T) {
        let (mixed, rest) = mix([&self.query, &self.key, &self.value].map(|it| self.split(it, x)));
        (self.output.forward(mixed.merge(["h", "hd"], "d")), rest)
    }

    /// The keys and values of an encoder's result, for [`cross`](Self::cross).
    pub(crate) fn memory(&self, encoded: Tensor, dtype: DType) -> [Tensor; 2] {
        [&self.key, &self.value]
            .map(|it| self.split(it, encoded).transpose(["h", "s", "hd"]).convert(dtype))
    }

    /// Attention of as many tokens of each of several sequences to that one's memory. They count as further heads, so all stand in one place.
    pub(crate) fn cross<'a>(
        &self,
        x: Tensor,
        how: impl Fn(usize) -> Attention<'a>,
        memories: &[[Tensor; 2]],
    ) -> Tensor {
        let (queries, each) = (self.split(&self.query, x), x.dim("s") / memories.len());
        let attend = |(row, memory): (usize, &[Tensor; 2])| {
            let [keys, values] = memory.map(|it| it.convert(x.dtype()));
            let own = queries.slice("s", row * each..(row + 1) * each).transpose(["h", "s", "hd"]);
            let mixed = how(row).forward(
                own.reshape([1, self.heads * each, own.dim("hd")]).named(["s", "h", "hd"]),
                keys,
                values,
            );
            mixed.reshape(own.shape().dims()).transpose(["s", "h", "hd"])
        };
        let mixed = Tensor::concat(Vec::from_iter(memories.iter().enumerate().map(attend)), "s");
        self.output.forward(mixed.merge(["h", "hd"], "d"))
    }

    /// How much each token of `x` looks at each of a memory's `keys`, in one head.
    pub(crate) fn cross_weights(&self, x: Tensor, keys: Tensor, head: usize) -> Tensor {
        let [queries, keys] = [self.split(&self.query, x), keys]
            .map(|it| it.at("h", head as isize).convert(x.dtype()));
        (queries.dot(keys.rename("s", "key"), "hd") / (queries.dim("hd") as f64).sqrt())
            .softmax("key")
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
    pub(crate) fn shape(&self, len: usize, dtype: DType) -> Shape {
        let [heads, width] = self.sizes();
        shape![h = heads, s = len, hd = width; dtype]
    }

    fn split(&self, linear: &Linear, x: Tensor) -> Tensor {
        linear.forward(x).split_axis("d", [("h", Some(self.heads)), ("hd", None)])
    }
}

/// An encoder's keys and values for each layer of its decoder.
pub(crate) type Memory = Vec<[Tensor; 2]>;

/// Runs the tokens of several sequences through the layers of a decoder. Each sequence has a memory and a cache for each layer.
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
