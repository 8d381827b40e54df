//! Random operators. Each call draws other numbers, from the seed that its model was loaded with or that a node names.

use std::collections::{BTreeMap, BTreeSet};

use zmlc_compiler::{
    Tensor,
    ops::{Rng, rules},
};
use zmlc_runtime::{DType, Shape, Size};

use super::{
    Operator, many, one,
    sizes::{dims, shape_of, single, wide},
};
use crate::{
    call::Call,
    fault::{Result, ensure, fault},
    order::subgraphs,
    proto::{Attribute, Model},
};

pub(super) const OPERATORS: &[Operator] = &[
    one("Bernoulli", "dtype seed", |n| {
        let x = n.input(0)?;
        Ok(draw(n, |rng| rng.bernoulli(wide(x)))?.convert(n.or("dtype", x.dtype())?))
    }),
    many("Dropout", "ratio seed", dropout),
    one("Multinomial", "dtype sample_size seed", |n| {
        let (x, count) = (n.input(0)?, n.positive("sample_size", Some(1))?);
        dims::<2>(x)?;
        Ok(draw(n, |rng| rng.categorical(wide(x).expand(1, count), 2))?
            .convert(n.or("dtype", DType::I32)?))
    }),
    one("RandomNormal", "dtype mean scale seed shape", normal),
    one("RandomNormalLike", "dtype mean scale seed", normal),
    one("RandomUniform", "dtype high low seed shape", uniform),
    one("RandomUniformLike", "dtype high low seed", uniform),
];

/// The generators of one trace, by the bits of the seed that their nodes name.
#[derive(Default)]
pub(crate) struct Noise(BTreeMap<Option<u32>, Rng>);

fn bits(seed: &Attribute) -> u32 {
    seed.float.map_or(seed.int.unwrap_or(0) as u32, f32::to_bits)
}

impl Noise {
    /// Those of all nodes that may be random.
    pub fn seeds(model: &Model) -> BTreeSet<Option<u32>> {
        let lists = model
            .functions
            .iter()
            .map(|it| &it.nodes)
            .chain(model.graph.iter().map(|it| &it.nodes));
        let (mut pending, mut seeds) = (Vec::from_iter(lists.flatten()), BTreeSet::new());
        while let Some(node) = pending.pop() {
            pending.extend(subgraphs(node).flat_map(|it| &it.nodes));
            seeds.extend(
                node.attributes.iter().filter(|it| it.name == "seed").map(|it| Some(bits(it))),
            );
            seeds.extend(OPERATORS.iter().any(|it| it.name == node.operator).then_some(None));
        }
        seeds
    }

    /// They are made outside of all loops, whose turns then get different numbers.
    pub fn new(seeds: &BTreeSet<Option<u32>>) -> Noise {
        let generator = |&own: &Option<u32>| {
            let [seed, call] = [0, 1].map(|at| rules::seed().at(0, at).bitcast(DType::U64));
            let key = own.map_or(seed, |it| Tensor::new(u64::from(it)));
            (own, Rng::new(key ^ (call * 0x9e37_79b9_7f4a_7c15u64)))
        };
        Noise(seeds.iter().map(generator).collect())
    }
}

fn draw(n: &Call<'_, '_>, f: impl FnOnce(&mut Rng) -> Tensor) -> Result<Tensor> {
    let mut noise = n.scope.walk.noise.borrow_mut();
    noise
        .0
        .get_mut(&n.attribute("seed").map(bits))
        .map(f)
        .ok_or_else(|| fault!("its seed must be an attribute of its own"))
}

fn shape(n: &Call<'_, '_>) -> Result<Shape> {
    let like = if n.has(0) {
        n.shape(0)?.clone()
    } else {
        shape_of(DType::F32, &n.need::<Vec<Size>>("shape")?)?
    };
    let shape = like.with_dtype(n.or("dtype", like.dtype())?);
    ensure!(shape.dtype().is_float(), "it gives floats, not {}", shape.dtype());
    Ok(shape)
}

fn normal(n: &Call<'_, '_>) -> Result<Tensor> {
    let shape = shape(n)?;
    Ok(draw(n, |rng| rng.normal(shape))? * n.or("scale", 1f64)? + n.or("mean", 0f64)?)
}

fn uniform(n: &Call<'_, '_>) -> Result<Tensor> {
    let (shape, low, high) = (shape(n)?, n.or("low", 0f64)?, n.or("high", 1f64)?);
    Ok(draw(n, |rng| rng.uniform(shape))? * (high - low) + low)
}

fn dropout(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let x = n.input(0)?;
    let is_zero =
        |index| n.constant(index).is_some_and(|it| it.scalars().all(|it| it.to_f64() == 0.0));
    if !n.has(2) || is_zero(2) || is_zero(1) {
        return Ok(vec![
            x,
            Tensor::ones(x.shape().with_dtype(if n.version() < 10 {
                x.dtype()
            } else {
                DType::Bool
            })),
        ]);
    }
    let ratio = single(n.input(2)?)
        .select(n.optional(1)?.map_or(Tensor::new(0.5f32), |it| single(it).convert(DType::F32)), 0);
    let stays = draw(n, |rng| rng.uniform(x.shape().with_dtype(DType::F32)))?.ge(ratio);
    Ok(vec![stays.select(x / (1.0 - ratio).convert(x.dtype()), 0), stays])
}
