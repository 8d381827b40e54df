//! Attention, its caches, and embeddings.

use zmlc::{
    nn::{Attention, Embedding, KvCache, Rope},
    prelude::*,
};

use super::{
    draw::{Draw, Fill, Named},
    products::project,
    views::fitted,
};

pub fn embedding(draw: &mut Draw, x: Named) -> Named {
    let (mut sizes, rows) = (x.sizes(), draw.size());
    let table = draw.weight(&[rows, sizes.pop().unwrap()], Fill::UNIT);
    let shape = Shape::new(DType::I32, sizes);
    let ids = (0..shape.len()).map(|_| draw.rng.usize(..rows));
    let ids = Array::from_scalars(shape, ids).unwrap();
    let ids = draw.input_of(ids, "ids".into());
    let found = Embedding::new(*table).forward(*ids).unnamed().convert(DType::F32);
    draw.define(*x + found, format!("{x} + embedding({table}, {ids})"))
}

/// The axes of queries, keys and values.
#[derive(Clone, Copy)]
struct Layout {
    batch: usize,
    /// 1 or 2, and the heads are the other.
    sequence: usize,
    width: usize,
}

impl Layout {
    fn sizes(self, heads: usize, len: usize) -> [usize; 4] {
        let mut sizes = [self.batch, heads, heads, self.width];
        sizes[self.sequence] = len;
        sizes
    }

    /// Projects `[batch, len, features]` to heads.
    fn heads(self, draw: &mut Draw, tokens: Named, heads: usize) -> Named {
        let y = project(draw, tokens, heads * self.width);
        let split = y.reshape([self.batch, tokens.dim(1), heads, self.width]);
        draw.define(split.swap_axes(1, self.sequence), format!("{y}, in heads"))
    }

    fn rotated(self, draw: &mut Draw, x: Named, start: Named) -> Named {
        let positions = *start + Tensor::arange(x.dim(self.sequence), DType::I32);
        let positions = if self.sequence == 1 { positions.unsqueeze(-1) } else { positions };
        draw.define(Rope::new(100.0).apply(*x, positions), format!("rope({x}) from {start}"))
    }

    /// Writes `new` into a cache of `span` positions, and gives all of its keys and values.
    fn cached(self, draw: &mut Draw, mut new: [Named; 2], start: Named, span: usize) -> [Named; 2] {
        let (sizes, given) = (self.sizes(new[0].dim(3 - self.sequence), span), new[0].sizes());
        let dtype = draw.one_of(&[DType::F32, DType::F32, DType::F32, DType::F16, DType::BF16]);
        let mut cache = KvCache::zeros(Shape::new(dtype, sizes));
        let mut how = format!("{dtype} zeros");
        if dtype != DType::F32 {
            new = new.map(|_| draw.input(&given, Fill::Signs(0.5), DType::F32));
        } else if draw.rng.bool() {
            let old = [(); 2].map(|()| draw.operand(&sizes));
            let mut parts = old.into_iter();
            cache = cache.map_each(|_| *parts.next().unwrap());
            how = format!("({}, {})", old[0], old[1]);
        }
        if draw.one_in(3) {
            cache = cache.update(self.sequence, Tensor::new(0), *new[1], *new[1]);
            how += &format!(".update(0, {0}, {0})", new[1]);
        }
        cache = cache.update(self.sequence, *start, *new[0], *new[1]);
        draw.note(format!("cache = {how}.update({start}, {}, {})", new[0], new[1]));
        [(cache.keys(), "keys"), (cache.values(), "values")]
            .map(|(all, name)| draw.define(all.convert(DType::F32), format!("cache.{name}()")))
    }
}

pub fn attention(draw: &mut Draw, x: Named) -> Named {
    let (batch, sequence) = (draw.rng.usize(1..3), draw.rng.usize(1..3));
    let layout = Layout { batch, sequence, width: draw.one_of(&[2, 8, 16, 18, 32, 64]) };
    let (shared, len) = (draw.rng.usize(1..3), draw.one_of(&[1, 1, 2, 5, 16, 19, 70]));
    let heads = shared * draw.rng.usize(1..4);
    let has_cache = draw.rng.bool();
    let [mut q, mut k, mut v] = if draw.rng.bool() {
        let tokens = fitted(draw, x, &[batch, len, x.dim(-1)]);
        [heads, shared, shared].map(|heads| layout.heads(draw, tokens, heads))
    } else {
        let keys = layout.sizes(shared, if has_cache { len } else { draw.size() });
        [fitted(draw, x, &layout.sizes(heads, len)), draw.operand(&keys), draw.operand(&keys)]
    };
    let position = draw.rng.usize(..20);
    let start = draw.integer(position);
    if draw.one_in(3) {
        [q, k] = [q, k].map(|x| layout.rotated(draw, x, start));
    }
    if has_cache {
        let span = position + len + draw.rng.usize(..20);
        [k, v] = layout.cached(draw, [k, v], start, span);
    }

    let (plain, span) = (Attention::new().axes(sequence, 3 - sequence), k.dim(sequence));
    let (mut attention, mut how) = match draw.rng.usize(..4) {
        0 => (plain, String::new()),
        1 => (plain.sliding_window(4).start(*start), format!(", a window of 4 from {start}")),
        2 if !has_cache => (plain.causal(), ", causal".into()),
        _ => (plain.causal().start(*start), format!(", causal from {start}")),
    };
    if draw.one_in(3) {
        let sizes = [vec![span], vec![len, span], vec![batch, 1, len, span]];
        let sizes = &sizes[draw.rng.usize(..3)];
        let mut mask = draw.input(sizes, Fill::UNIT, DType::F32);
        if draw.rng.bool() {
            mask = draw.name(mask.gt(-0.5), format!("{mask} > -0.5"));
        }
        (attention, how) = (attention.mask(*mask), format!("{how}, masked by {mask}"));
    }
    let y = attention.forward(*q, *k, *v);
    draw.define(y, format!("attention({q}, {k}, {v}) along {sequence}{how}"))
}
