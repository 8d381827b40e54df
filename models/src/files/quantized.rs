//! Checkpoints that AWQ, GPTQ, compressed-tensors, FP8 or MXFP4 have quantized. Their codes are moved into blocks, and stay as they are.

use std::collections::HashSet;

use zmlc_compiler::{
    Error, Result,
    prelude::*,
    runtime::{
        shapes::{Escaped, Quantization},
        weights::{LazyArray, Storage},
    },
};

use super::Json;

const METHODS: &str = "awq, gptq, compressed-tensors, fp8, fbgemm_fp8 and mxfp4";

/// What only rounds the activations or the cache, which stay floats here.
const OF_ACTIVATIONS: [&str; 7] = [
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "activation_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
];

/// What a config says beside the tensors' shapes.
#[derive(Debug, Clone, Copy, Default, Hash)]
pub(crate) struct Scheme {
    /// Whether `qweight` has several outputs in a word, as AWQ's does, and not several inputs.
    is_awq: bool,
    /// What GPTQ's first format has taken off each zero point.
    zero_offset: u8,
    /// Whether the columns of a group are scattered.
    is_reordered: bool,
    /// The rows and the columns that share a scale, where the last such block may be cut short.
    block: [Option<usize>; 2],
}

impl Scheme {
    /// That of a model's config, if it is quantized.
    pub fn read(config: &Json) -> Result<Option<Scheme>> {
        let text = config.object("text_config")?;
        let places = [config, &text]
            .into_iter()
            .flat_map(|json| ["quantization_config", "compression_config"].map(|key| (json, key)));
        let Some((owner, key)) = places.into_iter().find(|(json, key)| json.value(key).is_some())
        else {
            return Ok(None);
        };
        let (json, mut scheme) = (owner.object(key)?, Scheme::default());
        let method = json.or("quant_method", String::new())?.to_lowercase();
        match method.as_str() {
            "awq" | "gptq" => {
                let formats: &[&str] =
                    if method == "awq" { &["gemm"] } else { &["gptq", "gptq_v2"] };
                for key in ["version", "format", "checkpoint_format"]
                    .into_iter()
                    .skip(usize::from(method == "gptq"))
                {
                    if json
                        .find::<String>(key)?
                        .is_some_and(|it| !formats.contains(&it.to_lowercase().as_str()))
                    {
                        return Err(json.unsupported(key, &formats.join(" and ")));
                    }
                }
                if ![4, 8].contains(&json.or("bits", 4)?)
                    || method == "awq" && json.or("bits", 4)? != 4
                {
                    return Err(json.unsupported("bits", "4, and for GPTQ 8"));
                }
                json.expect("pack_dtype", "int32")?;
                let is_first = json
                    .or("checkpoint_format", json.or("format", "gptq".to_owned())?)?
                    .eq_ignore_ascii_case("gptq");
                (scheme.is_awq, scheme.zero_offset) =
                    (method == "awq", u8::from(method == "gptq" && is_first));
                (scheme.is_reordered, scheme.block[1]) =
                    (json.or("desc_act", false)?, json.or("group_size", 128i64)?.try_into().ok());
            }
            "compressed-tensors" => {
                if json
                    .value("transform_config")
                    .is_some_and(|it| it.as_object().is_none_or(|it| !it.is_empty()))
                {
                    json.forbid("transform_config")?;
                }
                json.object("sparsity_config")?.expect("format", "dense")?;
                json.expect("quantization_status", "compressed")?;
                let groups = json.object("config_groups")?;
                for name in groups.fields.keys() {
                    let weights = groups.object(name)?.object("weights")?;
                    if !matches!(
                        (
                            weights.or("type", "int".to_owned())?.as_str(),
                            weights.or("num_bits", 8)?
                        ),
                        ("int", 4 | 8) | ("float", 8)
                    ) {
                        return Err(weights
                            .unsupported("num_bits", "integers of 4 or 8 bits, and floats of 8"));
                    }
                    scheme.block = weights
                        .find::<[usize; 2]>("block_structure")?
                        .map_or(scheme.block, |it| it.map(Some));
                }
            }
            "fp8" | "fbgemm_fp8" => {
                scheme.block = json
                    .find::<[usize; 2]>("weight_block_size")?
                    .map_or([None; 2], |it| it.map(Some))
            }
            "mxfp4" => {}
            _ => {
                return Err(if method.is_empty() {
                    owner.unsupported(key, METHODS)
                } else {
                    json.unsupported("quant_method", METHODS)
                });
            }
        }
        Ok(Some(scheme))
    }

    /// With one tensor of blocks in the place of each layer's codes, scales and zero points.
    pub fn pack(self, weights: &Weights) -> Result<Weights> {
        let (mut made, mut taken) = (Vec::new(), HashSet::new());
        for (name, shape) in weights.iter() {
            let mut take = |name: String| {
                let found = weights.lazy(&name).ok();
                taken.insert(name);
                found
            };
            let lacking = |part: &str| {
                Error::Invalid(format!(
                    "{} has `{}`, but not its {part}",
                    weights.origin(),
                    Escaped(name)
                ))
            };
            let turned = |array: Option<LazyArray>| array.map(|it| it.transposed()).transpose();
            let (target, layer) = if let Some(stem) =
                name.strip_suffix("_blocks").filter(|_| shape.dtype() == DType::U8)
            {
                let (blocks, scales) = (take(name.into()), take(format!("{stem}_scales")));
                made.push((
                    stem.to_owned(),
                    mxfp4(
                        &blocks.ok_or_else(|| lacking("blocks"))?,
                        scales.ok_or_else(|| lacking("scales"))?,
                    )?,
                ));
                continue;
            } else if let Some(stem) = name.strip_suffix("qweight") {
                let [codes, scales, zeros, groups] =
                    ["qweight", "scales", "qzeros", "g_idx"].map(|it| take(format!("{stem}{it}")));
                let scales = turned(scales)?.ok_or_else(|| lacking("scales"))?;
                let (codes, rows) =
                    (turned(codes)?.ok_or_else(|| lacking("codes"))?, scales.shape().dim(0)?);
                let zeros = turned(zeros)?.ok_or_else(|| lacking("qzeros"))?;
                let bits = 32 * zeros.shape().dim(0)? / rows.max(1);
                let columns =
                    codes.shape().dim(1)? * if self.is_awq { 1 } else { 32 / bits.max(1) };
                (
                    format!("{stem}weight"),
                    Layer {
                        sizes: vec![rows, columns],
                        bits,
                        codes,
                        scales,
                        zeros: Some(zeros),
                        groups,
                    },
                )
            } else if let Some(stem) =
                name.strip_suffix("_packed").filter(|it| it.ends_with("weight"))
            {
                let sizes = Vec::from_iter(
                    weights
                        .read(&format!("{stem}_shape"))?
                        .scalars()
                        .map(|it| it.to_f64() as usize),
                );
                let [codes, scales, zeros, groups, _] =
                    ["packed", "scale", "zero_point", "g_idx", "shape"]
                        .map(|it| take(format!("{stem}_{it}")));
                let (codes, scales) = (
                    codes.ok_or_else(|| lacking("codes"))?,
                    scales.ok_or_else(|| lacking("scales"))?,
                );
                let bits =
                    if sizes.last().map(|it| it.div_ceil(8)) == shape.dim(-1).ok() { 4 } else { 8 };
                (stem.to_owned(), Layer { sizes, bits, codes, scales, zeros, groups })
            } else if [DType::I8, DType::F8E4M3FN].contains(&shape.dtype())
                && shape.rank() > 1
                && !name.ends_with("zero_point")
            {
                let scales = take(format!("{name}_scale_inv"))
                    .or_else(|| take(format!("{name}_scale")))
                    .ok_or_else(|| lacking("scales"))?;
                let (zeros, groups) =
                    (take(format!("{name}_zero_point")), take(format!("{name}_g_idx")));
                (
                    name.to_owned(),
                    Layer {
                        sizes: shape.sizes().collect(),
                        bits: 8,
                        codes: weights.lazy(name)?,
                        scales,
                        zeros,
                        groups,
                    },
                )
            } else {
                continue;
            };
            let is_reordered =
                layer.groups.is_some() && (self.is_reordered || !name.ends_with("qweight"));
            if let Some(groups) = layer.groups.as_ref().filter(|_| is_reordered) {
                let kind = (&[groups.shape().len()][..], Storage::Dense(DType::I32), "order");
                let order = |arrays: &[Array]| {
                    Array::from_scalars(
                        shape![arrays[0].shape().len(); i32],
                        order(&integers(&arrays[0])),
                    )
                    .map_err(|it| it.to_string())
                };
                made.push((
                    target.replace(".weight", ".column_order"),
                    groups.computed(&[], kind, order)?,
                ));
            }
            let blame = |cause: String| {
                Error::Invalid(format!(
                    "cannot read `{}` of {}: {cause}",
                    Escaped(name),
                    weights.origin()
                ))
            };
            made.push((target, layer.blocks(Scheme { is_reordered, ..self }, blame)?));
        }
        let is_left =
            |name: &str| taken.contains(name) || OF_ACTIVATIONS.iter().any(|it| name.ends_with(it));
        Ok(weights.renamed(|name| (!is_left(name)).then(|| name.into()))?.with(made))
    }
}

/// Each has a row for each output, or for each word of them.
struct Layer {
    /// Those of the matrix, or of a stack of them.
    sizes: Vec<usize>,
    bits: usize,
    codes: LazyArray,
    scales: LazyArray,
    zeros: Option<LazyArray>,
    /// Each column's group.
    groups: Option<LazyArray>,
}

fn integers(array: &Array) -> Vec<i64> {
    array.scalars().map(|it| it.to_f64() as i64).collect()
}

/// The columns, sorted by their groups.
fn order(groups: &[i64]) -> Vec<usize> {
    let mut columns = Vec::from_iter(0..groups.len());
    columns.sort_by_key(|&at| groups[at]);
    columns
}

impl Layer {
    fn blocks(self, scheme: Scheme, blame: impl Fn(String) -> Error) -> Result<LazyArray> {
        let (Layer { sizes, bits, codes, scales, zeros, groups }, misfit) =
            (self, || blame("its codes, scales and zero points do not fit each other".into()));
        let (&[.., rows, columns], true) =
            (&sizes[..], [4, 8].contains(&bits) && !sizes.contains(&0))
        else {
            return Err(misfit());
        };
        let (all_rows, is_float) = (
            sizes[..sizes.len() - 1]
                .iter()
                .try_fold(1usize, |all, &it| all.checked_mul(it))
                .ok_or_else(misfit)?,
            codes.shape().dtype().is_float(),
        );
        let count =
            if scales.shape().rank() >= sizes.len() { scales.shape().dim(-1)?.max(1) } else { 1 };
        let bands = scales.shape().len() / count / (all_rows / rows);
        // How many rows, and how many columns, share a scale.
        let [height, width] = [(rows, bands, scheme.block[0]), (columns, count, scheme.block[1])]
            .map(|(len, parts, stated)| {
                stated
                    .filter(|&it| it > 0 && len.div_ceil(it) == parts)
                    .or((parts > 0 && len.is_multiple_of(parts)).then(|| len / parts))
            });
        let (height, width) = height.zip(width).ok_or_else(misfit)?;
        let formats: &[_] = match bits {
            _ if is_float => &[Quantization::Fp8G128, Quantization::Fp8G32],
            4 => &[Quantization::Int4G128, Quantization::Int4G64, Quantization::Int4G32],
            _ => &[Quantization::Int8G128, Quantization::Int8G32],
        };
        let format = formats
            .iter()
            .copied()
            .find(|it| [width, columns].iter().all(|len| len.is_multiple_of(it.block_len())));
        let format = format.ok_or_else(|| {
            blame(format!(
                "it has {columns} columns in groups of {width}, and zmlc implements multiples of 32"
            ))
        })?;

        let (per_word, is_signed) = (32 / bits, codes.shape().dtype() == DType::I8);
        let has_words = zeros.as_ref().is_some_and(|it| it.shape().dtype() == DType::I32);
        let zero_bytes =
            if has_words { 4 * all_rows.div_ceil(per_word) * count } else { scales.shape().len() };
        if Some(codes.shape().byte_size())
            != all_rows.checked_mul(columns).map(|it| it / (8 / bits))
            || scheme.is_awq && !rows.is_multiple_of(per_word)
            || zeros.as_ref().is_some_and(|it| it.shape().byte_size() != zero_bytes)
            || groups.as_ref().is_some_and(|it| it.shape().len() != columns)
        {
            return Err(misfit());
        }
        // An item of `words`, each of which holds those of several rows.
        let across = move |words: &[u8], len: usize, [row, at]: [usize; 2]| {
            let place =
                if scheme.is_awq { row % 8 / 2 + row % 2 * 4 } else { row % per_word } * bits;
            words[4 * (row / per_word * len + at) + place / 8] >> (place % 8)
                & (u8::MAX >> (8 - bits))
        };
        let (zeros, has_groups) = (zeros.filter(|_| !is_float), groups.is_some());
        let (has_zeros, stored) = (
            zeros.is_some(),
            format.storage_shape(&Shape::new(DType::F32, sizes.iter().copied()))?,
        );
        let others = Vec::from_iter([scales].into_iter().chain(zeros).chain(groups));
        let compute = move |arrays: &[Array]| {
            let (bytes, scales) = (
                arrays[0].bytes(),
                Vec::from_iter(arrays[1].scalars().map(|it| it.to_f64() as f32)),
            );
            let given = arrays
                .last()
                .filter(|_| has_groups)
                .map(integers)
                .filter(|it| it.iter().all(|&group| group >= 0));
            let groups =
                given.unwrap_or_else(|| (0..columns).map(|at| (at / width) as i64).collect());
            let order = if scheme.is_reordered { order(&groups) } else { (0..columns).collect() };
            let runs = Vec::from_iter(
                order.chunks(format.block_len()).map(|run| (run, groups[run[0]] as usize)),
            );
            if runs.iter().any(|&(run, group)| {
                group >= count || run.iter().any(|&at| groups[at] != group as i64)
            }) {
                return Err(
                    "its `g_idx` has uneven groups, or scatters them though `desc_act` is off"
                        .into(),
                );
            } else if is_float && bytes.iter().any(|code| code & 127 == 127)
                || !scales.iter().all(|it| it.is_finite())
            {
                return Err("it has a value that is not finite".into());
            }
            let (mut out, mut block) = (vec![0; stored.byte_size()], vec![0; format.block_len()]);
            for (row, out) in out.chunks_exact_mut(runs.len() * format.block_size()).enumerate() {
                let own = &bytes[row * columns * bits / 8..];
                for (&(run, group), out) in
                    runs.iter().zip(out.chunks_exact_mut(format.block_size()))
                {
                    let each = block.iter_mut().zip(run);
                    match bits {
                        _ if scheme.is_awq => {
                            each.for_each(|(code, &at)| *code = across(bytes, columns, [row, at]))
                        }
                        4 => each.for_each(|(code, &at)| *code = own[at / 2] >> (at % 2 * 4) & 15),
                        _ => {
                            each.for_each(|(code, &at)| *code = own[at] ^ u8::from(is_signed) << 7)
                        }
                    }
                    let (place, middle) = (
                        (row / rows * bands + row % rows / height) * count + group,
                        1 << (bits - 1),
                    );
                    let zero = match (has_zeros, has_words) {
                        (false, _) => middle,
                        (_, true) => {
                            across(arrays[2].bytes(), count, [row, group])
                                .wrapping_add(scheme.zero_offset)
                                & (u8::MAX >> (8 - bits))
                        }
                        _ => arrays[2].bytes()[place].wrapping_add(middle),
                    };
                    format.pack(&block, scales[place], zero, out);
                }
            }
            Array::new(stored.clone(), &out).map_err(|it| it.to_string())
        };
        Ok(codes.computed(
            &others,
            (&sizes, Storage::Blocks(format), (scheme, has_zeros)),
            compute,
        )?)
    }
}

/// `codes` has 16 bytes for each block, with neighbours in a byte, and `scales` one.
fn mxfp4(codes: &LazyArray, scales: LazyArray) -> Result<LazyArray> {
    let mut sizes = Vec::from_iter(scales.shape().sizes());
    sizes.last_mut().into_iter().for_each(|it| *it *= 32);
    let compute = |arrays: &[Array]| {
        let (codes, scales) = (arrays[0].bytes(), arrays[1].bytes());
        if codes.len() != 16 * scales.len() || scales.contains(&255) {
            return Err("its scales do not fit its blocks, or are not finite".into());
        }
        let mut out = Vec::with_capacity(17 * scales.len());
        for (codes, &scale) in codes.as_chunks::<16>().0.iter().zip(scales.iter()) {
            let code = |at: usize| codes[at / 2] >> (at % 2 * 4) & 15;
            out.push(scale);
            out.extend((0..16).map(|at| code(at) | code(at + 16) << 4));
        }
        Array::new(shape![out.len(); u8], &out).map_err(|it| it.to_string())
    };
    Ok(codes.computed(
        &[scales],
        (&sizes, Storage::Blocks(Quantization::MXFP4), "mxfp4"),
        compute,
    )?)
}

/// The matrix `name` with its columns in their own order. It is floats if they were not.
pub(crate) fn in_order(weights: &Weights, name: &str) -> Result<LazyArray> {
    let (all, order) = (
        weights.lazy(name)?,
        name.strip_suffix("weight").and_then(|it| weights.lazy(&format!("{it}column_order")).ok()),
    );
    let (Some(order), floats) = (order, Storage::Dense(DType::F32)) else { return Ok(all) };
    let compute = |arrays: &[Array]| {
        let (values, places) = (
            arrays[0].as_slice::<f32>().map_err(|it| it.to_string())?,
            self::order(&integers(&arrays[1])),
        );
        let rows = values
            .chunks_exact(places.len().max(1))
            .flat_map(|row| places.iter().map(|&at| row[at]));
        Array::new(arrays[0].shape().clone(), &Vec::from_iter(rows)).map_err(|it| it.to_string())
    };
    Ok(all.stored_as(floats)?.computed(
        &[order],
        (&Vec::from_iter(all.shape().sizes()), floats, "in order"),
        compute,
    )?)
}
