//! A program that compares kernels with their plain forms, which a card runs before any program that has them.

use std::{collections::BTreeSet, panic::Location};

use zmlc_runtime::{
    CompileOptions, DType, Output, Shape, Signature,
    internal::Source,
    shape,
    shapes::{Quantization, Steps},
};

use super::{activate, launch::launched};
use crate::{
    Error, Result, Tensor,
    emit::lower,
    gpu::{self, Devices},
    ir::{Block, Deriving, Graph, Place},
    nn::{Attention, Experts, KvCache, Linear, Step},
    passes::append,
    tensor::{Origin, Weight},
    trace::graph_of,
};

/// What sets a kernel's instructions apart, besides its sizes.
#[derive(Clone, Copy)]
pub(super) enum Variant {
    /// With the dtype of the keys.
    Attention(DType),
    Blocks(Quantization),
    Codes(usize),
    Gelu(DType),
    /// With the dtype of a stack, or its blocks.
    Grouped(DType, Option<Quantization>),
}

/// The names of some.
pub(crate) type Variants = BTreeSet<String>;

impl Variant {
    pub fn name(self) -> String {
        match self {
            Variant::Attention(dtype) => format!("zmlc_flash_{dtype}"),
            Variant::Blocks(format) => format!("zmlc_tiled_{format}"),
            Variant::Codes(bits) => format!("zmlc_tiled_codes{bits}"),
            Variant::Gelu(dtype) => format!("zmlc_gelu_{dtype}"),
            Variant::Grouped(_, Some(format)) => format!("zmlc_grouped_{format}"),
            Variant::Grouped(dtype, None) => format!("zmlc_grouped_{dtype}"),
        }
    }

    fn all() -> impl Iterator<Item = Variant> {
        let formats = || Quantization::ALL.iter().copied();
        let attention =
            [DType::F32, DType::F16, DType::BF16, DType::F8E4M3FN].map(Variant::Attention);
        (attention.into_iter().chain([2, 4, 8].map(Variant::Codes)))
            .chain(
                [DType::F16, DType::BF16]
                    .into_iter()
                    .flat_map(|it| [Variant::Grouped(it, None), Variant::Gelu(it)]),
            )
            .chain(
                formats()
                    .flat_map(|it| [Variant::Blocks(it), Variant::Grouped(DType::U8, Some(it))]),
            )
    }

    /// Layers that get this kernel. They take no inputs, and only blocks as weights.
    fn layers(self) -> Vec<Tensor> {
        let x = noise(shape![40, 768; f32]);
        let blocks = |format: Quantization, shape: Shape| {
            let name = crate::intern::text(format!("{format} {shape}"));
            Tensor::described(
                shape,
                Origin::Blocks(Weight { name, id: None, split: None, blocks: None }, format),
            )
        };
        match self {
            Variant::Attention(dtype) => attention(dtype),
            Variant::Blocks(format) => {
                vec![Linear::new(blocks(format, shape![48, 768; f32]), None).forward(x)]
            }
            Variant::Codes(bits) => {
                let (codes, zeros) =
                    (bytes(shape![48, 24, 4 * bits; u8]), bytes(shape![48, 3 * bits; u8]));
                let matrix = codes.dequantize_blocks(bits, noise(shape![48, 24; f32]), Some(zeros));
                vec![Linear::new(matrix, None).forward(x)]
            }
            Variant::Gelu(dtype) => vec![
                noise(shape![activate::LEAST / 64 + 1, 16; dtype])
                    .matmul(noise(shape![16, 64; dtype]))
                    .gelu(),
            ],
            Variant::Grouped(dtype, format) => {
                let shape = shape![3, 256, 256; f32];
                let stack = format
                    .map_or_else(|| noise(shape.with_dtype(dtype)), |it| blocks(it, shape.clone()));
                let choices = bytes(shape![40, 2; u8]).convert(DType::I32) % 3;
                vec![Experts::new(stack, stack, stack).forward(
                    x.slice(1, ..256),
                    choices,
                    x.slice(1, ..2),
                )]
            }
        }
    }
}

fn attention(dtype: DType) -> Vec<Tensor> {
    let rows = |heads: usize| noise(shape![s = 40, h = heads, hd = 128; f32]);
    let old = noise(shape![h = 2, s = 1024, hd = 128; f32]);
    let cache = KvCache::zeros(old.shape().with_dtype(dtype)).update(
        "s",
        Tensor::new(0),
        old,
        old.reverse("s"),
    );
    let pages = (Tensor::arange(32, DType::I32) * 7 % 32).reshape([2, 16]);
    let step = Step::paged(40, Tensor::new([450, 3]), Tensor::new([1, 37]), pages, 32);
    let (paged, _) = step.attend(&Attention::new(), [rows(4) * 4, rows(2), -rows(2)], cache);
    let masked = (dtype.bits() > 8).then(|| {
        let x = noise(shape![2, 2, 70, 64; dtype]);
        Attention::new().mask(noise(shape![2, 1, 70, 70; f32]) * 4).forward(x, x.reverse(2), -x)
    });
    Vec::from_iter([paged].into_iter().chain(masked))
}

fn bytes(shape: Shape) -> Tensor {
    let index = Tensor::arange(shape.len(), DType::U32) * 0x9e37_79b1u32;
    (((index ^ index >> 15) * 0x85eb_ca6bu32) >> 24).convert(DType::U8).reshape(shape.dims())
}

/// From -1 to 1, in steps that bf16 holds.
fn noise(shape: Shape) -> Tensor {
    (bytes(shape.clone()).convert(DType::F32) / 128 - 1).convert(shape.dtype())
}

/// Those of a graph's kernels that have a trial.
pub(crate) fn variants(graph: &Graph) -> Variants {
    let has =
        |name: &String| graph.blocks().any(|block| block.any(&|node| launched(node) == Some(name)));
    Variant::all().map(Variant::name).filter(has).collect()
}

/// It takes nothing. For each kernel, it gives by that name how far its results are from the plain form's, as a share of their length.
pub(crate) fn source(names: &Variants) -> Result<Option<Source>> {
    let (place, mut main, mut outputs) =
        (Place::Line(Location::caller()), Block::default(), Vec::new());
    let mut last = None;
    for variant in Variant::all().filter(|it| names.contains(&it.name())) {
        let plain = graph_of(Vec::new(), place, |_| variant.layers())?;
        let lowered =
            gpu::lower(Graph { deriving: Deriving::Nothing, ..plain.clone() }, Devices::Ptx)?;
        let (lowered, _) = lowered
            .filter(|it| variants(&it.0).contains(&variant.name()))
            .ok_or_else(|| Error::Mlir(format!("the trial of {} lacks it", variant.name())))?;
        // The first bytes of blocks are their scales, which must be small.
        let has_f16 = |it: Quantization| it.planes().halves > 0 && it.planes().steps != Steps::Wide;
        let [free, fixed] = match variant {
            Variant::Blocks(it) | Variant::Grouped(_, Some(it)) if !has_f16(it) => [0x01, 0x3a],
            _ => [0x0f, 0x10],
        };
        let weights = plain.main.shapes(&plain.main.captures).into_iter().map(|shape| {
            let all = bytes(shape.unnamed());
            // Nor may an 8-bit float be NaN.
            let codes = (all & 0x7f).eq(0x7f).select(all - 1, all);
            Tensor::arange(all.dim(-1), DType::I32).lt(64).select(all & free | fixed, codes)
        });
        let weights =
            append(&mut main, &graph_of(Vec::new(), place, |_| weights.collect())?.main, &[], &[]);
        let both = [&lowered, &plain]
            .map(|it| append(&mut main, &it.main, &weights, &it.functions))
            .concat();
        let distance = graph_of(
            main.shapes(&both).into_iter().map(Shape::unnamed).collect(),
            place,
            |both| {
                let length = |it: Tensor| (it * it).flatten().sum(0).sqrt();
                let wide = Vec::from_iter(both.iter().map(|it| it.convert(DType::F32)));
                let (got, expected) = wide.split_at(both.len() / 2);
                let each = got
                    .iter()
                    .zip(expected)
                    .map(|(&got, &expected)| length(got - expected) / length(expected));
                Vec::from_iter(each.reduce(|a, b| a + b))
            },
        )?;
        let made = append(&mut main, &distance.main, &both, &[]);
        main.results.extend(made);
        outputs.push(Output::new(variant.name(), shape![; f32]));
        last = Some(distance);
    }
    let Some(like) = last else { return Ok(None) };
    let signature = Signature::new(Vec::new(), outputs)?;
    let module = lower(&Graph { main, aliases: Vec::new(), ..like }, &signature)?;
    Ok(Some(Source {
        code: module.located,
        essence: module.plain,
        signature,
        options: CompileOptions::default(),
        kernels: 0,
        plan: None,
    }))
}
